"""The direct convolution, by oneDNN where there is one for this processor and dtype."""

import platform
from collections.abc import Sequence
from typing import Any

import torch

from hotplate.programs.convolution.folding import folded, interleaved
from hotplate.torch_private import onednn

NO_EPILOGUE: tuple[Any, ...] = ("none", [], "")
UNPADDED = (0, 0), (1, 1), (1, 1)  # padding, stride and dilation


def has_onednn(dtype: torch.dtype) -> bool:
    is_present = bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)
    return is_present and platform.machine() in ("x86_64", "AMD64") and onednn.supports(dtype)


def prepared(
    weight: torch.Tensor, image_shape: tuple[int, ...], padding: int, doubles: bool
) -> torch.Tensor:
    """Return the weight that `convolve` takes. Unless it `doubles`, the layer's own will do too."""
    weight = folded(weight) if doubles else weight
    if not has_onednn(weight.dtype):
        return weight
    return onednn.pack_convolution(weight, *_geometry(image_shape, padding), 1, image_shape)


def convolve(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, padding: int, doubles: bool
) -> torch.Tensor:
    """`x` and the result are laid out channels last."""
    padded, stride, dilation = _geometry(x.shape, padding)
    operands = x, weight, None if doubles else bias
    if has_onednn(x.dtype):
        result = onednn.convolution(*operands, padded, stride, dilation, 1, *NO_EPILOGUE)
    else:
        result = torch.convolution(*operands, stride, padded, dilation, False, [0], 1)
    if doubles:
        return interleaved(result, bias)
    return result.movedim(1, -1).contiguous().movedim(-1, 1)


def add_pointwise(result: torch.Tensor, x: Any, weight: torch.Tensor, bias: Any) -> None:
    """Add a 1x1 convolution of `x` to `result`, which saves storing it."""
    onednn.add_convolution(result, x, weight, bias, *UNPADDED, 1, "add", None, None, [], None)


def _geometry(image_shape: Sequence[int], padding: int) -> tuple[tuple[int, ...], ...]:
    """Return the padding, stride and dilation. A video's frames are not padded."""
    sides = len(image_shape) - 2
    return (0, padding, padding)[-sides:], (1,) * sides, (1,) * sides
