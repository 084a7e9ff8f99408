"""The steps of an 8-bit matmul: round the activations, multiply, and restore the scales.

Quantized layers and fused kernels share them. Rewrites match the functions marked `whole`.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from hotplate.torch_private import float8_matmul, int8_matmul, whole
from hotplate.weights.layout import materialized

FLOAT8 = torch.float8_e4m3fn
FLOAT8_MAX = 448.0
# Keeps an all-zero row from dividing by zero, with an inverse that is still finite.
SMALLEST_SCALE = 1e-30
_FEWEST_CUDA_ROWS = 17


class Rounded(NamedTuple):
    """Quantized activations, which stand for `(codes - zero) * scale`."""

    codes: torch.Tensor
    scale: torch.Tensor
    zero: torch.Tensor | None


def round_over(
    x: torch.Tensor, dims: tuple[int, ...], dtype: torch.dtype, lowest: int = -128
) -> Rounded:
    """Quantize `x` to `dtype`, with one scale over all of `dims`. int8 codes start at `lowest`."""
    values = x.float()
    if dtype == FLOAT8:
        largest = _reduced(torch.amax, values.abs(), dims)
        return to_float8(values, (largest / FLOAT8_MAX).clamp(min=SMALLEST_SCALE))
    # What follows SiLU or GELU is nearly all positive, so a zero point gains almost a bit.
    low = _reduced(torch.amin, values, dims).clamp(max=0)
    high = _reduced(torch.amax, values, dims).clamp(min=0)
    steps = 127 - lowest
    scale = (high / steps - low / steps).clamp(min=SMALLEST_SCALE)
    inverse, zero = scale.reciprocal(), (-low / scale).round() + lowest
    if x.is_cpu:  # its compiler would work these out again for every vector
        scale, inverse, zero = map(materialized, (scale, inverse, zero))
    codes = ((values * inverse).round() + zero).clamp(lowest, 127)
    return Rounded(codes.to(torch.int8), scale, zero)


def to_float8(values: torch.Tensor, scale: torch.Tensor) -> Rounded:
    return Rounded((values / scale).clamp(-FLOAT8_MAX, FLOAT8_MAX).to(FLOAT8), scale, None)


def _reduced(reduce: Any, values: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    """Reduce an image's rows first, so that one image keeps many threads busy."""
    rows = reduce(values, dims[1:], keepdim=True) if len(dims) > 1 else values
    return reduce(rows, dims[0], keepdim=True)


@whole
def round_rows(x: torch.Tensor, dtype: torch.dtype, typical: torch.Tensor | None) -> Rounded:
    """Quantize each row of `x`. Only a fused kernel reads `typical`, a row's calibrated maximum."""
    codes, scale, zero = round_over(x, (-1,), dtype)
    return Rounded(codes.contiguous(), scale, zero)


@whole
def multiply(rows: torch.Tensor, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Multiply the codes, with no scale applied, for a model that runs in `dtype`."""
    flat = rows.reshape(-1, weight.shape[1])
    if weight.dtype == FLOAT8:
        # The unscaled sums would overflow float16.
        wide = torch.float32 if dtype == torch.float32 else torch.bfloat16
        sums = float8_matmul(flat, weight.t(), wide)
    else:
        sums = (padded_int8_matmul if flat.is_cuda else int8_matmul)(flat, weight.t())
    return sums.view(*rows.shape[:-1], weight.shape[0])


def padded_int8_matmul(rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """An int8 matmul for CUDA, which needs 17 rows. It always pads: a test would split programs."""
    return int8_matmul(F.pad(rows, (0, 0, 0, _FEWEST_CUDA_ROWS)), columns)[: rows.shape[0]]


@whole
def restore(
    sums: torch.Tensor,
    row_scale: torch.Tensor,
    row_zero: torch.Tensor | None,
    column_scale: torch.Tensor,
    column_sums: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Turn the result of `multiply` into the layer's output, by the scales and the bias."""
    result = sums.float()
    if row_zero is not None:
        result = result - row_zero * column_sums
    result = result * row_scale * column_scale
    return (result if bias is None else result + bias).to(dtype)
