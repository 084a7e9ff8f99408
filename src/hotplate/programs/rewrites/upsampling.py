"""Finds an upsampler and the convolution after it, which can be folded into one."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from hotplate.programs.rewrites.patterns import is_autocast, is_channels_last
from hotplate.torch_private import version, whole

_SAME_SIZE = ((1, 1), (1, 1), (1, 1), 1)  # stride, padding, dilation and groups


@whole
def convolve_doubled(x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
    doubled = F.interpolate(x, scale_factor=2.0, mode="nearest")
    # Laid out as the folded form is, whichever library convolves.
    return F.conv2d(doubled, weight, bias, padding=1).contiguous(memory_format=torch.channels_last)


class FindingUpsamplers(TorchFunctionMode):
    """Around a trace: calls `convolve` for the pair. The doubling is then left without a reader."""

    def __init__(self, convolve: Callable[..., torch.Tensor], any_layout: bool = False) -> None:
        super().__init__()
        self._convolve, self._any_layout = convolve, any_layout
        self._images: list[torch.Tensor] = []  # the latest small one, and its double
        self._versions: list[int] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.conv2d and self._is_doubled(args[0]) and _is_foldable(*args, **kwargs):
            return self._convolve(self._images[0], *args[1:3])
        result = func(*args, **kwargs)
        is_doubling = func is F.interpolate and kwargs.get("scale_factor") in (2, (2, 2))
        if is_doubling and kwargs["mode"] in ("nearest", "nearest-exact") and result.ndim == 4:
            self._images = (
                [args[0], result] if self._any_layout or is_channels_last(args[0]) else []
            )
            self._versions = list(map(version, self._images))
        return result

    def _is_doubled(self, x: torch.Tensor) -> bool:
        is_unwritten = list(map(version, self._images)) == self._versions
        return bool(self._images) and x is self._images[1] and is_unwritten


def _is_foldable(x: torch.Tensor, weight: Any = None, *rest: Any, **named: Any) -> bool:
    is_plain = not (named or is_autocast(x) or hasattr(weight, "__tensor_flatten__"))
    return is_plain and rest[1:] == _SAME_SIZE and weight.shape[2:] == (3, 3)
