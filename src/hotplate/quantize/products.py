"""Products in 8 bits. Activations are scaled as they come, so no range can be exceeded."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from hotplate.weights.eight_bit import Rounded, multiply, restore, round_over, round_rows
from hotplate.weights.layout import dense_strides, materialized


class Matrix(NamedTuple):
    codes: torch.Tensor
    scale: torch.Tensor
    sums: torch.Tensor
    typical: torch.Tensor | None  # the calibrated maximum of an input row


def _product(
    rounded: Rounded, weight: Matrix, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    sums = multiply(rounded.codes, weight.codes, dtype)
    return restore(sums, rounded.scale, rounded.zero, weight.scale, weight.sums, bias, dtype)


def linear(x: torch.Tensor, weight: Matrix, bias: torch.Tensor | None) -> torch.Tensor:
    return _product(round_rows(x, weight.codes.dtype, weight.typical), weight, bias, x.dtype)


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
    padded = materialized(F.pad(pixels, pads).contiguous())
    rounded = round_over(padded, (1, 2, 3), weight.codes.dtype)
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
    return _product(rounded._replace(codes=rows), weight, bias, x.dtype).permute(0, 3, 1, 2)
