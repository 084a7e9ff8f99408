"""Chooses which blocks stay on the device and which are streamed, from their sizes alone."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    """Which blocks are streamed, and the ring that they need."""

    streamed: tuple[int, ...]  # positions in the order of use; every other block stays
    slots: int  # buffers that the streamed blocks take turns in
    slot_bytes: int
    resident_bytes: int
    streamed_bytes: int

    @property
    def ring_bytes(self) -> int:
        return self.slots * self.slot_bytes

    @property
    def device_bytes(self) -> int:
        return self.resident_bytes + self.ring_bytes


def smallest_budget(sizes: Sequence[int]) -> int:
    """Return the least that `plan` can work with: one slot for the largest block."""
    return max(sizes, default=0)


def plan(sizes: Sequence[int], budget: int, slots: int = 3, seldom: Collection[int] = ()) -> Plan:
    """Keep as many blocks as fit, and spread the rest so that copies hide behind compute.

    `budget` is at least `smallest_budget(sizes)`. Of two or more slots, one is in use while the
    others are being filled. Blocks at the positions `seldom` run in only some steps, so they are
    streamed rather than the others.
    """
    if sum(sizes) <= budget:
        return _priced(sizes, (), 0)
    # A slot must hold the largest streamed block, so keeping the largest blocks can free room.
    limits = sorted({size for size in sizes if size}, reverse=True)
    overlapping, everywhere = range(slots, 1, -1), range(len(sizes))
    for counts, among in ((overlapping, seldom), (overlapping, everywhere), ((1,), everywhere)):
        found = [_spread(sizes, among, budget, n, limit) for n in counts for limit in limits]
        if fitting := [candidate for candidate in found if candidate.device_bytes <= budget]:
            return min(fitting, key=_cost)
    raise ValueError(f"{budget} bytes cannot hold a block of {smallest_budget(sizes)}")


def _cost(candidate: Plan) -> float:
    # A third slot smooths over uneven blocks, which is worth a little more traffic.
    return candidate.streamed_bytes * (1.0 if candidate.slots > 2 else 1.03)


def _spread(
    sizes: Sequence[int], among: Collection[int], budget: int, slots: int, limit: int
) -> Plan:
    """Stream blocks of up to `limit` bytes, at an even rate along the order of use."""
    excess = sum(sizes) + slots * limit - budget
    eligible = [position for position in sorted(among) if 0 < sizes[position] <= limit]
    total = sum(sizes[position] for position in eligible)
    streamed, moved, passed = [], 0, 0
    for position in eligible:
        passed += sizes[position]
        if moved * total < excess * passed:
            streamed.append(position)
            moved += sizes[position]
    return _priced(sizes, tuple(streamed), min(slots, len(streamed)))


def _priced(sizes: Sequence[int], streamed: tuple[int, ...], slots: int) -> Plan:
    moving = [sizes[position] for position in streamed]
    return Plan(streamed, slots, max(moving, default=0), sum(sizes) - sum(moving), sum(moving))
