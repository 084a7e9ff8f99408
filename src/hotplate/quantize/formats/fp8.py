"""fp8: e4m3 with a scale for each output, for GPUs that have an fp8 matmul."""

import torch

from hotplate.errors import OptionError
from hotplate.quantize.formats.w8a8 import W8A8Format, nvidia_capability
from hotplate.weights.eight_bit import FLOAT8, FLOAT8_MAX


class Fp8(W8A8Format):
    """8-bit floats (e4m3) for weights and activations."""

    error_bound = 0.04
    largest_code = FLOAT8_MAX
    # A float keeps its precision under a scale that fits loosely, so a calibrated one can serve.
    uses_input_range = True

    def to_codes(self, scaled: torch.Tensor) -> torch.Tensor:
        return scaled.to(FLOAT8)

    def has_fast_matmul(self, device: torch.device) -> bool:
        return nvidia_capability(device) >= (8, 9)

    def check_float_fallback(self, device: torch.device) -> None:
        raise OptionError(
            f"{device} has no fp8 arithmetic, which needs an NVIDIA GPU of compute capability 8.9 "
            'or later; use "int8" or "int4"'
        )
