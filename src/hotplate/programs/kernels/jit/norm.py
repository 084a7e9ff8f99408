# mypy: allow-untyped-decorators
"""One program for each row, which stays in registers from the residual to the codes."""

import triton
import triton.language as tl

from hotplate.programs.kernels.jit.rows import (
    locate_row,
    read,
    read_matmul,
    scale_of,
    write_codes,
    write_scale,
)


@triton.jit
def norm_kernel(
    SUM: tl.tensor, OUT: tl.tensor, CODES: tl.tensor, SCALE: tl.tensor, ZERO: tl.tensor,
    X: tl.tensor, x_batch: tl.tensor, x_token: tl.tensor,
    Y: tl.tensor, y_batch: tl.tensor, y_token: tl.tensor,
    Y_SCALE: tl.tensor, Y_ZERO: tl.tensor,
    Y_COLUMN_SCALE: tl.tensor, Y_COLUMN_SUMS: tl.tensor, Y_BIAS: tl.tensor,
    GATE: tl.tensor, gate_batch: tl.tensor, gate_token: tl.tensor,
    WEIGHT: tl.tensor, BIAS: tl.tensor,
    GAIN: tl.tensor, gain_batch: tl.tensor, gain_token: tl.tensor,
    SHIFT: tl.tensor, shift_batch: tl.tensor, shift_token: tl.tensor,
    tokens: tl.tensor,
    CENTRED: tl.constexpr, EPS: tl.constexpr, GAIN_BASE: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, batch, token = locate_row(tokens)
    columns = tl.arange(0, BLOCK)
    mask = columns < WIDTH
    x = read(X + batch * x_batch + token * x_token + columns, mask)

    if Y is not None:
        y = read_matmul(
            Y + batch * y_batch + token * y_token,
            Y_SCALE, Y_ZERO, Y_COLUMN_SCALE, Y_COLUMN_SUMS, Y_BIAS, row, columns, mask,
        )  # fmt: skip
        if GATE is not None:
            y *= read(GATE + batch * gate_batch + token * gate_token + columns, mask)
        total = (x + y).to(SUM.dtype.element_ty)
        tl.store(SUM + row * WIDTH + columns, total, mask)
        x = total.to(tl.float32)

    if CENTRED:
        x = tl.where(mask, x - tl.sum(x) / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + EPS)
    if WEIGHT is not None:
        x *= read(WEIGHT + columns, mask)
    if BIAS is not None:
        x += read(BIAS + columns, mask)
    if GAIN is not None:
        x *= GAIN_BASE + read(GAIN + batch * gain_batch + token * gain_token + columns, mask)
    if SHIFT is not None:
        x += read(SHIFT + batch * shift_batch + token * shift_token + columns, mask)

    if OUT is not None:
        tl.store(OUT + row * WIDTH + columns, x.to(OUT.dtype.element_ty), mask)
    if CODES is not None:
        scale, zero = scale_of(x, x, CODES)
        write_codes(CODES + row * WIDTH + columns, x, scale, zero, mask)
        write_scale(SCALE, ZERO, row, scale, zero)
