"""How tensors lie in memory: strides, alignment, and places in a flat buffer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

# Compiled CUDA kernels assume 16 bytes, and CPU libraries round differently below 64.
ALIGNMENT = 64
_PACK_ALIGNMENT = 256


@dataclass(frozen=True)
class Place:
    """Where one tensor lies in a flat buffer."""

    offset: int
    nbytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def view(self, buffer: torch.Tensor, stride: tuple[int, ...] | None = None) -> torch.Tensor:
        return self.shaped(buffer[self.offset : self.offset + self.nbytes], stride)

    def shaped(self, data: torch.Tensor, stride: tuple[int, ...] | None = None) -> torch.Tensor:
        return data.view(self.dtype).as_strided(self.shape, stride or self.stride)


def lay_out(tensors: Sequence[torch.Tensor]) -> tuple[list[Place], int]:
    """Place `tensors` one after another, each in its own order of dimensions."""
    places, offset = [], 0
    for tensor in tensors:
        nbytes = tensor.numel() * tensor.element_size()
        places.append(Place(offset, nbytes, tensor.dtype, tuple(tensor.shape), _dense(tensor)))
        offset += -(-nbytes // _PACK_ALIGNMENT) * _PACK_ALIGNMENT
    return places, offset


def _dense(tensor: torch.Tensor) -> tuple[int, ...]:
    if tensor.is_contiguous():
        return dense_strides(tensor.shape)
    return torch.empty_like(tensor, device="meta").stride()


def dense_strides(shape: Sequence[Any], channels_last: bool = False) -> tuple[Any, ...]:
    order = [1, *range(len(shape) - 1, 1, -1), 0] if channels_last else range(len(shape))[::-1]
    strides, step = [1] * len(shape), 1
    for dim in order:
        strides[dim] = step
        step = step * shape[dim]
    return tuple(strides)


def same_order(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two sets of strides address the same bytes. A size of 1 has no say."""
    return all(a == b or n == 1 for n, a, b in zip(shape, first, second, strict=True))


def conform(tensor: torch.Tensor, stride: tuple[int, ...]) -> torch.Tensor:
    """Return `tensor` aligned and with exactly these strides, copied only if it has to be."""
    if tensor.data_ptr() % ALIGNMENT == 0:
        if tensor.stride() == stride:
            return tensor
        if same_order(tensor.shape, tensor.stride(), stride):
            return tensor.as_strided(tensor.shape, stride)
    return tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)


def materialized(tensor: torch.Tensor) -> torch.Tensor:
    """The same tensor, which a compiler must store rather than compute wherever it is read."""
    return tensor.as_strided(tensor.shape, tensor.stride())
