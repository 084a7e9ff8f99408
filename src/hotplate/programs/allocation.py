"""The workspace: memory for large temporaries on a CPU, which is used again once it is free.

malloc maps every block above 32 MiB anew, and returns smaller ones to the system as they add up. A
fresh page costs as much as 250 operations on each of its floats.
"""

import functools
import math
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from hotplate.torch_private import empty_strided_cpu
from hotplate.weights.layout import ALIGNMENT, dense_strides

LARGEST_HEAP_BLOCK = (32 << 20) - (64 << 10)
_LARGE_BYTES = 4 << 20  # from here on numpy, unlike torch, asks for huge pages
# What stays free when nothing is in use. A block also needs about twice its input's size.
_IDLE_BYTES = 192 << 20
_MOST_WASTE = 4  # a tensor takes a buffer of at most so many times its size

# By their ids, the oldest first. Any thread may free a tensor at any moment, so there is no lock:
# whoever pops a buffer owns it.
_free: dict[int, NDArray[np.uint8]] = {}
_in_use: dict[int, int] = {}  # their sizes


def empty(*shape: int) -> torch.Tensor:
    """Return a contiguous float32 tensor."""
    return empty_strided(shape, dense_strides(shape), torch.float32)


def empty_strided(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if math.prod(shape) * dtype.itemsize < _LARGE_BYTES:
        return empty_strided_cpu(tuple(shape), tuple(stride), dtype)
    span = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    buffer = _take(span * dtype.itemsize + ALIGNMENT)
    start = -buffer.ctypes.data % ALIGNMENT
    part = buffer[start : start + span * dtype.itemsize]
    # The tensor's storage holds `part`, whatever views there are of it.
    weakref.finalize(part, _give_back, buffer).atexit = False
    return torch.from_numpy(part).view(dtype).as_strided(shape, stride)


def _take(nbytes: int) -> NDArray[np.uint8]:
    fitting = (
        each for each in _free.copy().values() if nbytes <= len(each) <= _MOST_WASTE * nbytes
    )
    taken = (each for each in sorted(fitting, key=len) if _free.pop(id(each), None) is not None)
    if (buffer := next(taken, None)) is None:
        buffer = np.empty(nbytes, np.uint8)
    _in_use[id(buffer)] = len(buffer)
    return buffer


def _give_back(buffer: NDArray[np.uint8]) -> None:
    del _in_use[id(buffer)]
    _free[id(buffer)] = buffer
    free = _free.copy()
    excess = sum(map(len, free.values())) - _IDLE_BYTES - 2 * sum(_in_use.copy().values())
    for key, oldest in free.items():
        if excess > 0 and _free.pop(key, None) is not None:
            excess -= len(oldest)


@functools.cache
def expect_large_blocks() -> None:
    """Have glibc use blocks of up to 32 MiB again, for the results that libraries allocate.

    It keeps twice the largest block that it has seen freed, and returns the rest to the system.
    """
    np.empty(LARGEST_HEAP_BLOCK, np.uint8)
