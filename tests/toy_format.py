"""sqrt8: 8-bit codes on a square-root scale, which is finer near zero."""

import torch

from hotplate.quantize.formats.base import Format, Parts


class Sqrt8(Format):
    parts = ("roots", "peak")
    error_bound = 0.02

    def quantize(self, matrix: torch.Tensor) -> Parts:
        peak = matrix.float().abs().amax(1, keepdim=True).clamp(min=1e-30)
        roots = matrix.sign() * (matrix.abs() / peak).sqrt() * 127
        return {"roots": roots.round().to(torch.int8), "peak": peak}

    def dequantize(self, parts: Parts, shape: tuple[int, int]) -> torch.Tensor:
        roots = parts["roots"].float() / 127
        return roots * roots.abs() * parts["peak"]
