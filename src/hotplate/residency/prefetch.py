"""Prefetches the resident weights that a pass lacks, a bounded distance ahead of their use."""

from collections import deque
from collections.abc import Callable, Iterable

from hotplate.weights.group import WeightGroup

# Enough to keep the link busy, without making the first block wait until all are packed.
PREFETCH_BYTES, PREFETCH_GROUPS = 1 << 30, 3


class PrefetchQueue:
    """The groups that are to stay on the device and have yet to arrive. The ring has the others."""

    def __init__(self) -> None:
        self._waiting: deque[WeightGroup] = deque()
        self._in_flight: dict[WeightGroup, int] = {}

    @property
    def is_active(self) -> bool:
        return bool(self._waiting or self._in_flight)

    def expect(self, groups: Iterable[WeightGroup]) -> None:
        """Queue `groups`, in the order of their use, in place of any that were waiting."""
        self._waiting = deque(groups)

    def advance(self, used: WeightGroup, load: Callable[[WeightGroup], bool]) -> None:
        """Refill the window now that `used` has left it. `load` tells if it has started a copy."""
        in_flight = self._in_flight
        in_flight.pop(used, None)
        while self._waiting and (
            len(in_flight) < PREFETCH_GROUPS or sum(in_flight.values()) < PREFETCH_BYTES
        ):
            if load(group := self._waiting.popleft()):
                in_flight[group] = group.nbytes

    def end_pass(self) -> None:
        """Stop counting the copies that the pass did not use."""
        self._in_flight.clear()

    def clear(self) -> None:
        self._waiting.clear()
        self._in_flight.clear()
