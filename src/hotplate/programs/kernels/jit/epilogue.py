# mypy: allow-untyped-decorators
"""A tiled matmul, or two that share their input, with the activation applied in registers."""

import triton
import triton.language as tl

from hotplate.programs.kernels.jit.rows import activated, read


@triton.jit
def read_tile(
    POINTERS: tl.tensor, depths: tl.tensor, DEPTH: tl.constexpr, BLOCK_DEPTH: tl.constexpr
) -> tl.tensor:
    if DEPTH % BLOCK_DEPTH == 0:
        tile = tl.load(POINTERS + depths)
    else:
        tile = tl.load(POINTERS + depths, depths < DEPTH, other=0)
    return tile


@triton.jit
def epilogue_kernel(
    OUT: tl.tensor, X: tl.tensor, WEIGHT: tl.tensor, BIAS: tl.tensor,
    FACTOR_WEIGHT: tl.tensor, FACTOR_BIAS: tl.tensor, row_count: tl.tensor,
    KIND: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr, OUT_START: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
    BAND: tl.constexpr,
) -> None:  # fmt: skip
    # Tiles go down a band of rows before they go across, so that both operands stay in L2.
    per_band = BAND * ((WIDTH + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS)
    first, within = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    height = tl.minimum((row_count + BLOCK_ROWS - 1) // BLOCK_ROWS - first, BAND)
    rows = (first + within % height) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = within // height * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    # A tile that overhangs reads the first rows again, which spares the loop its masks.
    x_starts = (rows % row_count).to(tl.int64)[:, None] * DEPTH
    weight_starts = (columns % WIDTH).to(tl.int64)[None, :] * DEPTH

    sums = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    factors = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for start in range(0, DEPTH, BLOCK_DEPTH):
        depths = start + tl.arange(0, BLOCK_DEPTH)
        x = read_tile(X + x_starts, depths[None, :], DEPTH, BLOCK_DEPTH)
        weight = read_tile(WEIGHT + weight_starts, depths[:, None], DEPTH, BLOCK_DEPTH)
        sums = tl.dot(x, weight, sums)
        if FACTOR_WEIGHT is not None:
            weight = read_tile(FACTOR_WEIGHT + weight_starts, depths[:, None], DEPTH, BLOCK_DEPTH)
            factors = tl.dot(x, weight, factors)

    if BIAS is not None:
        sums += read(BIAS + columns, columns < WIDTH)[None, :]
    sums = activated(sums, KIND)
    if FACTOR_BIAS is not None:
        factors += read(FACTOR_BIAS + columns, columns < WIDTH)[None, :]
    if FACTOR_WEIGHT is not None:
        sums *= factors
    offsets = rows.to(tl.int64)[:, None] * (OUT_START + WIDTH) + OUT_START + columns[None, :]
    mask = (rows < row_count)[:, None] & (columns < WIDTH)[None, :]
    tl.store(OUT + offsets, sums.to(OUT.dtype.element_ty), mask)
