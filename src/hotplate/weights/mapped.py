"""Weights that lie in a bundle's file as they would in a pack, so that the file is the pack."""

import mmap
import weakref
from collections.abc import Sequence

import torch

from hotplate.weights import pages
from hotplate.weights.layout import ALIGNMENT, Place, same_order
from hotplate.weights.region import Region

# Reading one page may map this much around it, so a unit brings in pages of its neighbours.
_MAPPED_TOGETHER = 2 << 20

_addresses: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()


def map_file(descriptor: int) -> mmap.mmap:
    """A private mapping: an edit makes a copy of its page, and never reaches the file."""
    mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    _addresses[mapping] = pages.address_of(mapping)
    return mapping


class _Borrowed(Region):
    """The file is someone else's, and is never written."""

    def forget_pages(self) -> None:
        start = max(0, self.start - _MAPPED_TOGETHER)
        end = min(len(self.mapping), self.start + self.nbytes + _MAPPED_TOGETHER)
        pages.forget_unedited(self.mapping, start, end)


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
