"""Host memory for packs: RAM while there is enough, otherwise a file of our own."""

import contextlib
import ctypes
import mmap
import os
import platform
import sys
import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO

import numpy as np
import psutil
import torch

from hotplate.errors import BudgetError
from hotplate.sizes import format_bytes

# Each mapping holds a file descriptor, so blocks share files. They are sparse until written.
_FILE_BYTES = 1 << 30
_TRIM_BYTES = 8 << 20
_CGROUP = Path("/sys/fs/cgroup")


class Region:
    """A page-aligned range of a mapping."""

    is_borrowed = False  # True: the file is someone else's, and is never written

    def __init__(self, mapping: mmap.mmap, start: int, nbytes: int, in_file: bool) -> None:
        self.mapping, self.start, self.nbytes, self.in_file = mapping, start, nbytes, in_file
        # Every tensor keeps this alive, so its end is that of the last one.
        self._bytes = np.frombuffer(mapping, np.uint8, nbytes, start)
        if in_file and not self.is_borrowed:
            weakref.finalize(self._bytes, _punch_hole, mapping, start, nbytes).atexit = False

    def tensor(self, offset: int, nbytes: int) -> torch.Tensor:
        """Bytes with a storage object of their own, so that `torch.save` writes only them."""
        if not nbytes:
            return torch.empty(0, dtype=torch.uint8)
        return torch.frombuffer(self._bytes, dtype=torch.uint8, count=nbytes, offset=offset)

    def forget_pages(self) -> None:
        """Let a file's pages leave this process. The system may still cache them."""
        if self.in_file and hasattr(mmap, "MADV_DONTNEED"):
            self.mapping.madvise(mmap.MADV_DONTNEED, self.start, self.nbytes)


# A forked process shares the file, and may still be using what we have dropped.
_forked = threading.Event()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_forked.set)


def _punch_hole(mapping: mmap.mmap, start: int, nbytes: int) -> None:
    if _forked.is_set():
        return
    with contextlib.suppress(AttributeError, OSError):  # not every file system can
        mapping.madvise(mmap.MADV_REMOVE, start, nbytes)


class Host:
    """Hands out regions for one component."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._file: IO[bytes] | None = None
        self._used = self._freed = 0

    def __del__(self) -> None:
        self._close()

    def _close(self) -> None:
        if self._file:
            self._file.close()

    def return_freed_memory(self, nbytes: int) -> None:
        """glibc keeps what tensors free for later ones, which would double the weights in RAM."""
        self._freed += nbytes
        if self._freed >= _TRIM_BYTES and platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
            self._freed = 0

    def allocate(self, nbytes: int, in_file: bool) -> Region:
        nbytes = max(1, -(-nbytes // mmap.ALLOCATIONGRANULARITY)) * mmap.ALLOCATIONGRANULARITY
        if not in_file and not ram_is_short(nbytes):
            mapping = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
            with contextlib.suppress(AttributeError, OSError):  # a hint, which few systems take
                mapping.madvise(mmap.MADV_HUGEPAGE)
            return Region(mapping, 0, nbytes, in_file=False)
        try:
            return self._allocate_in_file(nbytes)
        except OSError as error:
            raise BudgetError(
                f"weights must stream from a file, but {format_bytes(nbytes)} more cannot be "
                f"written to {self.folder} ({error.strerror}); free some disk space, or pass "
                "another cache_dir"
            ) from error

    def _allocate_in_file(self, nbytes: int) -> Region:
        if self._file is None or self._used + nbytes > len(self._mapping):
            with contextlib.suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
            folder = self.folder if os.access(self.folder, os.W_OK) else None
            file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
            self._mapping: mmap.mmap = mmap.mmap(
                file.fileno(), file.truncate(max(nbytes, _FILE_BYTES))
            )
            self._close()
            self._file, self._used = file, 0
        if hasattr(os, "posix_fallocate"):  # a full disk would otherwise be a SIGBUS
            os.posix_fallocate(self._file.fileno(), self._used, nbytes)
        self._used += nbytes
        return Region(self._mapping, self._used - nbytes, nbytes, in_file=True)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def ram() -> tuple[int, int]:
    """Return the bytes that are available and the total, within a container's limit."""
    machine = psutil.virtual_memory()
    try:
        limit = int((_CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # no container, or a limit of "max"
        return machine.available, machine.total
    available = limit - int(used["anon"]) - int(used["shmem"])
    return min(available, machine.available), min(limit, machine.total)


def ram_is_short(nbytes: int) -> bool:
    available, total = ram()
    return available - nbytes < min(total // 6, 8 << 30)
