"""Weights that lie in a bundle's file as they would in a pack, so that the file is the pack."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from hotplate.weights.host import Region
from hotplate.weights.layout import ALIGNMENT, Place, same_order

_PAGE_TABLE = Path("/proc/self/pagemap")
_OF_THE_FILE, _PRESENT_OR_SWAPPED = np.uint64(1 << 61), np.uint64(3 << 62)
# Reading one page may map this much around it, so a unit brings in pages of its neighbours.
_MAPPED_TOGETHER = 2 << 20

_addresses: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()


def map_file(descriptor: int) -> mmap.mmap:
    """A private mapping: an edit makes a copy of its page, and never reaches the file."""
    mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    _addresses[mapping] = np.frombuffer(mapping, np.uint8).ctypes.data
    return mapping


class _Borrowed(Region):
    is_borrowed = True

    def forget_pages(self) -> None:
        start = max(0, self.start - _MAPPED_TOGETHER)
        end = min(len(self.mapping), self.start + self.nbytes + _MAPPED_TOGETHER)
        first, last = start // mmap.PAGESIZE, -(-end // mmap.PAGESIZE)
        entries = _page_table(_addresses[self.mapping] // mmap.PAGESIZE + first, last - first)
        is_held = entries & _PRESENT_OR_SWAPPED != 0
        # Dropping an edited page would bring back the file's bytes.
        edited = first + np.flatnonzero(is_held & (entries & _OF_THE_FILE == 0))
        bounds = np.concatenate([[first - 1], edited, [last]])
        for gap in np.flatnonzero(np.diff(bounds) > 1) if is_held.any() else ():
            page, count = int(bounds[gap]) + 1, int(bounds[gap + 1] - bounds[gap]) - 1
            self.mapping.madvise(mmap.MADV_DONTNEED, page * mmap.PAGESIZE, count * mmap.PAGESIZE)


def _page_table(page: int, count: int) -> np.ndarray:
    """Only the kernel sees every write. Where it does not tell, pages stay until it needs them."""
    with contextlib.suppress(OSError), _PAGE_TABLE.open("rb", buffering=0) as table:
        if len(entries := os.pread(table.fileno(), 8 * count, 8 * page)) == 8 * count:
            return np.frombuffer(entries, np.uint64)
    return np.zeros(count, np.uint64)


def region_of(
    tensors: Sequence[torch.Tensor], places: Sequence[Place], nbytes: int
) -> Region | None:
    """The part of a mapped file in which every tensor is at its place, if there is one."""
    if not _addresses or not all(tensor.is_cpu for tensor in tensors):
        return None
    pairs = [(tensor, place) for tensor, place in zip(tensors, places, strict=True) if place.nbytes]
    starts = {tensor.data_ptr() - place.offset for tensor, place in pairs}
    if len(starts) != 1 or not all(same_order(p.shape, t.stride(), p.stride) for t, p in pairs):
        return None
    (start,) = starts
    for mapping, address in list(_addresses.items()):
        if 0 <= start - address <= len(mapping) - nbytes and start % ALIGNMENT == 0:
            return _Borrowed(mapping, start - address, nbytes, in_file=True)
    return None
