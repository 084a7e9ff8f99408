"""A quantized weight with no float one behind it, as a bundle holds."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from hotplate.errors import BundleError
from hotplate.quantize.formats import scheme_for
from hotplate.quantize.tensor import QuantizedWeight
from hotplate.torch_private import CAST, TENSOR_DATA, is_mutating


def lacks_floats(what: str, alternative: str = "") -> BundleError:
    return BundleError(
        f"{what} needs float weights, and a quantized bundle has none; "
        f"{alternative}load the original checkpoint for that"
    )


class StoredWeight(QuantizedWeight):
    """It can be read and copied. Anything that would take it for the float weight is refused."""

    def for_device(self, device: torch.device) -> QuantizedWeight:
        """The same codes, multiplied in 8 bits or in float as suits `device`."""
        scheme = scheme_for(self.scheme.format, device, self.shape)
        parts = {"codes": self.codes, "scale": self.scale, "offset": self.offset}
        if scheme.is_calibrated:
            uncalibrated = torch.zeros(1, dtype=torch.float32, device=self.device)
            parts["typical"] = uncalibrated if self.typical is None else self.typical
        return QuantizedWeight.__tensor_unflatten__(parts, (scheme, self.dtype), self.shape, None)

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
                return weight.with_parts(lambda part: part.to(device, copy=True))
        return super().__torch_dispatch__(func, types, args, kwargs)


def stored_weights(model: nn.Module) -> dict[str, StoredWeight]:
    return {name: w for name, w in model.named_parameters() if isinstance(w, StoredWeight)}


def require_floats(model: nn.Module, what: str) -> None:
    if stored_weights(model):
        raise lacks_floats(what)
