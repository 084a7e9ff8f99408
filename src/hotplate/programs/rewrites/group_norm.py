"""Group normalisation of a channels-last tensor, in a form that vectorises over all channels.

The usual form reduces over the 4 to 16 channels of a group, which leaves most of a vector empty.
"""

from typing import Any

import torch

from hotplate.programs.rewrites.layouts import is_channels_last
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
    if not is_channels_last(x) or weight is None or bias is None:
        return NotImplemented
    values = x.to(torch.promote_types(x.dtype, torch.float32))
    width = channels // groups

    def per_group(terms: torch.Tensor) -> torch.Tensor:
        # Row by row: the compiler builds one program for sums of up to 4096 terms, and one beyond.
        per_channel = materialized(terms.permute(0, 2, 3, 1).sum(2).contiguous()).sum(1)
        return per_channel.reshape(batch, groups, width).sum(2) / (pixels * width)

    def spread(statistic: torch.Tensor) -> torch.Tensor:
        return statistic[:, :, None].expand(batch, groups, width).reshape(batch, channels, 1, 1)

    # Two passes, since the mean of the squares less the squared mean cancels badly.
    mean = per_group(values)
    centred = values - materialized(spread(mean))
    inverse = torch.rsqrt(per_group(centred * centred) + eps)
    scale = materialized(spread(inverse) * weight[:, None, None])
    return (
        (centred * scale + bias[:, None, None]).to(x.dtype),
        mean.to(x.dtype),
        inverse.to(x.dtype),
    )
