"""From matmuls to one input of attention: RMS norm, rotary embedding, and joining sequences."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from hotplate.programs.kernels.operands import (
    MatmulOutput,
    dense,
    launch,
    power_of_two,
    strided,
    unpacked,
    warps_for,
)


class Rotation(NamedTuple):
    """Turns neighbouring elements. The tables are (batch or 1, tokens, head size)."""

    cos: torch.Tensor
    sin: torch.Tensor
    paired: bool  # a pair's cosine is at its even place in `cos`, its sine at the odd one in `sin`
    joint: bool  # the tables cover the joined sequence, and not this part alone


class Part(NamedTuple):
    """One run of tokens, such as the prompt's or the image's."""

    matmul: MatmulOutput
    norm: str = "none"  # or over each "head", or over all heads of a "token"
    eps: float = 0.0
    weight: torch.Tensor | None = None
    rotation: Rotation | None = None


def join_heads(parts: Sequence[Part], heads: int, dtype: torch.dtype) -> torch.Tensor:
    """Return (batch, tokens, heads, head size). Each part is written straight to its place."""
    first = parts[0].matmul.sums
    batch, size = first.shape[0], int(first.shape[2]) // heads
    total = sum(part.matmul.sums.shape[1] for part in parts)
    out = first.new_empty((batch, total, heads, size), dtype=dtype)
    start: Any = 0
    for matmul, norm, eps, weight, rotation in parts:
        tokens = matmul.sums.shape[1]
        launch(
            "heads.heads_kernel",
            batch * tokens,
            out,
            total,
            start,
            *unpacked(matmul),
            dense(weight),
            *strided(rotation.cos if rotation else None),
            *strided(rotation.sin if rotation else None),
            start if rotation and rotation.joint else 0,
            tokens,
            NORM=norm,
            EPS=eps,
            PAIRED=bool(rotation and rotation.paired),
            HEADS=heads,
            SIZE=size,
            HEADS_BLOCK=power_of_two(heads),
            SIZE_BLOCK=power_of_two(size),
            num_warps=warps_for(power_of_two(heads) * power_of_two(size)),
        )
        start = start + tokens
    return out


def reference(parts: Sequence[Part], heads: int, dtype: torch.dtype) -> torch.Tensor:
    results, start = [], 0
    for matmul, norm, eps, weight, rotation in parts:
        x = matmul.values().unflatten(2, (heads if norm == "head" else 1, -1))
        if norm != "none":
            x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
            x = x if weight is None else x * weight
        x = x.flatten(2).unflatten(2, (heads, -1))
        if rotation:
            x = _rotated(x, rotation, start if rotation.joint else 0)
        results.append(x.to(dtype))
        start += x.shape[1]
    return torch.cat(results, 1)


def _rotated(x: torch.Tensor, rotation: Rotation, start: int) -> torch.Tensor:
    cos, sin = (table[:, start : start + x.shape[1], None].float() for table in rotation[:2])
    if rotation.paired:
        cos, sin = cos[..., 0::2].repeat_interleave(2, -1), sin[..., 1::2].repeat_interleave(2, -1)
    return x * cos + torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(3) * sin
