"""Finds the files that weights are mapped from: bundles, and checkpoints that a library loaded.

A bundle lays weights out as a flat buffer does, so its file serves as the flat buffer.
"""

import bisect
import contextlib
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch

from hotplate.weights import pages
from hotplate.weights.flatten import flatten
from hotplate.weights.layout import ALIGNMENT, Place, same_order
from hotplate.weights.leases import MappedFile
from hotplate.weights.region import Region

# Reading one page may map this much around it, so a group brings in its neighbours' pages.
_MAPPED_TOGETHER = 2 << 20
_MAPPINGS = Path("/proc/self/maps")

_addresses: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()
_files: weakref.WeakKeyDictionary[torch.UntypedStorage, MappedFile | None]
_files = weakref.WeakKeyDictionary()


def map_file(descriptor: int) -> mmap.mmap:
    """Map a bundle's file copy-on-write, so that an edit never reaches it."""
    mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
    _addresses[mapping] = pages.address_of(mapping)
    return mapping


def _bundles() -> Iterator[tuple[mmap.mmap, int]]:
    for reference in _addresses.keyrefs():  # a copy, since other threads may be loading
        if (mapping := reference()) is not None:
            yield mapping, _addresses[mapping]


def is_in_a_bundle(address: int) -> bool:
    return any(0 <= address - start < len(mapping) for mapping, start in _bundles())


def is_in_a_checkpoint(tensor: torch.Tensor) -> bool:
    """Whether `checkpoints_of` has found the file that a plain tensor is mapped from."""
    return tensor.is_cpu and _files.get(tensor.untyped_storage()) is not None


def checkpoints_of(weights: Iterable[torch.Tensor], cache: Path) -> set[MappedFile]:
    """Lease the files that a library has left these mapped from, as `from_pretrained` does."""
    leaves: list[torch.Tensor] = []
    for weight in weights:
        flatten(weight, leaves)
    on_host = (leaf for leaf in leaves if leaf.is_cpu and leaf.layout == torch.strided)
    storages = {storage for leaf in on_host if not (storage := leaf.untyped_storage()).resizable()}
    if new := [storage for storage in storages if storage not in _files]:
        _files.update(dict.fromkeys(new))
        _lease(sorted(new, key=torch.UntypedStorage.data_ptr), cache)
    return {file for storage in storages if (file := _files[storage])}


def _lease(storages: list[torch.UntypedStorage], cache: Path) -> None:
    addresses = [storage.data_ptr() for storage in storages]
    for start, end, inode, path in _private_mappings():
        inside = storages[bisect.bisect_left(addresses, start) : bisect.bisect_left(addresses, end)]
        if not inside or is_in_a_bundle(start):
            continue
        with contextlib.suppress(OSError), path.open("rb") as opened:  # unless it has been deleted
            if os.fstat(opened.fileno()).st_ino == inode:
                file = MappedFile(opened.fileno(), path, cache)
                for storage in inside:
                    file.cover(storage, storage.data_ptr(), storage.nbytes())
                    _files[storage] = file
                file.lease()


def _private_mappings() -> Iterator[tuple[int, int, int, Path]]:
    """Yield the start, end, inode and path of each private file mapping. Only Linux lists them."""
    for line in os.fsdecode(_MAPPINGS.read_bytes()).split("\n") if _MAPPINGS.exists() else ():
        match line.split(maxsplit=5):
            case [span, "rw-p", _, _, inode, path] if path.startswith("/"):
                start, end = (int(each, 16) for each in span.split("-"))
                yield start, end, int(inode), Path(path)


class _Borrowed(Region):
    """A region in a bundle's file, which is never written."""

    def forget_pages(self) -> None:
        start = max(0, self.start - _MAPPED_TOGETHER)
        end = min(len(self.mapping), self.start + self.nbytes + _MAPPED_TOGETHER)
        pages.forget_unedited(self.mapping, start, end)


def region_of(
    tensors: Sequence[torch.Tensor], places: Sequence[Place], nbytes: int
) -> Region | None:
    """Return the part of a bundle in which every tensor lies at its place, if there is one."""
    if not _addresses or not all(tensor.is_cpu for tensor in tensors):
        return None
    pairs = [(tensor, place) for tensor, place in zip(tensors, places, strict=True) if place.nbytes]
    starts = {tensor.data_ptr() - place.offset for tensor, place in pairs}
    if len(starts) != 1 or not all(same_order(p.shape, t.stride(), p.stride) for t, p in pairs):
        return None
    (start,) = starts
    for mapping, address in _bundles():
        if 0 <= start - address <= len(mapping) - nbytes and start % ALIGNMENT == 0:
            return _Borrowed(mapping, start - address, nbytes, in_file=True)
    return None
