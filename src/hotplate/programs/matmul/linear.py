"""The operator `hotplate::linear`, and the forms in which it takes its weight.

It works in strips of rows, whose temporaries are small enough for malloc to use again.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from hotplate.programs import allocation, operators
from hotplate.programs.convolution.direct import NO_EPILOGUE
from hotplate.programs.matmul.algorithms import (
    DirectMatmul,
    IntegerMatmul,
    Matmul,
    StrassenMatmul,
)
from hotplate.torch_private import onednn
from hotplate.weights.derived import Derivation

_STRIP_BYTES = 28 << 20
_FEWEST_STRIP_ROWS = 128
# A weight that is not prepared yet is taken so much at a time: to be packed, or only widened.
_TILE_BYTES, _WIDENED_TILE_BYTES = 16 << 20, 4 << 20
_TILE_ROWS = 96  # a multiple of every block of outputs that oneDNN chooses

# Fewer rows do not repay a packed weight, a weight that is 7/4 as large, and making that each time.
_ROWS_TO_PACK, _ROWS_FOR_STRASSEN, _ROWS_TO_TRANSFORM = 48, 256, 3072


def _linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    outputs: int,
    strassen: bool,
    gated: bool,
) -> torch.Tensor:
    """Return `F.linear(x, weight, bias)` in float32.

    Args:
        x: In float32, or as int8 codes from 0 to 127 for an int8 weight.
        weight: A matrix in any dtype, or one of its `forms`.
        outputs: The rows of that matrix.
        strassen: Whether Strassen's algorithm is faster for this matrix, given enough rows.
        gated: Return the first half of the outputs times GELU of the second, as GEGLU does.
    """
    x, inputs = x.contiguous(), x.shape[-1]
    if weight.is_mkldnn:
        kind = StrassenMatmul if weight.numel() > outputs * inputs else _plain_kind(x.dtype)
        result = _in_strips(kind(outputs, inputs), x, weight, bias, gated)
    elif x.numel() < _ROWS_TO_PACK * inputs:
        result = _gate(_for_few_rows(x.view(-1, inputs).float(), weight, bias), gated)
    else:
        is_long = strassen and _pairs_enough_rows(x.shape, _ROWS_TO_TRANSFORM)
        kind = StrassenMatmul if is_long else _plain_kind(x.dtype)
        result = _in_tiles(kind(outputs, inputs), x, weight, bias, gated)
    return result.view(*x.shape[:-1], outputs // (1 + gated))


def _fake(
    x: torch.Tensor, weight: Any, bias: Any, outputs: int, strassen: bool, gated: bool
) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], outputs // (1 + gated), dtype=torch.float32)


linear = operators.define(
    "linear(Tensor x, Tensor weight, Tensor? bias, int outputs, bool strassen, bool gated)"
    " -> Tensor",
    _linear,
    _fake,
)


def forms(
    dtype: torch.dtype, outputs: int, shape: Sequence[int], strassen: bool
) -> list[Derivation]:
    """Return a weight's forms for an input of `shape`, fastest first."""
    found = [Derivation(torch.Tensor.detach, (), 0, is_optional=True)]
    if math.prod(shape[:-1]) < _ROWS_TO_PACK:
        return found
    kinds = [_plain_kind(dtype)]
    if strassen and _pairs_enough_rows(shape, _ROWS_FOR_STRASSEN):
        kinds.append(StrassenMatmul)
    for kind in kinds:
        matmul = kind(outputs, shape[-1])
        arguments = matmul, _strip_rows(matmul, shape)
        # Integer sums are exact, and a weight of one tile is prepared in just the same way.
        is_same = kind is IntegerMatmul or (matmul.nbytes <= _TILE_BYTES and not strassen)
        form = Derivation(_prepare, arguments, matmul.nbytes, is_optional=is_same)
        found = [form] if is_same else [form, *found]
    return found


def _prepare(weight: torch.Tensor, matmul: Matmul, rows: int) -> torch.Tensor:
    return matmul.prepare(weight, rows)


def _plain_kind(dtype: torch.dtype) -> type[Matmul]:
    return DirectMatmul if dtype.is_floating_point else IntegerMatmul


def _run_length(shape: Sequence[int], pairs_rows: bool) -> int:
    """Return how many rows on end may share strips.

    A pair of rows never spans two samples, or one's NaN would spoil the other's image.
    """
    tokens = math.prod(shape[1:-1])
    return tokens if pairs_rows and tokens % 2 else shape[0] * tokens


def _pairs_enough_rows(shape: Sequence[int], fewest: int) -> bool:
    length = _run_length(shape, pairs_rows=True)
    return length >= _ROWS_FOR_STRASSEN and math.prod(shape[:-1]) >= fewest


def _strip_rows(matmul: Matmul, shape: Sequence[int]) -> int:
    """All strips are equally long, since oneDNN chooses a weight's layout by that."""
    length = _run_length(shape, matmul.pairs_rows)
    strips = math.ceil(length / max(_FEWEST_STRIP_ROWS, _STRIP_BYTES // matmul.row_bytes))
    rows = math.ceil(length / strips)
    return rows + rows % 2 * matmul.pairs_rows


def _in_strips(
    matmul: Matmul,
    x: torch.Tensor,
    prepared: torch.Tensor,
    bias: torch.Tensor | None,
    gated: bool,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    length, rows = _run_length(x.shape, matmul.pairs_rows), _strip_rows(matmul, x.shape)
    x = x.view(-1, matmul.inputs)
    if out is None:
        if rows == len(x):
            return _gate(matmul.multiply(x, prepared, bias), gated)
        out = allocation.empty(len(x), matmul.outputs // (1 + gated))
    allocation.expect_large_blocks()
    for run, results in zip(x.split(length), out.split(length), strict=True):
        for strip, result in zip(run.split(rows), results.split(rows), strict=True):
            whole = strip if len(strip) == rows else F.pad(strip, (0, 0, 0, rows - len(strip)))
            _gate(matmul.multiply(whole, prepared, bias)[: len(strip)], gated, result)
    return out


def _in_tiles(
    matmul: Matmul, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, gated: bool
) -> torch.Tensor:
    """Prepare `weight` for this call alone, a few of its outputs at a time."""
    if matmul.nbytes <= _TILE_BYTES:
        prepared = matmul.prepare(weight, _strip_rows(matmul, x.shape))
        return _in_strips(matmul, x, prepared, bias, gated)
    out = allocation.empty(x.numel() // matmul.inputs, matmul.outputs)
    for tile, tile_bias, columns in _tiles(weight, bias, out, matmul.nbytes / _TILE_BYTES):
        part = type(matmul)(*tile.shape)
        prepared = part.prepare(tile, _strip_rows(part, x.shape))
        _in_strips(part, x, prepared, tile_bias, False, columns)
    return _gate(out, gated)


def _for_few_rows(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Reading the weight takes all the time, so a narrow one is widened within the cache."""
    matmul: Any = onednn.linear
    if weight.dtype == torch.float32:
        return matmul(x, weight, bias, *NO_EPILOGUE)
    out = allocation.empty(len(x), len(weight))
    count = 4 * weight.numel() / _WIDENED_TILE_BYTES
    for tile, tile_bias, columns in _tiles(weight, bias, out, count):
        columns.copy_(matmul(x, tile.float(), tile_bias, *NO_EPILOGUE))
    return out


def _tiles(
    weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor, count: float
) -> Iterator[tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]]:
    """Split a layer into about `count` layers with fewer outputs, each with its part of `out`."""
    step = _TILE_ROWS * math.ceil(len(weight) / math.ceil(count) / _TILE_ROWS)
    for start in range(0, len(weight), step):
        span = slice(start, start + step)
        yield weight[span], None if bias is None else bias[span], out[:, span]


def _gate(result: torch.Tensor, gated: bool, out: torch.Tensor | None = None) -> torch.Tensor:
    if not gated:
        return result if out is None else out.copy_(result)
    values, gates = result.chunk(2, 1)
    return torch.mul(values, torch.ops.aten.gelu_(gates), out=out)
