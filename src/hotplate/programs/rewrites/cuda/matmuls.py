"""Finding the matmul behind a tensor, so that the kernel which reads it can finish it."""

import operator
from typing import Any

from torch import fx

from hotplate.programs.kernels.operands import MatmulOutput, columns
from hotplate.programs.rewrites.patterns import (
    aten,
    emit,
    is_call,
    is_float,
    is_last,
    is_rows,
    matches,
    origin,
    sizes,
    width,
)
from hotplate.torch_private import bound_arguments
from hotplate.weights.eight_bit import restore, round_rows


def column_range(node: fx.Node) -> tuple[Any, int, int]:
    """The tensor of whose columns `node` is a run, which may be itself, and that run's bounds."""
    piece = origin(node)
    whole, start = piece, 0
    if is_call(piece, operator.getitem) and is_call(piece.args[0], aten.split):
        given = bound_arguments(piece.args[0])
        if is_last(given["dim"], piece) and isinstance(given["split_size"], int):
            whole, start = origin(given["self"]), given["split_size"] * piece.args[1]
    elif is_call(piece, aten.slice):
        given = bound_arguments(piece)
        is_plain = given["step"] == 1 and isinstance(given["start"], int) and given["start"] >= 0
        if is_last(given["dim"], piece) and is_plain:
            whole, start = origin(given["self"]), given["start"]
    return whole, start, start + width(piece)


def _unfinished(node: Any) -> tuple[Any, ...] | None:
    if is_call(node, restore) and sizes(node.args[1]) == (*sizes(node)[:-1], 1):
        return node.args[:6]
    for found in matches((aten.add, "sums", "bias"), node):
        sums, bias = found["sums"], found["bias"]
        is_bias = is_float(bias) and sizes(bias) == sizes(node)[-1:]
        if is_bias and is_rows(sums) and sizes(sums) == sizes(node):
            return sums, None, None, None, None, bias
    return None


def is_unfinished(node: fx.Node) -> bool:
    """Whether applying its scales or its bias would take a pass of its own."""
    return _unfinished(column_range(node)[0]) is not None


def emit_matmul_output(before: fx.Node, node: fx.Node) -> fx.Node:
    whole, start, stop = column_range(node)
    parts = _unfinished(whole)
    if parts is None:
        return emit(before, MatmulOutput, origin(node))
    matmul = emit(before, MatmulOutput, *parts)
    return matmul if whole is origin(node) else emit(before, columns, matmul, start, stop)


def rounding_of(node: fx.Node) -> Any:
    """The node that rounds `node` for an 8-bit matmul, if there is one."""
    return next((reader for reader in node.users if is_call(reader, round_rows)), None)
