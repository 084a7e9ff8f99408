"""Products in 8 bits. Activations are scaled as they come, so no range can be exceeded."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from hotplate.quantize.formats import FLOAT8, FLOAT8_MAX, SMALLEST_SCALE
from hotplate.torch_private import float8_product, int8_product
from hotplate.weights.layout import dense_strides, materialized

_FEWEST_CUDA_ROWS = 17


class Matrix(NamedTuple):
    codes: torch.Tensor
    scale: torch.Tensor
    sums: torch.Tensor


class _Rounded(NamedTuple):
    codes: torch.Tensor
    scale: torch.Tensor
    zero: torch.Tensor | None


def _round(x: torch.Tensor, dims: tuple[int, ...], dtype: torch.dtype) -> _Rounded:
    """One scale for all of `dims`."""
    values = x.float()
    if dtype == FLOAT8:
        largest = _reduced(torch.amax, values.abs(), dims)
        scale = (largest / FLOAT8_MAX).clamp(min=SMALLEST_SCALE)
        return _Rounded((values / scale).clamp(-FLOAT8_MAX, FLOAT8_MAX).to(FLOAT8), scale, None)
    # What follows SiLU or GELU is nearly all positive, so a zero point gains almost a bit.
    low = _reduced(torch.amin, values, dims).clamp(max=0)
    high = _reduced(torch.amax, values, dims).clamp(min=0)
    scale = (high / 255 - low / 255).clamp(min=SMALLEST_SCALE)
    inverse, zero = scale.reciprocal(), (-low / scale).round() - 128
    if x.is_cpu:  # its compiler would work these out again for every vector
        scale, inverse, zero = map(materialized, (scale, inverse, zero))
    codes = ((values * inverse).round() + zero).clamp(-128, 127)
    return _Rounded(codes.to(torch.int8), scale, zero)


def _reduced(reduce: Any, values: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    """An image's rows first, so that one image keeps many threads busy."""
    rows = reduce(values, dims[1:], keepdim=True) if len(dims) > 1 else values
    return reduce(rows, dims[0], keepdim=True)


def _multiply(
    rows: torch.Tensor,
    rounded: _Rounded,
    weight: Matrix,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    flat = rows.reshape(-1, weight.codes.shape[1])
    if rounded.zero is None:
        # The unscaled sums would overflow float16.
        wide = torch.float32 if dtype == torch.float32 else torch.bfloat16
        sums = float8_product(flat, weight.codes.t(), wide)
    elif flat.is_cuda:
        padded = F.pad(flat, (0, 0, 0, _FEWEST_CUDA_ROWS))
        sums = int8_product(padded, weight.codes.t())[: flat.shape[0]]
    else:
        sums = int8_product(flat, weight.codes.t())
    result = sums.view(*rows.shape[:-1], weight.codes.shape[0]).float()
    if rounded.zero is not None:
        result = result - rounded.zero * weight.sums
    result = result * rounded.scale * weight.scale
    return (result if bias is None else result + bias).to(dtype)


def linear(x: torch.Tensor, weight: Matrix, bias: torch.Tensor | None) -> torch.Tensor:
    rounded = _round(x, (-1,), weight.codes.dtype)
    return _multiply(rounded.codes.contiguous(), rounded, weight, bias, x.dtype)


def convolution(
    x: torch.Tensor,
    weight: Matrix,
    bias: torch.Tensor | None,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> torch.Tensor:
    """One product over gathered patches, whose columns run over height, width and channels."""
    pixels = x.permute(0, 2, 3, 1)
    if (*kernel, *stride, *padding) == (1, 1, 1, 1, 0, 0):
        return linear(pixels, weight, bias).permute(0, 3, 1, 2)
    # One scale for each image, so that an image does not depend on the rest of its batch.
    pads = (0, 0, padding[1], padding[1], padding[0], padding[0])
    rounded = _round(materialized(F.pad(pixels, pads).contiguous()), (1, 2, 3), weight.codes.dtype)
    codes = rounded.codes.contiguous()
    batch, *sides, channels = codes.shape
    image, row, column, _ = dense_strides(codes.shape)
    height, width = (
        (side - gap * (size - 1) - 1) // step + 1
        for side, size, step, gap in zip(sides, kernel, stride, dilation, strict=True)
    )
    patches = codes.as_strided(
        (batch, height, width, *kernel, channels),
        (image, row * stride[0], column * stride[1], row * dilation[0], column * dilation[1], 1),
    )
    rows = patches.contiguous().view(batch, height, width, weight.codes.shape[1])
    return _multiply(rows, rounded, weight, bias, x.dtype).permute(0, 3, 1, 2)
