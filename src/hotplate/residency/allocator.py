"""Reading torch's caching allocator. Not all that it has cached can be used for anything."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Memory:
    allocated: int  # by this process, as the device's allocator counts it
    available: int  # what this process could allocate on top of that, in pieces of any size
    total: int
    peak: int
    fragments: int = 0  # free, but beside live tensors, so only what fits in a gap can use it
    in_graphs: int = 0  # free, but kept for the activations of captured graphs


class Allocator:
    def __init__(self, stats: Callable[[], Mapping[str, int]]) -> None:
        """`stats` is `torch.accelerator.memory_stats` of one device."""
        self._stats = stats
        # What each graph's pool has cached, and how much of that is split.
        self._pools: weakref.WeakKeyDictionary[object, tuple[int, int]]
        self._pools = weakref.WeakKeyDictionary()

    def memory(self, free: int, total: int) -> Memory:
        """`free` and `total` are the driver's figures."""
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
        """What is cached during a capture belongs to `graph` for as long as that lives."""
        before = _cached(self._stats())
        yield
        after = _cached(self._stats())
        self._pools[graph] = max(0, after[0] - before[0]), max(0, after[1] - before[1])


def _cached(stats: Mapping[str, int]) -> tuple[int, int]:
    """The bytes that are reserved and not in use, and those of them in split segments."""
    reserved, allocated, split = (
        stats.get(f"{name}_bytes.all.current", 0)
        for name in ("reserved", "allocated", "inactive_split")
    )
    return reserved - allocated, split
