"""Residual, layer or RMS norm, modulation and rounding to 8 bits, in one pass over the rows."""

from typing import NamedTuple

import torch

from hotplate.programs.kernels.operands import (
    MatmulOutput,
    dense,
    empty_rounded,
    launch,
    power_of_two,
    strided,
    unpacked,
    warps_for,
)
from hotplate.weights.eight_bit import Rounded, round_over


class Residual(NamedTuple):
    """`gate * branch` is added first, and the sum is kept in `dtype`."""

    branch: MatmulOutput
    gate: torch.Tensor | None
    dtype: torch.dtype


class Norm(NamedTuple):
    """`(normalised * weight + bias) * (gain_base + gain) + shift`."""

    centred: bool
    eps: float
    weight: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    gain: torch.Tensor | None = None
    gain_base: float = 0.0
    shift: torch.Tensor | None = None


Results = tuple[torch.Tensor | None, torch.Tensor | None, Rounded | None]


def normalize(
    x: torch.Tensor,
    residual: Residual | None,
    norm: Norm,
    dtype: torch.dtype | None,
    code_dtype: torch.dtype | None,
) -> Results:
    """Return the residual's sum, the result in `dtype`, and its codes: those that are asked for."""
    batch, tokens, width = x.shape[0], x.shape[1], int(x.shape[2])
    total = x.new_empty(x.shape, dtype=residual.dtype) if residual else None
    out = x.new_empty(x.shape, dtype=dtype) if dtype else None
    rounded = empty_rounded(x, width, code_dtype) if code_dtype else None
    block = power_of_two(width)
    launch(
        "norm.norm_kernel",
        batch * tokens,
        total,
        out,
        *(rounded or (None, None, None)),
        *strided(x),
        *unpacked(residual.branch if residual else None),
        *strided(residual.gate if residual else None),
        dense(norm.weight),
        dense(norm.bias),
        *strided(norm.gain),
        *strided(norm.shift),
        tokens,
        CENTRED=norm.centred,
        EPS=norm.eps,
        GAIN_BASE=norm.gain_base,
        WIDTH=width,
        BLOCK=block,
        num_warps=warps_for(block),
    )
    return total, out, rounded


def reference(
    x: torch.Tensor,
    residual: Residual | None,
    norm: Norm,
    dtype: torch.dtype | None,
    code_dtype: torch.dtype | None,
) -> Results:
    total = None
    if residual:
        gate = 1 if residual.gate is None else residual.gate
        x = total = (x + gate * residual.branch.values()).to(residual.dtype)
    x = x.float()
    if norm.centred:
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)
    x = x if norm.weight is None else x * norm.weight
    x = x if norm.bias is None else x + norm.bias
    x = x if norm.gain is None else x * (norm.gain_base + norm.gain.float())
    x = x if norm.shift is None else x + norm.shift
    rounded = round_over(x, (-1,), code_dtype) if code_dtype else None
    return total, x.to(dtype) if dtype else None, rounded
