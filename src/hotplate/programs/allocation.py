"""Memory for large temporaries on a CPU.

malloc maps every block above 32 MiB anew, and a fresh page costs as much as 250 operations on each
of its floats. Huge pages come ten times as fast, and numpy asks for them where torch does not.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from hotplate.torch_private import empty_strided_cpu
from hotplate.weights.layout import ALIGNMENT, dense_strides

_LARGE_BYTES = 8 << 20
_LARGEST_HEAP_BLOCK = (32 << 20) - (64 << 10)


def empty(*shape: int) -> torch.Tensor:
    """Return a contiguous float32 tensor."""
    return empty_strided(shape, dense_strides(shape), torch.float32)


def empty_strided(shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    if math.prod(shape) * dtype.itemsize < _LARGE_BYTES:
        return empty_strided_cpu(tuple(shape), tuple(stride), dtype)
    span = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    data = np.empty(span * dtype.itemsize + ALIGNMENT, np.uint8)
    start = -data.ctypes.data % ALIGNMENT
    flat = torch.from_numpy(data[start : start + span * dtype.itemsize]).view(dtype)
    return flat.as_strided(shape, stride)


@functools.cache
def expect_large_blocks() -> None:
    """Have glibc use blocks of up to 32 MiB again, for the results that libraries allocate.

    It keeps twice the largest block that it has seen freed, and returns the rest to the system.
    """
    np.empty(_LARGEST_HEAP_BLOCK, np.uint8)
