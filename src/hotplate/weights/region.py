"""The memory behind a flat buffer: RAM, or part of a file. It never changes its address."""

import contextlib
import mmap
import os
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hotplate import forks
from hotplate.weights import pages
from hotplate.weights.use import Use

# Each file holds descriptors, so regions share files. They are sparse until written.
_FILE_BYTES = 1 << 30


class _Bytes(np.ndarray):
    """An array that refers to its region, so that a region lives as long as its tensors."""

    region: "Region"


class Region:
    """A page-aligned range of a mapping."""

    def __init__(self, mapping: mmap.mmap, start: int, nbytes: int, in_file: bool) -> None:
        self.mapping, self.start, self.nbytes, self.in_file = mapping, start, nbytes, in_file
        self.use = Use()
        self.unpin: weakref.finalize[Any, Any] | None = None

    @property
    def is_pinned(self) -> bool:
        return self.unpin is not None and self.unpin.alive

    def tensor(self, offset: int, nbytes: int) -> torch.Tensor:
        """Return some bytes on a storage of their own, so that `torch.save` writes only them."""
        if not nbytes:
            return torch.empty(0, dtype=torch.uint8)
        data = np.frombuffer(self.mapping, np.uint8, nbytes, self.start + offset).view(_Bytes)
        data.region = self
        return torch.frombuffer(data, dtype=torch.uint8)

    def forget_pages(self) -> None:
        """Let a file's pages leave this process. The system may still cache them."""


class _File:
    """A sparse temporary file, mapped whole, that regions are cut from."""

    def __init__(self, folder: Path, nbytes: int) -> None:
        file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, file.close).atexit = False
        self.descriptor, self.used = file.fileno(), 0
        self.mapping = mmap.mmap(self.descriptor, file.truncate(nbytes))
        self.is_frozen = False  # two processes read it, so neither may write to it
        forks.before(self, _File._freeze)

    def _freeze(self) -> None:
        self.is_frozen = True


class Spill:
    """Hands out parts of nameless files, for weights that RAM has no room for."""

    def __init__(self, folder: Path) -> None:
        self._wanted = folder
        self._file: _File | None = None

    def folder(self) -> Path:
        with contextlib.suppress(OSError):
            self._wanted.mkdir(parents=True, exist_ok=True)
        return self._wanted if os.access(self._wanted, os.W_OK) else Path(tempfile.gettempdir())

    def reserve(self, nbytes: int) -> tuple[_File, int]:
        """Return a file, and the offset of `nbytes` in it."""
        file = self._file
        if file is None or file.is_frozen or file.used + nbytes > len(file.mapping):
            file = self._file = _File(self.folder(), max(nbytes, _FILE_BYTES))
        if hasattr(os, "posix_fallocate"):  # a full disk would otherwise be a SIGBUS
            os.posix_fallocate(file.descriptor, file.used, nbytes)
        file.used += nbytes
        return file, file.used - nbytes


class OwnRegion(Region):
    """A region that hotplate allocated. After a fork each process has its own, even in a file."""

    def __init__(self, spill: Spill, nbytes: int, in_file: bool, use: Use) -> None:
        self._spill, self._is_shared = spill, False
        if in_file:
            file, offset = spill.reserve(nbytes)
            super().__init__(file.mapping, offset, nbytes, in_file=True)
            self._lies_in(file, offset)
        else:
            super().__init__(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), 0, nbytes, False)
            with contextlib.suppress(AttributeError, OSError):  # a hint, which few systems take
                self.mapping.madvise(mmap.MADV_HUGEPAGE)
        self.use = use

    def _lies_in(self, file: _File, offset: int) -> None:
        self._file, self._offset, self.in_file, self._is_shared = file, offset, True, True
        forks.finalize(self, _give_back, self.mapping, self.start, self.nbytes).atexit = False
        forks.before(self, OwnRegion._make_private)

    def _mapper(self, file: _File, offset: int, shared: bool) -> Any:
        address = pages.address_of(self.mapping) + self.start
        return pages.mapper(address, self.nbytes, file.descriptor, offset, shared)

    def _make_private(self) -> None:
        """Remap the region copy-on-write, so that forked processes do not share their edits."""
        if self._is_shared:
            try:
                self._mapper(self._file, self._offset, shared=False)()
            except OSError:  # the old pages may be gone by then
                self._mapper(self._file, self._offset, shared=True)()
                raise
            self._is_shared = False

    def move_to_file(self) -> None:
        """Free its RAM by mapping a file at the same address, which no tensor or alias notices."""
        file, offset = self._spill.reserve(self.nbytes)
        if self.unpin:
            self.unpin()
        map_file = self._mapper(file, offset, shared=True)
        ours = memoryview(self.mapping).cast("Q")
        stored = memoryview(file.mapping)[offset : offset + self.nbytes].cast("Q")
        # Another thread may be editing an idle model. No write can begin during these lines, which
        # keep the GIL, and one that is under way shows as a difference.
        stored[:] = ours
        if stored == ours:
            map_file()
            self._lies_in(file, offset)
            file.mapping.madvise(mmap.MADV_DONTNEED, offset, self.nbytes)
        else:
            _give_back(file.mapping, offset, self.nbytes)

    def forget_pages(self) -> None:
        if self._is_shared and hasattr(mmap, "MADV_DONTNEED"):
            self.mapping.madvise(mmap.MADV_DONTNEED, self.start, self.nbytes)
        elif self.in_file:
            pages.forget_unedited(self.mapping, self.start, self.start + self.nbytes)


def _give_back(mapping: mmap.mmap, start: int, nbytes: int) -> None:
    # Not every file system can make a hole, and none does so through a private mapping.
    for advice in ("MADV_REMOVE", "MADV_DONTNEED"):
        with contextlib.suppress(AttributeError, OSError):
            mapping.madvise(getattr(mmap, advice), start, nbytes)
