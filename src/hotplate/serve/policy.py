"""Which waiting images run next. Decides from plain data, and never walks the whole queue."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)
_Kind = tuple[Hashable, ...]


@dataclass(frozen=True)
class Ticket:
    """All that the policy knows of one image."""

    arrived: float
    model: str
    loras: Hashable
    call: Hashable  # what else the images of one pipeline call have in common
    largest_batch: int

    @property
    def kind(self) -> _Kind:
        """Images of one kind can share a call."""
        return self.model, self.loras, self.call

    @property
    def circles(self) -> tuple[_Kind, ...]:
        """What another image may have in common with it, from the cheapest switch outwards."""
        return (self.model, self.loras), (self.model,), ()


class Queue(Generic[Item]):
    """The worker asks what is next after every step, so the answer is kept ready."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._entries: OrderedDict[Item, tuple[int, Ticket]] = OrderedDict()
        self._kinds: dict[_Kind, OrderedDict[Item, None]] = {}
        # The first of each kind, oldest first, by whether its batch is full and by circle.
        self._leaders: dict[tuple[bool, _Kind], list[tuple[int, Item]]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Item]:
        return iter(self._entries)

    def awaits(self, model: str) -> bool:
        return any((is_full, (model,)) in self._leaders for is_full in (True, False))

    def add(self, item: Item, ticket: Ticket) -> None:
        group = self._kinds.setdefault(ticket.kind, OrderedDict())
        self._unlist(group)
        self._entries[item], group[item] = (next(self._numbers), ticket), None
        self._list(group)

    def discard(self, item: Item) -> None:
        if item not in self._entries:
            return
        kind = self._entries[item][1].kind
        self._unlist(group := self._kinds[kind])
        del self._entries[item], group[item]
        self._list(group)
        if not group:
            del self._kinds[kind]

    def next_batch(self, latest: Ticket | None, now: float, max_wait: float) -> list[Item]:
        """The items that run together after `latest`. They stay until they are discarded.

        A full batch goes before one that can still grow, since the next checkpoint's copy hides
        behind the running call. Among equals, the same checkpoint and then the same LoRAs go first.
        That may pass an item over for `max_wait` seconds; from then on only older ones begin a
        batch before it.
        """
        if not self._entries:
            return []
        _, ticket = next(iter(self._entries.values()))
        if now - ticket.arrived < max_wait:
            places = itertools.product((True, False), latest.circles if latest else [()])
            _, leader = next(filter(None, map(self._leaders.get, places)))[0]
            _, ticket = self._entries[leader]
        return list(itertools.islice(self._kinds[ticket.kind], ticket.largest_batch))

    def _places(self, group: OrderedDict[Item, None]) -> Iterator[tuple[bool, _Kind]]:
        for leader in itertools.islice(group, 1):
            _, ticket = self._entries[leader]
            for circle in ticket.circles:
                yield len(group) >= ticket.largest_batch, circle

    def _leader(self, group: OrderedDict[Item, None]) -> tuple[int, Item]:
        leader = next(iter(group))
        return self._entries[leader][0], leader

    def _list(self, group: OrderedDict[Item, None]) -> None:
        for place in self._places(group):
            bisect.insort(self._leaders.setdefault(place, []), self._leader(group))

    def _unlist(self, group: OrderedDict[Item, None]) -> None:
        for place in self._places(group):
            leaders = self._leaders[place]
            del leaders[bisect.bisect_left(leaders, self._leader(group))]
            if not leaders:
                del self._leaders[place]
