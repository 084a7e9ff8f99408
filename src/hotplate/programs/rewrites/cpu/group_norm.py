"""Splits the group norm of a channels-last tensor into its factors and a multiply-add."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from hotplate.programs.convolution.group_norm import DTYPES, FACTORS
from hotplate.programs.rewrites.patterns import is_channels_last


class SplittingGroupNorms(TorchFunctionMode):
    """Around a trace, catches each group norm before torch has copied its input into another order.

    A VAE's attention transposes its tokens for the norm. The matmuls after it would then get them
    in columns, which takes three times as long.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_group_norm if func is F.group_norm else func)(*args, **(kwargs or {}))


def _group_norm(x: torch.Tensor, groups: int, weight: Any, bias: Any, eps: float) -> torch.Tensor:
    is_usual = x.dtype in DTYPES and weight is not None and bias is not None
    is_usual = is_usual and is_channels_last(x[..., None] if x.ndim == 3 else x)
    if not (is_usual and x.shape[1] == len(weight) and len(weight) % groups == 0):
        return F.group_norm(x, groups, weight, bias, eps)
    pixels = x.movedim(1, -1)
    scale, shift = FACTORS(pixels, weight, bias, groups, eps)
    return torch.addcmul(shift, pixels, scale).to(x.dtype).movedim(-1, 1)
