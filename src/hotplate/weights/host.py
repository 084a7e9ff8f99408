"""Allocates host memory for flat buffers, and decides which are pinned, in RAM or in a file.

There is one account for the process. Pinned memory and RAM go to the weights that are copied most.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import platform
import shutil
import sys
import weakref
from collections.abc import Iterable
from pathlib import Path

import psutil

from hotplate import forks
from hotplate.errors import BudgetError
from hotplate.sizes import format_bytes
from hotplate.weights import pages
from hotplate.weights.region import OwnRegion, Region, Spill
from hotplate.weights.use import Use

_TRIM_BYTES = 8 << 20
_MOST_RESERVED_BYTES = 8 << 30
# Windows, and so WSL2, fails later CUDA calls once about half of RAM is pinned.
_PINNED_SHARE_ON_WINDOWS = 0.4
_CGROUP, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For cgroups v2 and v1: the folder, the limit files, and the counters of unreclaimable memory.
_HIERARCHIES = {
    "": ("", ("memory.max", "memory.high"), ("anon", "shmem")),
    "memory": ("memory", ("memory.limit_in_bytes",), ("total_rss", "total_shmem")),
}

ACCOUNT = forks.Lock()  # held to allocate, move or pin
_regions: weakref.WeakSet[OwnRegion] = weakref.WeakSet()


class HostAllocator:
    """Allocates the regions of one model: in RAM, or else in a file under `folder`."""

    def __init__(self, folder: Path, in_every_step: bool = False) -> None:
        self.folder, self.in_every_step = folder, in_every_step
        self._spill = Spill(folder)
        self._freed = 0

    def note_freed_memory(self, nbytes: int) -> None:
        """Leave `nbytes` for the next `return_freed_memory`, since they may be used again first."""
        self._freed += nbytes

    def return_freed_memory(self, nbytes: int = 0) -> None:
        """Trim the heap. glibc would keep what the old tensors freed, doubling the weights' RAM."""
        self._freed += nbytes
        if self._freed >= _TRIM_BYTES and platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
            self._freed = 0

    def allocate(self, nbytes: int, in_file: bool, use: Use) -> Region:
        nbytes = _in_pages(nbytes)
        with ACCOUNT:
            in_file = in_file or not make_room(nbytes, use)
            try:
                _regions.add(region := OwnRegion(self._spill, nbytes, in_file, use))
            except OSError as error:
                if not in_file:
                    raise
                raise BudgetError(
                    f"weights must stream from a file, but {format_bytes(nbytes)} more cannot be "
                    f"written to {self.folder} ({error.strerror}); free some disk space, or pass "
                    "another cache_dir"
                ) from error
        return region

    def allocate_derived(self, nbytes: int, in_file: bool) -> Region:
        """Allocate for what can be made again, and so is dropped where weights would be moved."""
        with ACCOUNT:
            return OwnRegion(self._spill, _in_pages(nbytes), in_file, Use())

    def spare_disk(self) -> int:
        """Return the free disk space for weights. A tmpfs has none, since it is RAM itself."""
        folder = self._spill.folder()
        return 0 if file_system_of(folder) in ("tmpfs", "ramfs") else shutil.disk_usage(folder).free


def file_system_of(path: Path) -> str:
    path = path.resolve()
    mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    return next((mounts[each] for each in (path, *path.parents) if each in mounts), "")


def _in_pages(nbytes: int) -> int:
    return max(1, -(-nbytes // mmap.ALLOCATIONGRANULARITY)) * mmap.ALLOCATIONGRANULARITY


def make_room(nbytes: int, use: Use) -> bool:
    """Move less used weights to files until RAM has `nbytes` spare. Return whether it has."""
    if (lacking := _in_pages(nbytes) - spare_ram()) <= 0:
        return True
    with ACCOUNT, contextlib.suppress(OSError):
        in_ram = (region for region in _regions if not region.in_file and pages.CAN_MAP_OVER)
        for region in (displaced := _displaced(in_ram, use, lacking)):
            region.move_to_file()
        return bool(displaced) and _in_pages(nbytes) <= spare_ram()
    return False


def make_room_to_pin(region: Region, was_refused: bool) -> bool:
    """Unpin less used regions until `region` fits the limit. Return whether it may be pinned."""
    pinned = [each for each in _regions if each.is_pinned]
    lacking = sum(each.nbytes for each in pinned) + region.nbytes - _most_pinned()
    if was_refused:  # the driver has a limit of its own
        lacking = max(lacking, region.nbytes)
    for each in (displaced := _displaced(pinned, region.use, lacking)):
        assert each.unpin is not None
        each.unpin()
    return lacking <= 0 or bool(displaced)


def _displaced(holders: Iterable[OwnRegion], use: Use, nbytes: int) -> list[OwnRegion]:
    """Pick the least used regions that `use` outranks, or none if they have not `nbytes` in all."""
    chosen = []
    for region in sorted((r for r in holders if use.outranks(r.use)), key=lambda r: r.use.rank):
        if nbytes > 0:
            chosen.append(region)
            nbytes -= region.nbytes
    return chosen if nbytes <= 0 else []


def _most_pinned() -> int:
    is_windows = sys.platform == "win32" or "microsoft" in platform.release().lower()
    return int(ram()[1] * _PINNED_SHARE_ON_WINDOWS) if is_windows else sys.maxsize


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def spare_ram() -> int:
    """Return the RAM that weights may still take, less a reserve for activations and builds."""
    available, total = ram()
    return available - reserve_of(total)


def reserve_of(total: int) -> int:
    return min(total // 6, _MOST_RESERVED_BYTES)


def ram() -> tuple[int, int]:
    """Return the bytes that are available and the total, within the limits of our cgroups."""
    machine = psutil.virtual_memory()
    available, total = machine.available, machine.total
    for file, kinds in _limits(_CGROUP, _OWN_CGROUPS):
        with contextlib.suppress(OSError, ValueError):  # a limit of "max"
            if (limit := int(file.read_text())) < machine.total:
                lines = map(str.split, file.with_name("memory.stat").read_text().splitlines())
                used = sum(int(nbytes) for kind, nbytes in lines if kind in kinds)
                available, total = min(available, limit - used), min(total, limit)
    return available, total


@functools.cache
def _limits(root: Path, own: Path) -> list[tuple[Path, tuple[str, ...]]]:
    """Find the limit files of our cgroups and their ancestors. In a container ours is the root."""
    found: list[tuple[Path, tuple[str, ...]]] = []
    with contextlib.suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in own.read_text().splitlines()):
            if controllers in _HIERARCHIES:
                folder, names, kinds = _HIERARCHIES[controllers]
                group = Path(path.lstrip("/"))
                files = (root / folder / g / n for g in (group, *group.parents) for n in names)
                found += [(file, kinds) for file in files if file.exists()]
    return found
