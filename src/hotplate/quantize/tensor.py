"""The tensor subclass that takes a float weight's place, in eager code and in a trace alike."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F

from hotplate.errors import WeightEditError
from hotplate.quantize.formats import Scheme, get_format
from hotplate.quantize.formats.base import INPUT_RANGE, ConvGeometry, Parts
from hotplate.torch_private import tree_map_only, without_torch_function, wrapper_tensor


class QuantizedWeight(torch.Tensor):
    """A weight in any format, with the shape and dtype of the float weight.

    Its parts are its attributes, as torch's flattening protocol expects. `F.linear` and `F.conv2d`
    reach the format's matmul, and every other operation sees the dequantized values.
    """

    scheme: Scheme

    @staticmethod
    def of(weight: torch.Tensor, scheme: Scheme, input_range: float = 0.0) -> "QuantizedWeight":
        """Quantize `weight`. The range becomes a tensor, so its value never splits programs."""
        matrix = weight.detach().movedim(1, -1).flatten(1).contiguous()
        parts = dict(get_format(scheme.format).quantize(matrix))
        if scheme.has_input_range:
            parts[INPUT_RANGE] = matrix.new_full((1,), input_range, dtype=torch.float32)
        return QuantizedWeight.from_parts(parts, scheme, weight.dtype, weight.shape)

    @staticmethod
    def stacked(pieces: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """Concatenate the rows of weights that were quantized separately."""
        first = pieces[0]
        names = get_format(first.scheme.format).parts
        parts = {name: torch.cat([getattr(each, name) for each in pieces]) for name in names}
        shape = torch.Size([sum(each.shape[0] for each in pieces), *first.shape[1:]])
        return QuantizedWeight.from_parts(first.parts() | parts, first.scheme, first.dtype, shape)

    @classmethod
    def from_parts(
        cls, parts: Parts, scheme: Scheme, dtype: torch.dtype, shape: torch.Size
    ) -> Self:
        weight = wrapper_tensor(cls, shape, dtype, next(iter(parts.values())).device)
        vars(weight).update(parts, scheme=scheme)
        return weight

    def parts(self) -> dict[str, torch.Tensor]:
        return {name: getattr(self, name) for name in self.scheme.parts}

    def map_parts(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        parts = {name: change(part) for name, part in self.parts().items()}
        return self.from_parts(parts, self.scheme, self.dtype, self.shape)

    def decoded(self) -> torch.Tensor:
        """The float weight that this one stands for."""
        outputs, inputs, *kernel = self.shape
        format = get_format(self.scheme.format)
        matrix = format.dequantize(self.parts(), (outputs, self.shape[1:].numel()))
        return matrix.to(self.dtype).reshape(outputs, *kernel, inputs).movedim(-1, 1)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.scheme.format}, {tuple(self.shape)})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return self.scheme.parts, (self.scheme, self.dtype)

    @classmethod
    def __tensor_unflatten__(cls, parts: Parts, context: Any, shape: Any, _: Any) -> Self:
        scheme, dtype = context
        return cls.from_parts(parts, scheme, dtype, shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            return {F.linear: _linear, F.conv2d: _conv2d}.get(func, func)(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return args[0].map_parts(torch.Tensor.detach)
        if func.overloadpacket.__name__.endswith("_") and isinstance(args[0], cls):
            raise WeightEditError
        args, kwargs = tree_map_only(cls, cls.decoded, (args, kwargs or {}))
        return func(*args, **kwargs)


def _linear(input: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
    if not isinstance(weight, QuantizedWeight):
        return F.linear(input, weight, bias)
    if not weight.scheme.matmul or not input.numel():
        return F.linear(input, weight.decoded(), bias)
    format = get_format(weight.scheme.format)
    linear = format.reduced_range_linear if weight.scheme.reduce_range else format.linear
    return linear(input, weight.parts(), bias)


def _conv2d(
    input: torch.Tensor,
    weight: QuantizedWeight,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> torch.Tensor:
    if not weight.scheme.matmul or groups != 1 or isinstance(padding, str) or input.ndim != 4:
        return F.conv2d(input, weight.decoded(), bias, stride, padding, dilation, groups)
    pairs = [(n, n) if isinstance(n, int) else n for n in (stride, padding, dilation)]
    geometry = ConvGeometry(weight.shape[2:], *pairs)
    return get_format(weight.scheme.format).conv2d(input, weight.parts(), bias, geometry)
