"""Tells, in microseconds, whether any of a set of Python containers has changed."""

from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from operator import is_
from typing import Any

from hotplate.programs.arguments import refill
from hotplate.weights.aliases import Held

_UNSET = object()


class Watch:
    """Name what to watch, call `start`, and then ask `changed`.

    It compares by identity: `==` would call into tensors, and miss an equal replacement.
    """

    def __init__(self) -> None:
        self._tables: dict[int, Any] = {}
        self._collections: dict[int, Any] = {}
        self._entries: dict[tuple[int, str], Mapping[str, Any]] = {}
        self._sized: list[Any] = []
        self._attributes: dict[tuple[int, str], Any] = {}
        self._cells: list[Any] = []
        self._instances: list[Any] = []

    def table(self, table: Mapping[Any, Any]) -> None:
        """Watch the values of a mapping."""
        self._tables[id(table)] = table

    def table_but(self, table: Mapping[str, Any], ignored: Collection[str]) -> None:
        """Watch `table`, except for the values under `ignored`."""
        self._sized.append(table)
        for name in table.keys() - set(ignored):
            self.entry(table, name)

    def collection(self, collection: Collection[Any]) -> None:
        """Watch the members of a list or a set, or the keys of a dict."""
        self._collections[id(collection)] = collection

    def entry(self, table: Mapping[str, Any], name: str) -> None:
        """Watch one value of a mapping, which may be absent."""
        self._entries[id(table), name] = table

    def attribute(self, owner: Any, name: str) -> None:
        self._attributes[id(owner), name] = owner

    def cell(self, cell: Any) -> None:
        self._cells.append(cell)

    def classes_of(self, instances: Iterable[object]) -> None:
        self._instances += instances

    def include(self, other: "Watch") -> None:
        self._tables |= other._tables
        self._entries |= other._entries
        self._attributes |= other._attributes

    def start(self) -> "Watch":
        """Take the reading that `changed` compares with."""
        self._views = list(map(_live_values, self._tables.values()))
        self._views += self._collections.values()
        self._getters = [(table.get, name) for (_, name), table in self._entries.items()]
        self._slots = [(owner, name) for (_, name), owner in self._attributes.items()]
        self._counted = [*self._views, *self._sized]
        self._lengths = list(map(len, self._counted))
        self._seen = Held(self._values())
        return self

    def _values(self) -> Iterable[Any]:
        return chain(
            chain.from_iterable(self._views),
            [get(name, _UNSET) for get, name in self._getters],
            [getattr(owner, name, _UNSET) for owner, name in self._slots],
            [cell.cell_contents for cell in self._cells],
            map(type, self._instances),
        )

    def changed(self) -> bool:
        return list(map(len, self._counted)) != self._lengths or not all(
            map(is_, self._values(), self._seen)
        )

    def snapshot(self) -> "WatchSnapshot":
        """Save all that is watched, so that changes to it can be undone."""
        tables = [t for t in (*self._tables.values(), *self._sized) if isinstance(t, dict)]
        entries = [(table, name) for (_, name), table in self._entries.items()]
        slots = [(owner, name) for (_, name), owner in self._attributes.items()]
        slots += [(cell, "cell_contents") for cell in self._cells]
        return WatchSnapshot([*tables, *self._collections.values()], entries, slots)


def _live_values(table: Mapping[Any, Any]) -> Any:
    """What a dict really holds, whatever its class would show."""
    return dict.values(table) if isinstance(table, dict) else table.values()


class WatchSnapshot:
    """Undoes what a run on fake tensors did to real objects."""

    def __init__(self, containers: list[Any], entries: list[Any], slots: list[Any]) -> None:
        self._containers = [(c, dict(c) if isinstance(c, dict) else list(c)) for c in containers]
        self._entries = [(table, name, table[name]) for table, name in entries if name in table]
        self._slots = [(owner, name, getattr(owner, name, _UNSET)) for owner, name in slots]

    def restore(self) -> None:
        for live, saved in self._containers:
            if len(live) != len(saved) or not all(map(is_, _members(live), _members(saved))):
                refill(live, saved)
        for table, name, value in self._entries:
            if table.get(name) is not value:
                table[name] = value
        for owner, name, value in self._slots:
            if getattr(owner, name, _UNSET) is not value:
                delattr(owner, name) if value is _UNSET else setattr(owner, name, value)


def _members(container: Any) -> Iterable[Any]:
    return chain(container, container.values()) if isinstance(container, dict) else container
