# mypy: allow-untyped-decorators
"""One program for each row, which it sweeps once, and again only to round with another scale."""

import triton
import triton.language as tl

from hotplate.programs.kernels import activation
from hotplate.programs.kernels.jit.rows import (
    FLOAT8_MAX,
    activated,
    locate_row,
    read,
    read_matmul,
    scale_of,
    write_codes,
    write_scale,
)

HEADROOM = tl.constexpr(activation.HEADROOM)


@triton.jit
def write_values(
    OUT: tl.tensor, values: tl.tensor, scale: tl.tensor, zero: tl.tensor, mask: tl.tensor,
    ROUNDS: tl.constexpr,
) -> None:  # fmt: skip
    if ROUNDS:  # a scale of 0 is not known yet
        # Triton's interpreter cannot combine a mask with a comparison of scalars.
        write_codes(OUT, values, scale, zero, mask & (tl.zeros_like(values) + scale > 0))
    else:
        tl.store(OUT, values.to(OUT.dtype.element_ty), mask)


@triton.jit
def activation_kernel(
    OUT: tl.tensor, SCALE: tl.tensor, ZERO: tl.tensor, TYPICAL: tl.tensor,
    PREFIX: tl.tensor, prefix_batch: tl.tensor, prefix_token: tl.tensor,
    X: tl.tensor, x_batch: tl.tensor, x_token: tl.tensor,
    X_SCALE: tl.tensor, X_ZERO: tl.tensor,
    X_COLUMN_SCALE: tl.tensor, X_COLUMN_SUMS: tl.tensor, X_BIAS: tl.tensor,
    Y: tl.tensor, y_batch: tl.tensor, y_token: tl.tensor,
    Y_SCALE: tl.tensor, Y_ZERO: tl.tensor,
    Y_COLUMN_SCALE: tl.tensor, Y_COLUMN_SUMS: tl.tensor, Y_BIAS: tl.tensor,
    tokens: tl.tensor,
    KIND: tl.constexpr, ROUNDS: tl.constexpr,
    PREFIX_WIDTH: tl.constexpr, WIDTH: tl.constexpr, OUT_WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, batch, token = locate_row(tokens)
    target = OUT + row * OUT_WIDTH
    scale, zero = tl.full((), 0.0, tl.float32), tl.full((), 0.0, tl.float32)
    if TYPICAL is not None:
        scale = tl.load(TYPICAL) * (HEADROOM / FLOAT8_MAX)
    is_due = row >= 0

    for sweep in tl.static_range(2 if ROUNDS else 1):
        if is_due:
            low, high = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
            if PREFIX is not None:
                for start in range(0, PREFIX_WIDTH, BLOCK):
                    columns = start + tl.arange(0, BLOCK)
                    mask = columns < PREFIX_WIDTH
                    x = read(PREFIX + batch * prefix_batch + token * prefix_token + columns, mask)
                    low, high = tl.minimum(low, x), tl.maximum(high, x)
                    write_values(target + columns, x, scale, zero, mask, ROUNDS)
            for start in range(0, WIDTH, BLOCK):
                columns = start + tl.arange(0, BLOCK)
                mask = columns < WIDTH
                x = read_matmul(
                    X + batch * x_batch + token * x_token,
                    X_SCALE, X_ZERO, X_COLUMN_SCALE, X_COLUMN_SUMS, X_BIAS, row, columns, mask,
                )  # fmt: skip
                x = activated(x, KIND)
                if Y is not None:
                    x *= read_matmul(
                        Y + batch * y_batch + token * y_token,
                        Y_SCALE, Y_ZERO, Y_COLUMN_SCALE, Y_COLUMN_SUMS, Y_BIAS, row, columns, mask,
                    )  # fmt: skip
                low, high = tl.minimum(low, x), tl.maximum(high, x)
                write_values(target + PREFIX_WIDTH + columns, x, scale, zero, mask, ROUNDS)
            if ROUNDS and sweep == 0:
                own, zero = scale_of(low, high, OUT)
                fits = (own <= scale) & (own * (HEADROOM * HEADROOM) >= scale)
                is_due = fits == 0
                scale = tl.where(is_due, own, scale)
                tl.debug_barrier()  # the second sweep writes over the first

    if ROUNDS:
        write_scale(SCALE, ZERO, row, scale, zero)
