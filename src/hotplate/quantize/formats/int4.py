"""int4: groups of 64 weights, each with a scale and an offset. It is computed in float."""

import torch

from hotplate.quantize.formats.base import Format, Parts
from hotplate.weights.eight_bit import SMALLEST_SCALE

GROUP = 64
_LARGEST_CODE = 15


class Int4(Format):
    """Each byte holds one code from the first half of its group and one from the second."""

    parts = ("codes", "scale", "offset")
    error_bound = 0.08

    def quantize(self, matrix: torch.Tensor) -> Parts:
        values = matrix.float()
        # Padding repeats the last column, so that it does not widen the last group's range.
        padding = values[:, -1:].expand(-1, -values.shape[1] % GROUP)
        groups = torch.cat([values, padding], 1).unflatten(1, (-1, GROUP))
        low = groups.amin(2, keepdim=True).to(matrix.dtype)
        scale = ((groups.amax(2, keepdim=True) - low) / _LARGEST_CODE).to(matrix.dtype)
        codes = ((groups - low) / scale.float().clamp(min=SMALLEST_SCALE)).round()
        first, second = codes.clamp(0, _LARGEST_CODE).to(torch.uint8).chunk(2, 2)
        return {"codes": first | (second << 4), "scale": scale, "offset": low}

    def dequantize(self, parts: Parts, shape: tuple[int, int]) -> torch.Tensor:
        codes = torch.cat([parts["codes"] & 15, parts["codes"] >> 4], 2)
        groups = codes.float() * parts["scale"] + parts["offset"]
        return groups.flatten(1)[:, : shape[1]]
