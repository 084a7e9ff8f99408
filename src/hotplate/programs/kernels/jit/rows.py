# mypy: allow-untyped-decorators
"""What the kernels share: finding a row, reading a matmul, activations, and rounding to 8 bits."""

import triton
import triton.language as tl

from hotplate.weights import eight_bit

FLOAT8_MAX = tl.constexpr(eight_bit.FLOAT8_MAX)
SMALLEST_SCALE = tl.constexpr(eight_bit.SMALLEST_SCALE)


@triton.jit
def locate_row(tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    row = tl.program_id(0)
    return row.to(tl.int64), (row // tokens).to(tl.int64), (row % tokens).to(tl.int64)


@triton.jit
def read(POINTERS: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(POINTERS, mask, other=0).to(tl.float32)


@triton.jit
def read_matmul(
    SUMS: tl.tensor, ROW_SCALE: tl.tensor, ROW_ZERO: tl.tensor,
    COLUMN_SCALE: tl.tensor, COLUMN_SUMS: tl.tensor, BIAS: tl.tensor,
    row: tl.tensor, columns: tl.tensor, mask: tl.tensor,
) -> tl.tensor:  # fmt: skip
    # SUMS points at the row. Columns outside the mask read as zero.
    values = read(SUMS + columns, mask)
    if ROW_ZERO is not None:
        values -= tl.load(ROW_ZERO + row) * read(COLUMN_SUMS + columns, mask)
    if ROW_SCALE is not None:
        values = values * tl.load(ROW_SCALE + row) * read(COLUMN_SCALE + columns, mask)
    if BIAS is not None:
        values += read(BIAS + columns, mask)
    return values


@triton.jit
def activated(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        # (1 + tanh u) / 2 is the sigmoid of 2u, which takes two of the fast special instructions.
        x = x * tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
    elif KIND == "silu":
        x = x * tl.sigmoid(x)
    return x


@triton.jit
def scale_of(low: tl.tensor, high: tl.tensor, CODES: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # The scale and zero point of a row whose values lie between low and high.
    if CODES.dtype.element_ty == tl.int8:
        least = tl.minimum(tl.min(low), 0.0)
        scale = tl.maximum(tl.maximum(tl.max(high), 0.0) / 255 - least / 255, SMALLEST_SCALE)
        zero = tl.floor(0.5 - least / scale) - 128
    else:
        scale = tl.maximum(tl.max(tl.maximum(high, -low)) / FLOAT8_MAX, SMALLEST_SCALE)
        zero = tl.zeros_like(scale)
    return scale, zero


@triton.jit
def write_codes(
    CODES: tl.tensor, values: tl.tensor, scale: tl.tensor, zero: tl.tensor, mask: tl.tensor
) -> None:
    values = values * (1 / tl.maximum(scale, SMALLEST_SCALE))
    if CODES.dtype.element_ty == tl.int8:
        values = tl.minimum(tl.maximum(tl.floor(values + 0.5) + zero, -128.0), 127.0)
    # The conversion to fp8 saturates by itself.
    tl.store(CODES, values.to(CODES.dtype.element_ty), mask)


@triton.jit
def write_scale(
    SCALE: tl.tensor, ZERO: tl.tensor, row: tl.tensor, scale: tl.tensor, zero: tl.tensor
) -> None:
    tl.store(SCALE + row, scale)
    if ZERO is not None:
        tl.store(ZERO + row, zero)
