"""Host memory for packs: RAM while there is enough, otherwise a file of our own."""

import contextlib
import mmap
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil
import torch

from hotplate.errors import BudgetError
from hotplate.sizes import format_bytes

# Each mapping holds a file descriptor, so blocks share files. They are sparse until written.
_FILE_BYTES = 1 << 30
_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Region:
    """A page-aligned range of a mapping."""

    mapping: mmap.mmap
    start: int
    nbytes: int
    file: IO[bytes] | None = None

    def tensor(self, offset: int, nbytes: int) -> torch.Tensor:
        """Bytes with a storage object of their own, so that `torch.save` writes only them."""
        if not nbytes:
            return torch.empty(0, dtype=torch.uint8)
        at = self.start + offset
        return torch.frombuffer(self.mapping, dtype=torch.uint8, count=nbytes, offset=at)

    def forget_pages(self) -> None:
        """Let a file's pages leave this process. The system may still cache them."""
        if self.file and hasattr(mmap, "MADV_DONTNEED"):
            self.mapping.madvise(mmap.MADV_DONTNEED, self.start, self.nbytes)


class Host:
    """Hands out regions for one component."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._unused: Region | None = None

    def __del__(self) -> None:
        self._close()

    def _close(self) -> None:
        if self._unused and self._unused.file:
            self._unused.file.close()

    def allocate(self, nbytes: int, in_file: bool) -> Region:
        nbytes = max(1, -(-nbytes // mmap.ALLOCATIONGRANULARITY)) * mmap.ALLOCATIONGRANULARITY
        if not in_file and not _ram_is_short(nbytes):
            mapping = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
            with contextlib.suppress(AttributeError, OSError):  # a hint, which few systems take
                mapping.madvise(mmap.MADV_HUGEPAGE)
            return Region(mapping, 0, nbytes)
        try:
            return self._allocate_in_file(nbytes)
        except OSError as error:
            raise BudgetError(
                f"weights must stream from a file, but {format_bytes(nbytes)} more cannot be "
                f"written to {self.folder} ({error.strerror}); free some disk space, or pass "
                "another cache_dir"
            ) from error

    def _allocate_in_file(self, nbytes: int) -> Region:
        if self._unused is None or self._unused.nbytes < nbytes:
            with contextlib.suppress(OSError):
                self.folder.mkdir(parents=True, exist_ok=True)
            folder = self.folder if os.access(self.folder, os.W_OK) else None
            file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
            size = max(nbytes, _FILE_BYTES)
            file.truncate(size)
            self._close()
            self._unused = Region(mmap.mmap(file.fileno(), size), 0, size, file)
        free = self._unused
        assert free.file is not None
        if hasattr(os, "posix_fallocate"):  # a full disk would otherwise be a SIGBUS
            os.posix_fallocate(free.file.fileno(), free.start, nbytes)
        self._unused = Region(free.mapping, free.start + nbytes, free.nbytes - nbytes, free.file)
        return Region(free.mapping, free.start, nbytes, free.file)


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


def _ram_is_short(nbytes: int) -> bool:
    available, total = ram()
    return available - nbytes < min(total // 6, 8 << 30)
