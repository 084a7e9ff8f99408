"""CUDA's caching allocator (c10/cuda/CUDACachingAllocator.cpp), as bookkeeping without memory.

It takes segments from the driver, splits them best fit, and merges neighbours that are free. Only
a segment that is wholly free goes back, and not while a graph's pool has it.
"""

import bisect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

MIB = 1 << 20


@dataclass(eq=False)
class Pool:
    """The default one, or a graph's own. Free spans are sorted by size and address."""

    small: list["Span"] = field(default_factory=list)
    large: list["Span"] = field(default_factory=list)
    has_graph: bool = False


@dataclass(eq=False)
class Span:
    home: list["Span"]  # where it waits while it is free
    address: int
    size: int
    is_free: bool = True
    before: "Span | None" = None
    after: "Span | None" = None

    def __lt__(self, other: "Span") -> bool:
        return (self.size, self.address) < (other.size, other.address)

    @property
    def is_split(self) -> bool:
        return bool(self.before or self.after)


class CachingAllocator:
    def __init__(self, driver_free: Callable[[], int], scale: int = 1) -> None:
        """All of CUDA's sizes are divided by `scale`."""
        self._driver_free, self._mib, self._grain = driver_free, MIB // scale, max(1, 512 // scale)
        self._pools = [Pool()]
        self._segments = itertools.count()
        # The collector frees tensors at any moment, also in the middle of `allocate`.
        self._freed: list[Span] = []
        self.reserved = 0

    def graph_pool(self) -> Pool:
        self._pools.append(Pool(has_graph=True))
        return self._pools[-1]

    def allocate(self, nbytes: int, capturing: Pool | None = None) -> Span | None:
        self._merge_freed()
        size, pool = _round_up(nbytes, self._grain), capturing or self._pools[0]
        is_small = size <= self._mib
        home = pool.small if is_small else pool.large
        index = bisect.bisect_left(home, size, key=lambda span: span.size)
        span = home.pop(index) if index < len(home) else self._reserve(size, home, bool(capturing))
        if span is None:
            return None
        rest = span.size - size
        if rest >= self._grain if is_small else rest > self._mib:
            tail = Span(home, span.address + size, rest, before=span, after=span.after)
            if span.after:
                span.after.before = tail
            span.size, span.after = size, tail
            bisect.insort(home, tail)
        span.is_free = False
        return span

    def _reserve(self, size: int, home: list[Span], is_capturing: bool) -> Span | None:
        mib = self._mib
        size = 2 * mib if size <= mib else 20 * mib if size < 10 * mib else _round_up(size, 2 * mib)
        if size > self._driver_free() and not is_capturing:
            self.release()
        if size > self._driver_free():
            return None
        self.reserved += size
        return Span(home, next(self._segments) << 48, size)

    def free(self, span: Span) -> None:
        self._freed.append(span)

    def _merge_freed(self) -> None:
        while self._freed:
            span = self._freed.pop()
            first = span.before if span.before and span.before.is_free else span
            last = span.after if span.after and span.after.is_free else span
            for neighbour in {first, last} - {span}:
                del span.home[bisect.bisect_left(span.home, neighbour)]
            first.size, first.after = last.address + last.size - first.address, last.after
            if first.after:
                first.after.before = first
            first.is_free = True
            bisect.insort(span.home, first)

    def release(self) -> None:
        """`torch.cuda.empty_cache()`."""
        self._merge_freed()
        for pool in self._pools:
            for home in () if pool.has_graph else (pool.small, pool.large):
                self.reserved -= sum(span.size for span in home if not span.is_split)
                home[:] = [span for span in home if span.is_split]

    def stats(self) -> dict[str, int]:
        """The current figures of `torch.cuda.memory_stats()`."""
        self._merge_freed()
        free = [span for pool in self._pools for span in (*pool.small, *pool.large)]
        return {
            "allocated_bytes.all.current": self.reserved - sum(span.size for span in free),
            "reserved_bytes.all.current": self.reserved,
            "inactive_split_bytes.all.current": sum(span.size for span in free if span.is_split),
        }


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step
