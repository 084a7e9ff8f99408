"""How tensors of shape (batch, tokens, width) are handed to a kernel, and how one is launched."""

import importlib
from typing import Any, NamedTuple

import torch

from hotplate.torch_private import size_expression
from hotplate.weights.eight_bit import Rounded, restore

# A row that a kernel must hold in its registers has at most this many elements.
WIDEST_ROW = 16384


class MatmulOutput(NamedTuple):
    """A matmul whose scales and bias are applied by the kernel that reads it, or any tensor."""

    sums: torch.Tensor
    row_scale: torch.Tensor | None = None
    row_zero: torch.Tensor | None = None
    column_scale: torch.Tensor | None = None
    column_sums: torch.Tensor | None = None
    bias: torch.Tensor | None = None

    def values(self) -> torch.Tensor:
        if self.row_scale is None:
            return self.sums.float() if self.bias is None else self.sums.float() + self.bias
        parts: Any = self
        return restore(*parts, torch.float32)  # type: ignore[call-arg]


def columns(matmul: MatmulOutput, start: int, stop: int) -> MatmulOutput:
    per_column = (None if each is None else each[start:stop] for each in matmul[3:])
    return MatmulOutput(matmul.sums[..., start:stop], *matmul[1:3], *per_column)


def dense(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.contiguous()


def strided(tensor: torch.Tensor | None) -> tuple[Any, Any, Any]:
    """The tensor, and its steps from one batch entry and one token to the next.

    Slices and broadcasts are read where they lie: Inductor keeps the strides that it traced.
    """
    if tensor is None:
        return None, 0, 0
    if size_expression(tensor.stride(-1)) != 1:
        tensor = tensor.contiguous()
    steps = [
        0 if tensor.ndim < -dim or size_expression(tensor.shape[dim]) == 1 else tensor.stride(dim)
        for dim in (-3, -2)
    ]
    return tensor, steps[0], steps[1]


def unpacked(matmul: MatmulOutput | None) -> tuple[Any, ...]:
    """The eight arguments by which a kernel takes a matmul."""
    if matmul is None:
        return *strided(None), *[None] * 5
    if matmul.row_zero is None:
        matmul = matmul._replace(column_sums=None)
    return *strided(matmul.sums), *map(dense, matmul[1:])


def empty_rounded(like: torch.Tensor, width: int, dtype: torch.dtype) -> Rounded:
    def per_row() -> torch.Tensor:
        return like.new_empty((*like.shape[:2], 1), dtype=torch.float32)

    codes = like.new_empty((*like.shape[:2], width), dtype=dtype)
    return Rounded(codes, per_row(), per_row() if dtype == torch.int8 else None)


def power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def blocks(size: Any, block: int) -> Any:
    return (size + block - 1) // block


def warps_for(elements: int) -> int:
    """Sixteen elements to a thread keep two 16-byte loads of each operand in flight."""
    return max(1, min(16, elements // 512))


def launch(kernel: str, programs: Any, *args: Any, **constants: Any) -> None:
    """Run, or record for Inductor, the function "module.name" of `jit`.

    The grid has one dimension, since the others end at 65,535.
    """
    module, name = kernel.split(".")
    function = getattr(importlib.import_module(f"{__package__}.jit.{module}"), name)
    torch.library.wrap_triton(function)[(programs,)](*args, **constants)
