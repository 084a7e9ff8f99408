"""Looks weight formats up by name, and decides how a layer computes on a device.

The registry is `quantize_options.FORMATS`, since options are checked without importing torch.
"""

import functools
import pkgutil
from dataclasses import dataclass

import torch

from hotplate.quantize.formats.base import INPUT_RANGE, Format
from hotplate.quantize_options import DEFAULT_FORMAT, FORMATS


@dataclass(frozen=True)
class Scheme:
    """How one layer is stored and computed."""

    format: str
    matmul: bool  # True: by the format's own matmul. False: dequantized, and computed in float.
    reduce_range: bool = False  # its matmul takes activations with a bit less

    @property
    def key(self) -> tuple[object, ...]:
        """What stands for it in the keys of calibration files."""
        return self.format, self.matmul, *(["reduce_range"] if self.reduce_range else [])

    @property
    def has_input_range(self) -> bool:
        return self.matmul and get_format(self.format).uses_input_range

    @functools.cached_property  # every call of a program flattens its weights
    def parts(self) -> list[str]:
        """The names of the tensors that a weight in this scheme consists of."""
        return [*get_format(self.format).parts, *([INPUT_RANGE] if self.has_input_range else [])]


def get_format(name: str) -> Format:
    """Return the registered format, whose module is imported at its first use."""
    return _instantiate(FORMATS[name])


@functools.cache
def _instantiate(path: str) -> Format:
    format: Format = pkgutil.resolve_name(path)()
    # Parts become attributes of a tensor subclass, where torch's own would clash with them.
    if taken := [part for part in format.parts if hasattr(torch.Tensor, part)]:
        raise TypeError(f"{path} has a part {taken[0]!r}, as every tensor has; rename it")
    return format


def require_format(name: str, device: torch.device) -> None:
    """Raise an `OptionError` if `device` cannot be quantized for in this format."""
    if not has_fast_matmul(name, device):
        get_format(name).check_float_fallback(device)


def has_fast_matmul(name: str, device: torch.device) -> bool:
    """Whether a matmul in this format is faster on `device` than one in float."""
    return get_format(name).has_fast_matmul(device)


def best_format(device: torch.device) -> str:
    """The first registered format that has a fast matmul on `device`, or else the default."""
    return next((name for name in FORMATS if has_fast_matmul(name, device)), DEFAULT_FORMAT)


def scheme_for(name: str, device: torch.device, shape: torch.Size) -> Scheme:
    """Decide whether a weight of `shape` uses its format's matmul on `device`."""
    format = get_format(name)
    matmul = format.matmul_suits(shape, device) and has_fast_matmul(name, device)
    return Scheme(name, matmul, matmul and format.reduces_range(device))
