"""A quantized weight with a low-rank branch beside it.

A LoRA that was merged and quantized again would be lost in the rounding, so it runs as two small
matmuls instead. Traces run this code, so it is among the files that key compiled programs.
"""

from typing import Any

import torch
import torch.nn.functional as F

from hotplate.errors import WeightEditError
from hotplate.torch_private import tree_map_only, without_torch_function, wrapper_tensor

_PARTS = ["base", "gain", "down", "up"]


class LowRankWeight(torch.Tensor):
    """Stands for `gain * base + up @ down`, with one gain for each output."""

    # A program treats the sizes of these as dynamic, so one program serves every rank.
    open_parts = ("down", "up")

    base: Any
    gain: torch.Tensor
    down: torch.Tensor
    up: torch.Tensor

    @staticmethod
    def of(*parts: torch.Tensor) -> "LowRankWeight":
        named = dict(zip(_PARTS, parts, strict=True))
        return LowRankWeight.__tensor_unflatten__(named, None, parts[0].shape, None)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return _PARTS, None

    @staticmethod
    def __tensor_unflatten__(parts: Any, _: Any, shape: Any, __: Any) -> "LowRankWeight":
        weight = wrapper_tensor(LowRankWeight, shape, parts["base"].dtype, parts["gain"].device)
        vars(weight).update(parts)
        return weight

    def dense(self) -> torch.Tensor:
        """Return the float weight that this stands for."""
        matrix = dequantized(self.base).movedim(1, -1).flatten(1) * self.gain[:, None]
        return _unflattened((matrix + self.up @ self.down).to(self.dtype), self.shape)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LowRankWeight({self.base!r}, rank {len(self.down)})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if compute := {F.linear: _linear, F.conv2d: _conv2d}.get(func):
            return compute(*args, **(kwargs or {}))
        with without_torch_function():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls.of(*(getattr(args[0], name) for name in _PARTS))
        if func.overloadpacket.__name__.endswith("_") and isinstance(args[0], cls):
            raise WeightEditError
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return func(*args, **kwargs)


def dequantized(weight: Any) -> torch.Tensor:
    """Return a plain or a quantized weight in float32."""
    is_wrapped = hasattr(weight, "__tensor_flatten__")
    return (weight.dequantize() if is_wrapped else weight).float()


def _unflattened(matrix: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Give `matrix` a weight's `shape`. Its columns are in channels-last order."""
    return matrix.unflatten(1, (*shape[2:], shape[1])).movedim(-1, 1)


def _linear(input: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
    main = F.linear(input, weight.base)
    branch = F.linear(F.linear(input, weight.down), weight.up, bias)
    return (main * weight.gain + branch).to(main.dtype)


def _conv2d(
    input: torch.Tensor, weight: Any, bias: torch.Tensor | None = None, *geometry: Any, **named: Any
) -> torch.Tensor:
    main = F.conv2d(input, weight.base, None, *geometry, **named)
    narrow = F.conv2d(input, _unflattened(weight.down, weight.shape), None, *geometry, **named)
    branch = F.linear(narrow.movedim(-3, -1), weight.up, bias).movedim(-1, -3)
    return (main * weight.gain[:, None, None] + branch).to(main.dtype)
