"""The scheduler: which waiting images run next. It decides from plain data, and uses no device."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)
_Key = tuple[Hashable, ...]


@dataclass(frozen=True)
class QueueEntry:
    """What the scheduler knows of one waiting image."""

    arrived: float
    model: str
    loras: Hashable
    call: Hashable  # what else the images of one pipeline call have in common
    max_batch: int

    @property
    def batch_key(self) -> _Key:
        """Images with equal keys can share a call."""
        return self.model, self.loras, self.call

    @property
    def affinities(self) -> tuple[_Key, ...]:
        """What the next batch may have in common with this one, cheapest switch first."""
        return (self.model, self.loras), (self.model,), ()


class Scheduler(Generic[Item]):
    """The queue of waiting images, grouped into possible batches.

    The worker asks for the next batch after every step, so an index keeps that from being a search.
    """

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._entries: OrderedDict[Item, tuple[int, QueueEntry]] = OrderedDict()
        self._groups: dict[_Key, OrderedDict[Item, None]] = {}
        # The first item of each group, oldest first, by whether it fills a batch and by affinity.
        self._heads: dict[tuple[bool, _Key], list[tuple[int, Item]]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Item]:
        return iter(self._entries)

    def has_waiting(self, model: str) -> bool:
        return any((is_full, (model,)) in self._heads for is_full in (True, False))

    def add(self, item: Item, entry: QueueEntry) -> None:
        group = self._groups.setdefault(entry.batch_key, OrderedDict())
        self._unindex(group)
        self._entries[item], group[item] = (next(self._numbers), entry), None
        self._index(group)

    def discard(self, item: Item) -> None:
        if item not in self._entries:
            return
        batch_key = self._entries[item][1].batch_key
        self._unindex(group := self._groups[batch_key])
        del self._entries[item], group[item]
        self._index(group)
        if not group:
            del self._groups[batch_key]

    def next_batch(self, previous: QueueEntry | None, now: float, max_wait: float) -> list[Item]:
        """Return the items that run together after `previous`. They stay until discarded.

        A full batch goes before one that can still grow, since the next checkpoint's copy hides
        behind the running call. Among equals, the same checkpoint and then the same LoRAs go first.
        That may pass an item over for `max_wait` seconds; from then on only older ones begin a
        batch before it.
        """
        if not self._entries:
            return []
        _, entry = next(iter(self._entries.values()))
        if now - entry.arrived < max_wait:
            index_keys = itertools.product((True, False), previous.affinities if previous else [()])
            _, head = next(filter(None, map(self._heads.get, index_keys)))[0]
            _, entry = self._entries[head]
        return list(itertools.islice(self._groups[entry.batch_key], entry.max_batch))

    def _index_keys(self, group: OrderedDict[Item, None]) -> Iterator[tuple[bool, _Key]]:
        for head in itertools.islice(group, 1):
            _, entry = self._entries[head]
            for affinity in entry.affinities:
                yield len(group) >= entry.max_batch, affinity

    def _head(self, group: OrderedDict[Item, None]) -> tuple[int, Item]:
        head = next(iter(group))
        return self._entries[head][0], head

    def _index(self, group: OrderedDict[Item, None]) -> None:
        for index_key in self._index_keys(group):
            bisect.insort(self._heads.setdefault(index_key, []), self._head(group))

    def _unindex(self, group: OrderedDict[Item, None]) -> None:
        for index_key in self._index_keys(group):
            heads = self._heads[index_key]
            del heads[bisect.bisect_left(heads, self._head(group))]
            if not heads:
                del self._heads[index_key]
