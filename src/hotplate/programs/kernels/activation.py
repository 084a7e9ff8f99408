"""An activation, its gate and rounding to 8 bits, written straight into the next matmul's input.

A row's own scale is known only after a sweep over it. With fp8 the kernel rounds during that sweep
with a calibrated scale, and sweeps again only the rows that it did not fit. So nothing saturates,
and a calibration that is far off, or missing, costs time alone.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from hotplate.programs.kernels.operands import (
    MatmulOutput,
    empty_rounded,
    launch,
    power_of_two,
    strided,
    unpacked,
)
from hotplate.weights.eight_bit import FLOAT8, FLOAT8_MAX, Rounded, round_over, to_float8

# The calibrated scale serves a row whose maximum is within this factor of the typical one. That
# maximum is then 7 or more in codes, so only values below 1/448 of it lose any precision.
HEADROOM = 8.0
FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


class Activation(NamedTuple):
    """`prefix`, and after it in each row `kind(matmul) * factor`."""

    kind: str
    matmul: MatmulOutput
    factor: MatmulOutput | None = None
    prefix: torch.Tensor | None = None

    @property
    def widths(self) -> tuple[int, int]:
        before = 0 if self.prefix is None else self.prefix.shape[2]
        return int(before), int(self.matmul.sums.shape[2])


def activate(
    activation: Activation, dtype: torch.dtype, typical: torch.Tensor | None = None
) -> torch.Tensor | Rounded:
    """Return the values in `dtype`, which are codes with their scales if it has 8 bits."""
    like, width = activation.matmul.sums, sum(activation.widths)
    if dtype.itemsize == 1:
        rounded = empty_rounded(like, width, dtype)
        write(activation, *rounded, typical if dtype == FLOAT8 else None)
        return rounded
    out = like.new_empty((*like.shape[:2], width), dtype=dtype)
    write(activation, out)
    return out


def write(
    activation: Activation,
    out: torch.Tensor,
    scale: torch.Tensor | None = None,
    zero: torch.Tensor | None = None,
    typical: torch.Tensor | None = None,
) -> None:
    """Fill the first columns of `out`, which is dense."""
    batch, tokens, out_width = out.shape
    prefix_width, width = activation.widths
    block = min(1024, power_of_two(width))
    launch(
        "activation.activation_kernel",
        batch * tokens,
        out,
        scale,
        zero,
        typical,
        *strided(activation.prefix),
        *unpacked(activation.matmul),
        *unpacked(activation.factor),
        tokens,
        KIND=activation.kind,
        ROUNDS=scale is not None,
        PREFIX_WIDTH=prefix_width,
        WIDTH=width,
        OUT_WIDTH=int(out_width),
        BLOCK=block,
        num_warps=max(1, block // 256),
    )


def reference(
    activation: Activation, dtype: torch.dtype, typical: torch.Tensor | None = None
) -> Any:
    kind, matmul, factor, prefix = activation
    x = FUNCTIONS[kind](matmul.values())
    x = x if factor is None else x * factor.values()
    x = x if prefix is None else torch.cat([prefix.float(), x], 2)
    if dtype.itemsize > 1:
        return x.to(dtype)
    own = round_over(x, (-1,), dtype)
    if typical is None or dtype != FLOAT8:
        return own
    calibrated = typical * (HEADROOM / FLOAT8_MAX)
    fits = (own.scale <= calibrated) & (own.scale * HEADROOM**2 >= calibrated)
    return to_float8(x, torch.where(fits, calibrated, own.scale))
