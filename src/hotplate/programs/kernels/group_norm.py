"""Group norm and SiLU of a channels-last tensor, which is read twice and written once."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from hotplate.programs.kernels.activation import FUNCTIONS
from hotplate.programs.kernels.operands import (
    blocks,
    dense,
    launch,
    power_of_two,
    strided,
    warps_for,
)

_TILE = 4096
_BLOCK_CHANNELS = 64  # 128 bytes of a pixel, and a divisor of every usual count of channels
# Enough programs for one image to fill a GPU, while their moments stay small beside the image.
_PROGRAMS = 1024


class GroupNorm(NamedTuple):
    """A group norm's settings, with what is fused before and after it."""

    groups: int
    eps: float
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    kind: str = "none"  # the activation that follows
    # Added first: a convolution's bias, and a time embedding of (batch or 1, channels, 1, ...).
    channel_offset: torch.Tensor | None = None
    image_offset: torch.Tensor | None = None


def normalize_groups(x: torch.Tensor, norm: GroupNorm, dtype: torch.dtype) -> torch.Tensor:
    """`x` is (batch, channels, ...). The result has its channels last in memory."""
    x = x.movedim(1, -1).contiguous()
    batch, pixels, channels = x.shape[0], math.prod(x.shape[1:-1]), int(x.shape[-1])
    width, block_channels = channels // norm.groups, min(_BLOCK_CHANNELS, power_of_two(channels))
    across, block_pixels = blocks(channels, block_channels), _TILE // block_channels
    tile = {"CHANNELS": channels, "BLOCK_PIXELS": block_pixels, "BLOCK_CHANNELS": block_channels}
    # A fixed number, so that no buffer's shape depends on the image's size.
    chunks = max(1, min(_PROGRAMS // power_of_two(across), _TILE // power_of_two(width)))
    chunk_pixels = blocks(pixels, chunks * block_pixels) * block_pixels

    moments = [x.new_empty((batch, chunks, channels), dtype=torch.float32) for _ in range(2)]
    launch(
        "group_norm.moments_kernel",
        batch * chunks * across,
        *moments,
        x,
        pixels,
        chunk_pixels,
        CHUNKS=chunks,
        **tile,
        num_warps=warps_for(_TILE),
    )
    coefficients = [x.new_empty((batch, channels), dtype=torch.float32) for _ in range(2)]
    image_offset = None if norm.image_offset is None else norm.image_offset.flatten(1)[:, None]
    launch(
        "group_norm.coefficients_kernel",
        batch * norm.groups,
        *coefficients,
        *moments,
        *map(dense, (norm.weight, norm.bias, norm.channel_offset)),
        *strided(image_offset)[:2],
        pixels,
        chunk_pixels,
        EPS=norm.eps,
        GROUPS=norm.groups,
        WIDTH=width,
        CHUNKS=chunks,
        BLOCK=power_of_two(width),
        num_warps=warps_for(chunks * power_of_two(width)),
    )
    out, tiles = x.new_empty(x.shape, dtype=dtype), blocks(pixels, block_pixels)
    launch(
        "group_norm.affine_kernel",
        batch * tiles * across,
        out,
        x,
        *coefficients,
        pixels,
        tiles,
        KIND=norm.kind,
        **tile,
        num_warps=warps_for(_TILE),
    )
    return out.movedim(-1, 1)


def reference(x: torch.Tensor, norm: GroupNorm, dtype: torch.dtype) -> torch.Tensor:
    x = x.float().contiguous()
    if norm.channel_offset is not None:
        x = x + norm.channel_offset.view(-1, *[1] * (x.ndim - 2))
    if norm.image_offset is not None:
        x = x + norm.image_offset
    weight, bias = (None if each is None else each.float() for each in (norm.weight, norm.bias))
    return FUNCTIONS[norm.kind](F.group_norm(x, norm.groups, weight, bias, norm.eps)).to(dtype)
