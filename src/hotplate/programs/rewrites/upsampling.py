"""Doubling an image and then convolving it, as one convolution of the small image.

Of the nine pixels under a 3x3 kernel only four differ. So each of the four pixels that one turns
into needs a 2x2 kernel, which is 4/9 of the arithmetic, and the doubled image is never written.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from hotplate.programs.rewrites.patterns import is_autocast, is_channels_last
from hotplate.torch_private import whole
from hotplate.weights.layout import dense_strides

_SAME_SIZE = ((1, 1), (1, 1), (1, 1), 1)  # stride, padding, dilation and groups


@whole
def convolve_doubled(x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
    doubled = F.interpolate(x, scale_factor=2.0, mode="nearest")
    # Laid out as the folded form is, whichever library convolves.
    return F.conv2d(doubled, weight, bias, padding=1).contiguous(memory_format=torch.channels_last)


def folded(weight: torch.Tensor) -> torch.Tensor:
    """The four 2x2 kernels of each output, channels last."""
    outputs, inputs = weight.shape[:2]
    taps = weight.permute(0, 2, 3, 1).to(torch.promote_types(weight.dtype, torch.float32))
    kernels = torch.stack([each for rows in _folds(taps, 1) for each in _folds(rows, 2)])
    return (
        kernels.to(weight.dtype).reshape(4 * outputs, 2, 2, inputs).contiguous().permute(0, 3, 1, 2)
    )


def convolve_folded(x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
    (batch, _, height, width), outputs = x.shape, len(weight)
    phases = F.conv2d(x, folded(weight), padding=1).permute(0, 2, 3, 1).contiguous()
    image, row, column, _ = dense_strides(phases.shape)
    pixels = phases.as_strided(
        (batch, height, 2, width, 2, outputs),
        (image, row, row + 2 * outputs, column, column + outputs, 1),
    )
    pixels = pixels if bias is None else pixels + bias
    return pixels.contiguous().view(batch, 2 * height, 2 * width, outputs).permute(0, 3, 1, 2)


def _folds(taps: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For a pixel's first copy and for its second, the taps that fall on the same pixel, summed."""
    first, middle, last = taps.unbind(dim)
    return torch.stack([first, middle + last], dim), torch.stack([first + middle, last], dim)


class FindingUpsamplers(TorchFunctionMode):
    """Around a trace: calls `convolve` for the pair. The doubling is then left without a reader."""

    def __init__(self, convolve: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self._convolve = convolve
        self._doubled: tuple[Any, Any] = None, None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.conv2d and args[0] is self._doubled[1] and _is_foldable(*args, **kwargs):
            return self._convolve(self._doubled[0], *args[1:3])
        result = func(*args, **kwargs)
        is_doubling = func is F.interpolate and kwargs.get("scale_factor") in (2, (2, 2))
        if is_doubling and kwargs["mode"] in ("nearest", "nearest-exact"):
            self._doubled = (args[0], result) if is_channels_last(args[0]) else (None, None)
        elif result is self._doubled[0] or result is self._doubled[1]:  # written in place
            self._doubled = None, None
        return result


def _is_foldable(x: torch.Tensor, weight: Any = None, *rest: Any, **named: Any) -> bool:
    is_plain = not (named or is_autocast(x) or hasattr(weight, "__tensor_flatten__"))
    return is_plain and rest[1:] == _SAME_SIZE and weight.shape[2:] == (3, 3)
