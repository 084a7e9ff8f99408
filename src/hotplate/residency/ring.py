"""Streaming: blocks take turns in a few slots, and are copied ahead of their use."""

from collections.abc import Sequence

from hotplate.residency import copies
from hotplate.residency.copies import Copy
from hotplate.residency.device import Device
from hotplate.weights.group import WeightGroup
from hotplate.weights.layout import WeightLayout


class Ring:
    """`order` is a prediction. A block that is skipped or repeated costs a copy and no more."""

    def __init__(
        self,
        device: Device,
        layout: WeightLayout,
        order: Sequence[WeightGroup],
        slots: int,
        slot_bytes: int,
    ) -> None:
        self.order = list(order)
        self.positions = {group: position for position, group in enumerate(order)}
        self.slots, self.slot_bytes = slots, slot_bytes
        self._device, self._layout = device, layout
        # Without streams nothing is copied ahead, and a block's memory is simply freed after use.
        self._free = [copies.allocate(device, slot_bytes) for _ in range(slots * device.streams)]
        # LoRAs are merged into a slot, whose pages would then count on top of any mapped ones.
        self._maps = device.is_host and not any(group.adaptation for group in order)
        self._ahead: dict[WeightGroup, Copy] = {}
        self._lent: dict[WeightGroup, Copy] = {}
        self._next = 0
        self.skipped: set[WeightGroup] = set()  # by the pass that is running

    @property
    def nbytes(self) -> int:
        return self.slots * self.slot_bytes

    def take(self, group: WeightGroup) -> Copy:
        fetched = group in self._ahead and self._ahead[group].is_current
        while self._ahead and not (fetched and next(iter(self._ahead)) is group):
            self._recycle(self._ahead.pop(next(iter(self._ahead))))
        if not fetched:
            self._next = self.positions[group] + 1
        copy = self._ahead.pop(group) if fetched else self._fetch(group)
        self._lent[group] = copy
        return copy

    def give_back(self, group: WeightGroup) -> None:
        if group in self._lent:
            self._recycle(self._lent.pop(group))
        self.fill()

    def fill(self) -> None:
        """Copy what comes next into the free slots, around the end and into the next step."""
        # If this pass uses none of them, they are copied for a later one.
        skipped = set() if self.skipped.issuperset(self.order) else self.skipped
        while self._free:
            group = self.order[self._next % len(self.order)]
            if group in skipped:
                self._next += 1
                continue
            if group in self._ahead or group.is_bound or group in self._lent:
                return
            self._ahead[group] = self._fetch(group)
            self._next += 1

    def _fetch(self, group: WeightGroup) -> Copy:
        if not self._device.streams:
            return copies.copied(group, self._layout, self._device)
        # A block that calls another, or that has grown, may find no slot.
        slot = self._free.pop() if self._free and group.nbytes <= self.slot_bytes else None
        if self._maps:
            return copies.Mapped(group, self._device, slot)
        return copies.uploaded(group, self._layout, self._device, slot)

    def _recycle(self, copy: Copy) -> None:
        taken = len(self._ahead) + sum(map(self._has_a_slot, self._lent.values()))
        if self._has_a_slot(copy) and len(self._free) + taken < self.slots:
            assert copy.buffer is not None
            self._free.append(copy.buffer)

    def _has_a_slot(self, copy: Copy) -> bool:
        return copy.buffer is not None and copy.buffer.nbytes == self.slot_bytes
