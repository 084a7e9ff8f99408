"""int8: a scale for each output, and an int8 matmul where that is faster than float."""

import torch

from hotplate.programs.matmul.choices import has_fast_7_bit_matmul
from hotplate.programs.matmul.linear import linear
from hotplate.quantize.formats.base import Parts
from hotplate.quantize.formats.w8a8 import W8A8Format, nvidia_capability
from hotplate.torch_private import has_int8_instructions
from hotplate.weights.eight_bit import restore, round_over

# With fewer elements in a weight, rounding its input takes as long as the matmul saves.
_FEWEST_FOR_7_BITS = 512 * 512


class Int8(W8A8Format):
    """8-bit integers for weights and activations. On a CPU without VNNI, activations get 7 bits."""

    error_bound = 0.01
    largest_code = 127

    def to_codes(self, scaled: torch.Tensor) -> torch.Tensor:
        return scaled.round().to(torch.int8)

    def has_fast_matmul(self, device: torch.device) -> bool:
        if device.type == "cpu":
            return has_int8_instructions() or has_fast_7_bit_matmul()
        # From Hopper on, torch's int8 matmul is slower than its bf16 one.
        return (8, 0) <= nvidia_capability(device) < (9, 0)

    def matmul_suits(self, shape: torch.Size, device: torch.device) -> bool:
        if not self.reduces_range(device):
            return super().matmul_suits(shape, device)
        # That matmul is at best twice as fast as float, and Winograd's convolution saves more.
        return len(shape) == 2 and shape.numel() >= _FEWEST_FOR_7_BITS

    def reduces_range(self, device: torch.device) -> bool:
        return device.type == "cpu" and not has_int8_instructions()

    def reduced_range_linear(
        self, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None
    ) -> torch.Tensor:
        codes, scale, zero = round_over(x, (-1,), torch.int8, lowest=0)
        sums = linear(codes.contiguous(), parts["codes"], None, len(parts["codes"]), False, False)
        return restore(sums, scale, zero, parts["scale"], parts["offset"], bias, x.dtype)
