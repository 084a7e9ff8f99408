"""System calls on pages: telling anonymous ones from a file's, dropping them, and remapping."""

import contextlib
import ctypes
import functools
import mmap
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

_PAGE_TABLE = Path("/proc/self/pagemap")
_OF_THE_FILE, _PRESENT_OR_SWAPPED = np.uint64(1 << 61), np.uint64(3 << 62)
_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs; Python's mmap cannot choose an address
CAN_MAP_OVER = os.name == "posix"


def address_of(mapping: mmap.mmap) -> int:
    return int(np.frombuffer(mapping, np.uint8).ctypes.data)


def page_table(page: int, count: int) -> np.ndarray:
    """Read /proc/self/pagemap, which shows every written page. Without it none seems present."""
    with contextlib.suppress(OSError), _PAGE_TABLE.open("rb", buffering=0) as table:
        if len(entries := os.pread(table.fileno(), 8 * count, 8 * page)) == 8 * count:
            return np.frombuffer(entries, np.uint64)
    return np.zeros(count, np.uint64)


def _are_anonymous(entries: np.ndarray) -> np.ndarray:
    return np.asarray((entries & _PRESENT_OR_SWAPPED != 0) & (entries & _OF_THE_FILE == 0))


def is_anonymous(address: int) -> bool:
    """Whether this page takes RAM for good, unlike a file's, which the system can drop."""
    return bool(_are_anonymous(page_table(address // mmap.PAGESIZE, 1))[0])


def forget_unedited(mapping: mmap.mmap, start: int, end: int) -> None:
    """Drop a private mapping's pages, but for edited ones: the file's bytes would come back."""
    first, last = start // mmap.PAGESIZE, -(-end // mmap.PAGESIZE)
    entries = page_table(address_of(mapping) // mmap.PAGESIZE + first, last - first)
    bounds = np.concatenate([[first - 1], first + np.flatnonzero(_are_anonymous(entries)), [last]])
    for gap in np.flatnonzero(np.diff(bounds) > 1) if (entries & _PRESENT_OR_SWAPPED).any() else ():
        page, count = int(bounds[gap]) + 1, int(bounds[gap + 1] - bounds[gap]) - 1
        mapping.madvise(mmap.MADV_DONTNEED, page * mmap.PAGESIZE, count * mmap.PAGESIZE)


def mapper(
    address: int, nbytes: int, descriptor: int, offset: int, shared: bool
) -> Callable[[], Any]:
    """Return a function that maps part of a file over `address`, with the GIL held."""
    flags = _MAP_FIXED | (mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE)
    access = mmap.PROT_READ | mmap.PROT_WRITE
    return functools.partial(_mmap(), address, nbytes, access, flags, descriptor, offset)


@functools.cache
def _mmap() -> Any:
    def check(result: int, *_: Any) -> int:
        if result == -1:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        return result

    function: Any = ctypes.PyDLL(None, use_errno=True).mmap
    function.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    function.restype, function.errcheck = ctypes.c_ssize_t, check
    return function
