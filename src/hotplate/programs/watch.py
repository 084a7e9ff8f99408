"""Tells, in microseconds, whether any of a set of Python containers has changed."""

import ctypes
import functools
from collections.abc import Collection, Iterable, Mapping
from itertools import chain, filterfalse, repeat
from operator import attrgetter, call, iadd, is_
from typing import Any

from hotplate.programs.arguments import refill
from hotplate.weights.aliases import Held

_UNSET = object()
_contents = attrgetter("cell_contents")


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
        views = [*map(_live_values, self._tables.values()), *self._collections.values()]
        # Most are empty, such as a module's tables of hooks, and only have to stay so.
        self._views, self._empty = list(filter(len, views)), list(filterfalse(len, views))
        self._getters: list[Any] = [table.get for table in self._entries.values()]
        self._keys = [name for _, name in self._entries]
        self._names = [name for _, name in self._attributes]
        self._counted = [*self._views, *self._sized]
        self._lengths = list(map(len, self._counted))
        self._seen = Held(values := self._values())  # so that their addresses are not used again
        self._addresses = _addresses_in(values)
        return self

    def _values(self) -> tuple[Any, ...]:
        """Read all that is watched, with no Python for each: there are thousands."""
        values: list[Any] = functools.reduce(iadd, self._views, [])
        values += map(call, self._getters, self._keys, repeat(_UNSET))
        values += map(getattr, self._attributes.values(), self._names, repeat(_UNSET))
        values += map(_contents, self._cells)
        values += map(type, self._instances)
        return tuple(values)

    def changed(self) -> bool:
        return (
            any(map(len, self._empty))
            or list(map(len, self._counted)) != self._lengths
            or _addresses_in(self._values()) != self._addresses
        )

    def snapshot(self) -> "WatchSnapshot":
        """Save all that is watched, so that changes to it can be undone."""
        tables = [t for t in (*self._tables.values(), *self._sized) if isinstance(t, dict)]
        entries = [(table, name) for (_, name), table in self._entries.items()]
        slots = [(owner, name) for (_, name), owner in self._attributes.items()]
        slots += [(cell, "cell_contents") for cell in self._cells]
        return WatchSnapshot([*tables, *self._collections.values()], entries, slots)


def _addresses_in(values: tuple[Any, ...]) -> bytes:
    """Return the array of pointers inside `values`. Comparing two is much faster than `is`."""
    return ctypes.string_at(id(values) + tuple.__basicsize__, len(values) * tuple.__itemsize__)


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
