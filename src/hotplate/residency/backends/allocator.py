"""Reads torch's caching allocator, and tells usable cached memory from fragments and pools."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping

from hotplate.residency.budget import Memory


class Allocator:
    """Turns one device's `memory_stats` into `Memory`, minding the pools of its graphs."""

    def __init__(self, stats: Callable[[], Mapping[str, int]]) -> None:
        """`stats` is `torch.accelerator.memory_stats` of one device."""
        self._stats = stats
        # What each graph's pool has cached, and how much of that is split.
        self._pools: weakref.WeakKeyDictionary[object, tuple[int, int]]
        self._pools = weakref.WeakKeyDictionary()

    def memory(self, free: int, total: int) -> Memory:
        """Take a reading. `free` and `total` are the driver's figures."""
        stats, pools = self._stats(), list(self._pools.values())
        cached, split = _cached(stats)
        in_graphs = sum(pool[0] for pool in pools)
        fragments = max(0, split - sum(pool[1] for pool in pools))
        return Memory(
            allocated=stats.get("allocated_bytes.all.current", 0),
            available=free + max(0, cached - in_graphs - fragments),
            total=total,
            peak=stats.get("allocated_bytes.all.peak", 0),
            fragments=fragments,
            in_graphs=in_graphs,
        )

    @contextlib.contextmanager
    def capturing(self, graph: object) -> Iterator[None]:
        """Count what is cached during a capture as the pool of `graph`, while that lives."""
        before = _cached(self._stats())
        yield
        after = _cached(self._stats())
        self._pools[graph] = max(0, after[0] - before[0]), max(0, after[1] - before[1])


def _cached(stats: Mapping[str, int]) -> tuple[int, int]:
    """Return the bytes that are reserved and unused, and those of them in split segments."""
    reserved, allocated, split = (
        stats.get(f"{name}_bytes.all.current", 0)
        for name in ("reserved", "allocated", "inactive_split")
    )
    return reserved - allocated, split
