"""Streams weights: blocks take turns in a few device buffers, and are prefetched into them."""

from collections.abc import Sequence, Set

from hotplate.residency.backends.base import Loader
from hotplate.residency.copies import DeviceCopy
from hotplate.weights.group import WeightGroup
from hotplate.weights.layout import WeightLayout


class Ring:
    """The slots of one plan, and the streamed groups that are in them.

    `order` is only a prediction. A block that is skipped or repeated costs a copy and no more.
    """

    def __init__(
        self,
        loader: Loader,
        layout: WeightLayout,
        order: Sequence[WeightGroup],
        slots: int,
        slot_bytes: int,
    ) -> None:
        self.positions = {group: position for position, group in enumerate(order)}
        self.nbytes = slots * slot_bytes
        self._order, self._layout = list(order), layout
        self._slots, self._slot_bytes = slots, slot_bytes
        self._copy = loader.copy
        self._free = loader.allocate_slots(slots, slot_bytes)
        self._prefetched: dict[WeightGroup, DeviceCopy] = {}  # oldest first
        self._in_use: dict[WeightGroup, DeviceCopy] = {}
        self._next = 0
        self._skipped: Set[WeightGroup] = frozenset()

    def skip(self, groups: Set[WeightGroup]) -> None:
        """Leave `groups` out of prefetching. If that is all of them, prefetch for a later pass."""
        self._skipped = frozenset() if self.positions.keys() <= groups else groups

    def take(self, group: WeightGroup) -> DeviceCopy:
        """Return the copy of `group`, and free the slots that were prefetched in vain."""
        prefetched = self._prefetched
        is_hit = group in prefetched and prefetched[group].is_current
        while prefetched and not (is_hit and next(iter(prefetched)) is group):
            self._recycle(prefetched.pop(next(iter(prefetched))))
        if not is_hit:
            self._next = self.positions[group] + 1
        copy = self._in_use[group] = prefetched.pop(group) if is_hit else self._fetch(group)
        return copy

    def give_back(self, group: WeightGroup) -> None:
        """Free the slot of `group`, and prefetch into it."""
        if group in self._in_use:
            self._recycle(self._in_use.pop(group))
        self.fill()

    def fill(self) -> None:
        """Prefetch what comes next into the free slots, around the end and into the next step."""
        while self._free:
            group = self._order[self._next % len(self._order)]
            if group not in self._skipped:
                if group in self._prefetched or group.is_bound or group in self._in_use:
                    return
                self._prefetched[group] = self._fetch(group)
            self._next += 1

    def _fetch(self, group: WeightGroup) -> DeviceCopy:
        # A block that calls another, or that has grown, may find no slot.
        slot = self._free.pop() if self._free and group.nbytes <= self._slot_bytes else None
        return self._copy(group, self._layout, slot)

    def _recycle(self, copy: DeviceCopy) -> None:
        taken = len(self._prefetched) + sum(map(self._has_a_slot, self._in_use.values()))
        if self._has_a_slot(copy) and len(self._free) + taken < self._slots:
            assert copy.buffer is not None
            self._free.append(copy.buffer)

    def _has_a_slot(self, copy: DeviceCopy) -> bool:
        return copy.buffer is not None and copy.buffer.nbytes == self._slot_bytes
