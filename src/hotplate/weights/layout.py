"""How tensors lie in memory: strides, alignment, and places in a flat buffer."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hotplate.torch_private import version

# Compiled CUDA kernels assume 16 bytes, and CPU libraries round differently below 64.
ALIGNMENT = 64
_BUFFER_ALIGNMENT = 256
_STACKED = "_hotplate_stacked"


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


@dataclass(frozen=True)
class WeightLayout:
    """How the device copy of a weight differs from the user's tensor."""

    channels_last: bool = False

    def stride(self, place: Place) -> tuple[int, ...]:
        if self.channels_last and len(place.shape) == 4:
            return dense_strides(place.shape, channels_last=True)
        return place.stride


def lay_out(tensors: Sequence[torch.Tensor]) -> tuple[list[Place], int]:
    """Return each tensor's place in a flat buffer, and the buffer's size.

    A tensor keeps its order of dimensions, and lies beside those that stack with it.
    """
    forms = [(tensor.dtype, tuple(tensor.shape), _dense(tensor)) for tensor in tensors]
    places, offset = {}, 0
    for index in (index for group in neighbours(forms) for index in group):
        nbytes = tensors[index].numel() * tensors[index].element_size()
        places[index] = Place(offset, nbytes, *forms[index])
        offset += -(-nbytes // _BUFFER_ALIGNMENT) * _BUFFER_ALIGNMENT
    return [places[index] for index in range(len(tensors))], offset


def neighbours(
    forms: Sequence[tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]],
) -> list[list[int]]:
    """Group indices so that consecutive members of a group, once laid out, form one matrix.

    Only dtypes, shapes and strides decide, so a program can count on it wherever weights live.
    """
    groups: dict[Hashable, list[int]] = {}
    for index, (dtype, shape, stride) in enumerate(forms):
        is_matrix = len(shape) == 2 and stride == dense_strides(shape)
        stacks = is_matrix and shape[0] * shape[1] * dtype.itemsize % _BUFFER_ALIGNMENT == 0
        groups.setdefault((dtype, shape[1]) if stacks else index, []).append(index)
    return list(groups.values())


def stacked(matrices: Sequence[torch.Tensor]) -> torch.Tensor:
    """Concatenate the rows of `matrices`: as a view if they are adjacent, else as a cached copy."""
    first = matrices[0]
    end, rows = first.data_ptr(), 0
    for matrix in matrices:
        if matrix.data_ptr() != end:
            return _concatenated(matrices)
        end, rows = end + matrix.nbytes, rows + matrix.shape[0]
    storage = first.untyped_storage()
    if end > storage.data_ptr() + storage.nbytes():  # neighbours, but in separate allocations
        return _concatenated(matrices)
    return first.as_strided((rows, first.shape[1]), first.stride())


def _concatenated(matrices: Sequence[torch.Tensor]) -> torch.Tensor:
    cache = vars(matrices[0])
    state = [(matrix.data_ptr(), version(matrix)) for matrix in matrices]
    hides_edits = any(matrix.is_inference() for matrix in matrices)
    if hides_edits or _STACKED not in cache or cache[_STACKED][0] != state:
        data = [matrix.detach() for matrix in matrices]  # kept, so that no address is used again
        cache[_STACKED] = state, data, torch.cat(data)
    return cache[_STACKED][2]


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
    """Make a compiler store `tensor`, instead of computing it again wherever it is read."""
    return tensor.as_strided(tensor.shape, tensor.stride())
