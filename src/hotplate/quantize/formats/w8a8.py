"""What int8 and fp8 share: 8-bit weights with a scale for each output, and 8-bit activations.

Activations are scaled dynamically, in each call, so no input can exceed a calibrated range.
"""

from abc import abstractmethod
from typing import ClassVar

import torch
import torch.nn.functional as F

from hotplate.quantize.formats.base import INPUT_RANGE, ConvGeometry, Format, Parts
from hotplate.weights.eight_bit import (
    SMALLEST_SCALE,
    Rounded,
    multiply,
    restore,
    round_over,
    round_rows,
)
from hotplate.weights.layout import dense_strides, materialized

# On a GPU, gathering a convolution's patches costs more than a narrower matmul saves.
_WIDE_CONVOLUTION = 768


class W8A8Format(Format):
    """`offset` holds each row's sum of codes, which cancels the activations' zero point."""

    parts = ("codes", "scale", "offset")
    largest_code: ClassVar[float]

    @abstractmethod
    def to_codes(self, scaled: torch.Tensor) -> torch.Tensor:
        """Round float32 values that lie within `largest_code` to the format's dtype."""

    def quantize(self, matrix: torch.Tensor) -> Parts:
        values, largest = matrix.float(), self.largest_code
        scale = (values.abs().amax(1) / largest).clamp(min=SMALLEST_SCALE)
        codes = self.to_codes((values / scale[:, None]).clamp(-largest, largest))
        return {"codes": codes, "scale": scale, "offset": codes.float().sum(1)}

    def dequantize(self, parts: Parts, shape: tuple[int, int]) -> torch.Tensor:
        return parts["codes"].float() * parts["scale"][:, None]

    def matmul_suits(self, shape: torch.Size, device: torch.device) -> bool:
        if device.type == "cpu":
            return True
        is_aligned = shape[0] % 16 == 0 and shape[1:].numel() % 16 == 0
        gathers = shape[2:].numel() > 1
        return is_aligned and (not gathers or shape[0] >= _WIDE_CONVOLUTION)

    def linear(self, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None) -> torch.Tensor:
        rounded = round_rows(x, parts["codes"].dtype, parts.get(INPUT_RANGE))
        return _matmul(rounded, parts, bias, x.dtype)

    def conv2d(
        self, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None, geometry: ConvGeometry
    ) -> torch.Tensor:
        """Run the convolution as one matmul over gathered patches (im2col)."""
        kernel, stride, padding, dilation = geometry
        pixels = x.permute(0, 2, 3, 1)
        if (*kernel, *stride, *padding) == (1, 1, 1, 1, 0, 0):
            return self.linear(pixels, parts, bias).permute(0, 3, 1, 2)
        # One scale for each image, so that an image does not depend on the rest of its batch.
        pads = (0, 0, padding[1], padding[1], padding[0], padding[0])
        padded = materialized(F.pad(pixels, pads).contiguous())
        rounded = round_over(padded, (1, 2, 3), parts["codes"].dtype)
        codes = rounded.codes.contiguous()
        batch, *sides, channels = codes.shape
        image, row, column, _ = dense_strides(codes.shape)
        height, width = (
            (side - gap * (size - 1) - 1) // step + 1
            for side, size, step, gap in zip(sides, kernel, stride, dilation, strict=True)
        )
        steps = (row * stride[0], column * stride[1], row * dilation[0], column * dilation[1])
        patches = codes.as_strided((batch, height, width, *kernel, channels), (image, *steps, 1))
        rows = patches.contiguous().view(batch, height, width, parts["codes"].shape[1])
        return _matmul(rounded._replace(codes=rows), parts, bias, x.dtype).permute(0, 3, 1, 2)


def _matmul(
    rounded: Rounded, parts: Parts, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    sums = multiply(rounded.codes, parts["codes"], dtype)
    return restore(sums, rounded.scale, rounded.zero, parts["scale"], parts["offset"], bias, dtype)


def nvidia_capability(device: torch.device) -> tuple[int, int]:
    """The compute capability of an NVIDIA GPU, and (0, 0) for any other device."""
    if device.type != "cuda" or torch.version.hip:
        return 0, 0
    return torch.cuda.get_device_capability(device)
