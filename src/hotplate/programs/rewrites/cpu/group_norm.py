"""On a CPU, group normalisation of a channels-last tensor that vectorises over all channels.

The usual form reduces over the 4 to 16 channels of a group, which leaves most of a vector empty.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from hotplate.programs.rewrites.patterns import is_channels_last
from hotplate.weights.layout import materialized


def group_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    batch: Any,
    channels: Any,
    pixels: Any,
    groups: int,
    eps: float,
) -> Any:
    """Stand in for `aten.native_group_norm`."""
    if not is_channels_last(x) or weight is None or bias is None:
        return NotImplemented

    def per_channel(terms: torch.Tensor) -> torch.Tensor:
        # Row by row: the compiler builds one program for sums of up to 4096 terms, and one beyond.
        return materialized(terms.sum(2).contiguous()).sum(1)

    result, mean, inverse = _normalized(x.movedim(1, -1), groups, weight, bias, eps, per_channel)
    return result.movedim(-1, 1), mean.to(x.dtype), inverse.to(x.dtype)


def _normalized(
    x: torch.Tensor, groups: int, weight: Any, bias: Any, eps: float, per_channel: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the result, mean and inverse deviation for an `x` whose channels come last."""
    values = x.to(torch.promote_types(x.dtype, torch.float32))
    batch, *sides, channels = x.shape
    width = channels // groups

    def per_group(terms: torch.Tensor) -> torch.Tensor:
        return per_channel(terms).reshape(batch, groups, width).sum(2) / (math.prod(sides) * width)

    def spread(statistic: torch.Tensor) -> torch.Tensor:
        return (
            statistic[:, :, None]
            .expand(batch, groups, width)
            .reshape(batch, *[1] * len(sides), channels)
        )

    # Two passes, since the mean of the squares less the squared mean cancels badly.
    mean = per_group(values)
    centred = values - materialized(spread(mean))
    inverse = torch.rsqrt(per_group(centred * centred) + eps)
    scale = materialized(spread(inverse) * weight)
    return (centred * scale + bias).to(x.dtype), mean, inverse


class KeepingTokensInRows(TorchFunctionMode):
    """Around a trace, computes the group norm of a VAE's attention without transposing memory.

    Attention transposes its tokens for that norm, and torch would copy them into that order. The
    matmuls after it would get them in columns, which takes three times as long.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.group_norm and args[0].ndim == 3 and is_channels_last(args[0][..., None]):
            return _of_tokens(*args, **kwargs)
        return func(*args, **(kwargs or {}))


def _of_tokens(x: torch.Tensor, groups: int, weight: Any, bias: Any, eps: float) -> torch.Tensor:
    if weight is None or bias is None or x.shape[1] != len(weight):
        return F.group_norm(x, groups, weight, bias, eps)

    def per_channel(terms: torch.Tensor) -> torch.Tensor:
        # Sums in float64 need no second program for long ones.
        return materialized(terms.double().sum(1)).to(terms.dtype)

    return _normalized(x.mT, groups, weight, bias, eps, per_channel)[0].mT
