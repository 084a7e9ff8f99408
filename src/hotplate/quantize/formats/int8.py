"""int8: a scale for each output, and an int8 matmul where that is faster than float."""

import torch

from hotplate.quantize.formats.w8a8 import W8A8Format, nvidia_capability
from hotplate.torch_private import has_int8_instructions


class Int8(W8A8Format):
    """8-bit integers for weights and activations."""

    error_bound = 0.01
    largest_code = 127

    def to_codes(self, scaled: torch.Tensor) -> torch.Tensor:
        return scaled.round().to(torch.int8)

    def has_fast_matmul(self, device: torch.device) -> bool:
        if device.type == "cpu":
            return has_int8_instructions()
        # From Hopper on, torch's int8 matmul is slower than its bf16 one.
        return (8, 0) <= nvidia_capability(device) < (9, 0)
