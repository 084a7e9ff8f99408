"""A quantized weight that stands where the float one stood, in eager code and in a trace alike."""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F

from hotplate.quantize import formats, products
from hotplate.quantize.formats import Scheme
from hotplate.torch_private import tree_map_only, without_torch_function, wrapper_tensor

_PARTS = ["codes", "scale", "offset"]
_CALIBRATED_PARTS = [*_PARTS, "typical"]


class QuantizedWeight(torch.Tensor):
    """It has the float weight's shape and dtype. Anything but a product sees its float values."""

    codes: torch.Tensor
    scale: torch.Tensor
    offset: torch.Tensor
    # The usual maximum of a row of the layer's input, or 0. As data, it never splits programs.
    typical: torch.Tensor | None = None
    scheme: Scheme

    @staticmethod
    def of(weight: torch.Tensor, scheme: Scheme, typical: float = 0.0) -> "QuantizedWeight":
        matrix = weight.detach().movedim(1, -1).flatten(1).contiguous()
        parts = dict(zip(_PARTS, formats.encode(matrix, scheme.format), strict=True))
        if scheme.is_calibrated:
            parts["typical"] = matrix.new_full((1,), typical, dtype=torch.float32)
        return QuantizedWeight.__tensor_unflatten__(
            parts, (scheme, weight.dtype), weight.shape, None
        )

    @staticmethod
    def stacked(pieces: Sequence["QuantizedWeight"]) -> "QuantizedWeight":
        """The rows of all `pieces`."""
        first = pieces[0]
        names, context = first.__tensor_flatten__()
        parts = {name: getattr(first, name) for name in names}
        parts |= {name: torch.cat([getattr(each, name) for each in pieces]) for name in _PARTS}
        shape = torch.Size([len(parts["codes"]), *first.shape[1:]])
        return QuantizedWeight.__tensor_unflatten__(parts, context, shape, None)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return _CALIBRATED_PARTS if self.scheme.is_calibrated else _PARTS, (self.scheme, self.dtype)

    @classmethod
    def __tensor_unflatten__(cls, parts: Any, context: Any, shape: Any, _: Any) -> Self:
        scheme, dtype = context
        weight = wrapper_tensor(cls, shape, dtype, parts["codes"].device)
        vars(weight).update(parts, scheme=scheme)
        return weight

    def with_parts(self, change: Any) -> "QuantizedWeight":
        parts = {name: change(getattr(self, name)) for name in self.__tensor_flatten__()[0]}
        return self.__tensor_unflatten__(parts, (self.scheme, self.dtype), self.shape, None)

    def matrix(self) -> products.Matrix:
        return products.Matrix(self.codes, self.scale, self.offset, self.typical)

    def decoded(self) -> torch.Tensor:
        outputs, inputs, *kernel = self.shape
        parts = self.codes, self.scale, self.offset
        matrix = formats.decode(*parts, self.scheme.format, self.shape[1:].numel())
        return matrix.to(self.dtype).reshape(outputs, *kernel, inputs).movedim(-1, 1)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.scheme.format}, {tuple(self.shape)})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_torch_function():
            return {F.linear: _linear, F.conv2d: _conv2d}.get(func, func)(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return args[0].with_parts(torch.Tensor.detach)
        if func.overloadpacket.__name__.endswith("_") and isinstance(args[0], cls):
            raise RuntimeError("a quantized weight cannot be edited while its module is running")
        args, kwargs = tree_map_only(cls, cls.decoded, (args, kwargs or {}))
        return func(*args, **kwargs)


def _linear(input: torch.Tensor, weight: Any, bias: torch.Tensor | None = None) -> torch.Tensor:
    if not isinstance(weight, QuantizedWeight):
        return F.linear(input, weight, bias)
    if not weight.scheme.product or not input.numel():
        return F.linear(input, weight.decoded(), bias)
    return products.linear(input, weight.matrix(), bias)


def _conv2d(
    input: torch.Tensor,
    weight: QuantizedWeight,
    bias: torch.Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> torch.Tensor:
    if not weight.scheme.product or groups != 1 or isinstance(padding, str) or input.ndim != 4:
        return F.conv2d(input, weight.decoded(), bias, stride, padding, dilation, groups)
    pairs = [(n, n) if isinstance(n, int) else n for n in (stride, padding, dilation)]
    return products.convolution(input, weight.matrix(), bias, weight.shape[2:], *pairs)
