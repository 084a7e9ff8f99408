"""Quantized weights that have no float original, as in a bundle, and the errors for that."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import nn

from hotplate.errors import BundleError
from hotplate.quantize.formats import Scheme, scheme_for
from hotplate.quantize.formats.base import INPUT_RANGE, Parts
from hotplate.quantize.tensor import QuantizedWeight
from hotplate.quantize_options import FORMATS
from hotplate.torch_private import CAST, TENSOR_DATA, is_mutating


def lacks_floats(what: str, alternative: str = "") -> BundleError:
    return BundleError(
        f"{what} needs float weights, and a quantized bundle has none; "
        f"{alternative}load the original checkpoint for that"
    )


class StoredWeight(QuantizedWeight):
    """A quantized parameter that can be read and copied, but not edited, cast or trained."""

    @classmethod
    def load(cls, format: str, parts: Parts, dtype: torch.dtype, shape: torch.Size) -> Self:
        """Make a weight from the parts in a file."""
        if format not in FORMATS:
            raise BundleError(
                f"the bundle has weights in the format {format!r}, which this version of hotplate "
                "lacks; upgrade hotplate"
            )
        # `for_device` picks the matmul. Here it only says whether there is an input range.
        return cls.from_parts(parts, Scheme(format, INPUT_RANGE in parts), dtype, shape)

    def for_device(self, device: torch.device) -> QuantizedWeight:
        """Return a weight on the same parts, with the matmul that suits `device`."""
        scheme = scheme_for(self.scheme.format, device, self.shape)
        parts = self.parts()
        if not scheme.has_input_range:
            parts.pop(INPUT_RANGE, None)
        elif INPUT_RANGE not in parts:
            parts[INPUT_RANGE] = torch.zeros(1, dtype=torch.float32, device=self.device)
        return QuantizedWeight.from_parts(parts, scheme, self.dtype, self.shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is TENSOR_DATA and func.__name__ == "__set__":
            raise lacks_floats("replacing a weight's data")
        is_recorded = func in (F.linear, F.conv2d) and torch.is_grad_enabled()
        if is_recorded and any(torch.is_tensor(arg) and arg.requires_grad for arg in args):
            raise BundleError(
                "gradients need float weights, and a quantized bundle has none; call the model "
                "under torch.no_grad(), or load the original checkpoint"
            )
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        weight, kwargs = args[0], kwargs or {}
        if isinstance(weight, cls):
            if is_mutating(func):
                raise lacks_floats("editing a weight")
            is_copy = func.overloadpacket in (CAST, torch.ops.aten.clone)
            if is_copy and kwargs.get("dtype") in (None, weight.dtype):
                device = kwargs.get("device") or weight.device
                return weight.map_parts(lambda part: part.to(device, copy=True))
        return super().__torch_dispatch__(func, types, args, kwargs)


def stored_weights(model: nn.Module) -> dict[str, StoredWeight]:
    return {name: w for name, w in model.named_parameters() if isinstance(w, StoredWeight)}


def require_floats(model: nn.Module, what: str) -> None:
    if stored_weights(model):
        raise lacks_floats(what)
