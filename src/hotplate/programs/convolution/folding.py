"""Doubling an image and then convolving it, as one convolution of the small image.

Of the nine pixels under a 3x3 kernel only four differ. So each of the four pixels that one turns
into needs a 2x2 kernel, which is 4/9 of the arithmetic, and the doubled image is never written.
"""

from typing import Any

import torch
import torch.nn.functional as F

from hotplate.weights.layout import dense_strides


def folded(weight: torch.Tensor) -> torch.Tensor:
    """The four 2x2 kernels of each output, channels last."""
    outputs, inputs = weight.shape[:2]
    taps = weight.permute(0, 2, 3, 1).to(torch.promote_types(weight.dtype, torch.float32))
    kernels = torch.stack([each for rows in _folds(taps, 1) for each in _folds(rows, 2)])
    return (
        kernels.to(weight.dtype).reshape(4 * outputs, 2, 2, inputs).contiguous().permute(0, 3, 1, 2)
    )


def convolve_folded(x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
    return interleaved(F.conv2d(x, folded(weight), padding=1), bias)


def interleaved(phases: torch.Tensor, bias: Any) -> torch.Tensor:
    """Return the doubled image, given the convolution of the small one with the folded weight."""
    phases = phases.permute(0, 2, 3, 1).contiguous()
    batch, rows, columns, channels = phases.shape
    height, width, outputs = rows - 1, columns - 1, channels // 4
    image, row, column, _ = dense_strides(phases.shape)
    pixels = phases.as_strided(
        (batch, height, 2, width, 2, outputs),
        (image, row, row + 2 * outputs, column, column + outputs, 1),
    )
    pixels = pixels if bias is None else pixels + bias
    return pixels.contiguous().view(batch, 2 * height, 2 * width, outputs).permute(0, 3, 1, 2)


def _folds(taps: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For a pixel's first copy and for its second, the taps that fall on the same pixel, summed."""
    first, middle, last = taps.unbind(dim)
    return torch.stack([first, middle + last], dim), torch.stack([first + middle, last], dim)
