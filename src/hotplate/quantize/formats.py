"""Rounding weights to a format, and what each device can do with it."""

from dataclasses import dataclass

import torch

from hotplate.errors import OptionError
from hotplate.torch_private import has_int8_instructions
from hotplate.weights.eight_bit import FLOAT8, FLOAT8_MAX, SMALLEST_SCALE

GROUP = 64
# On a GPU, gathering a convolution's patches costs more than a narrower product saves.
_WIDE_CONVOLUTION = 768


@dataclass(frozen=True)
class Scheme:
    format: str
    product: bool  # False: stored small, and computed in float

    @property
    def is_calibrated(self) -> bool:
        """Only a float's precision does not depend on how closely its scale fits."""
        return self.product and self.format == "fp8"


def require_format(format: str, device: torch.device) -> None:
    if format == "fp8" and not has_fast_matmul("fp8", device):
        raise OptionError(
            f"{device} has no fp8 arithmetic, which needs an NVIDIA GPU of compute capability 8.9 "
            'or later; use "int8" or "int4"'
        )


def has_fast_matmul(format: str, device: torch.device) -> bool:
    """Whether a product in `format` is faster on `device` than one in float."""
    if device.type == "cpu":
        return format == "int8" and has_int8_instructions()
    if device.type != "cuda" or torch.version.hip:
        return False
    capability = torch.cuda.get_device_capability(device)
    # From Hopper on, the library's int8 product is slower than its bf16 one.
    return {"fp8": capability >= (8, 9), "int8": (8, 0) <= capability < (9, 0)}.get(format, False)


def best_format(device: torch.device) -> str:
    return "fp8" if has_fast_matmul("fp8", device) else "int8"


def scheme_for(format: str, device: torch.device, shape: torch.Size) -> Scheme:
    product = has_fast_matmul(format, device)
    if device.type != "cpu":
        is_aligned = shape[0] % 16 == 0 and shape[1:].numel() % 16 == 0
        gathers = shape[2:].numel() > 1
        product = product and is_aligned and (not gathers or shape[0] >= _WIDE_CONVOLUTION)
    return Scheme(format, product)


def encode(matrix: torch.Tensor, format: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return codes, scales and offsets for a matrix with one row for each output."""
    values = matrix.float()
    if format == "int4":
        spare = -values.shape[1] % GROUP
        groups = torch.cat([values, values[:, -1:].expand(-1, spare)], 1).unflatten(1, (-1, GROUP))
        low = groups.amin(2, keepdim=True).to(matrix.dtype)
        scale = ((groups.amax(2, keepdim=True) - low) / 15).to(matrix.dtype)
        codes = ((groups - low) / scale.float().clamp(min=SMALLEST_SCALE)).round().clamp(0, 15)
        first, second = codes.to(torch.uint8).chunk(2, 2)
        return first | (second << 4), scale, low
    largest = FLOAT8_MAX if format == "fp8" else 127
    scale = (values.abs().amax(1) / largest).clamp(min=SMALLEST_SCALE)
    scaled = (values / scale[:, None]).clamp(-largest, largest)
    codes = scaled.to(FLOAT8) if format == "fp8" else scaled.round().to(torch.int8)
    # The rows' sums take the activations' zero point out of an int8 product.
    return codes, scale, codes.float().sum(1)


def decode(
    codes: torch.Tensor, scale: torch.Tensor, offset: torch.Tensor, format: str, columns: int
) -> torch.Tensor:
    if format != "int4":
        return codes.float() * scale[:, None]
    groups = torch.cat([codes & 15, codes >> 4], 2).float() * scale + offset
    return groups.flatten(1)[:, :columns]
