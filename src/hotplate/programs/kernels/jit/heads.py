# mypy: allow-untyped-decorators
"""One program for each token, whose heads share one read of the rotary tables."""

import triton
import triton.language as tl

from hotplate.programs.kernels.jit.rows import locate_row, read, read_matmul


@triton.jit
def heads_kernel(
    OUT: tl.tensor, out_tokens: tl.tensor, out_start: tl.tensor,
    X: tl.tensor, x_batch: tl.tensor, x_token: tl.tensor,
    X_SCALE: tl.tensor, X_ZERO: tl.tensor,
    X_COLUMN_SCALE: tl.tensor, X_COLUMN_SUMS: tl.tensor, X_BIAS: tl.tensor,
    WEIGHT: tl.tensor,
    COS: tl.tensor, cos_batch: tl.tensor, cos_token: tl.tensor,
    SIN: tl.tensor, sin_batch: tl.tensor, sin_token: tl.tensor,
    table_start: tl.tensor, tokens: tl.tensor,
    NORM: tl.constexpr, EPS: tl.constexpr, PAIRED: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, HEADS_BLOCK: tl.constexpr, SIZE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, batch, token = locate_row(tokens)
    head, within = tl.arange(0, HEADS_BLOCK)[:, None], tl.arange(0, SIZE_BLOCK)[None, :]
    columns = head * SIZE + within
    mask = (head < HEADS) & (within < SIZE)
    x = read_matmul(
        X + batch * x_batch + token * x_token,
        X_SCALE, X_ZERO, X_COLUMN_SCALE, X_COLUMN_SUMS, X_BIAS, row, columns, mask,
    )  # fmt: skip

    if NORM == "head":
        x *= tl.rsqrt(tl.sum(x * x, 1) / SIZE + EPS)[:, None]
        if WEIGHT is not None:
            x *= read(WEIGHT + within, within < SIZE)
    elif NORM == "token":
        x *= tl.rsqrt(tl.sum(tl.sum(x * x, 1), 0) / (HEADS * SIZE) + EPS)
        if WEIGHT is not None:
            x *= read(WEIGHT + columns, mask)

    if COS is not None:
        # Whole rows are loaded and split in registers, since every second element loads slowly.
        position = table_start + token
        cos = read(COS + batch * cos_batch + position * cos_token + within, within < SIZE)
        sin = read(SIN + batch * sin_batch + position * sin_token + within, within < SIZE)
        cos_even, cos_odd = tl.split(tl.reshape(cos, (1, SIZE_BLOCK // 2, 2)))
        sin_even, sin_odd = tl.split(tl.reshape(sin, (1, SIZE_BLOCK // 2, 2)))
        if PAIRED:
            cos_odd, sin_even = cos_even, sin_odd
        even, odd = tl.split(tl.reshape(x, (HEADS_BLOCK, SIZE_BLOCK // 2, 2)))
        turned = tl.join(even * cos_even - odd * sin_even, odd * cos_odd + even * sin_odd)
        x = tl.reshape(turned, (HEADS_BLOCK, SIZE_BLOCK))

    start = (batch * out_tokens + out_start + token) * (HEADS * SIZE)
    tl.store(OUT + start + columns, x.to(OUT.dtype.element_ty), mask)
