"""The way from matmuls to attention: RMS norm, rotary embedding, and joining sequences."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from hotplate.programs.kernels.heads import Part, Rotation, join_heads
from hotplate.programs.kernels.operands import WIDEST_ROW, power_of_two
from hotplate.programs.rewrites.attention import attentions
from hotplate.programs.rewrites.cuda.draft import Draft
from hotplate.programs.rewrites.cuda.matmuls import emit_matmul_output, is_unfinished
from hotplate.programs.rewrites.cuda.norms import Normalised, normalised
from hotplate.programs.rewrites.cuda.writes import interleave
from hotplate.programs.rewrites.patterns import (
    END,
    aten,
    emit,
    fixed,
    is_call,
    is_float,
    is_last,
    is_rows,
    matches,
    origin,
    sizes,
    value,
    width,
)
from hotplate.torch_private import bound_arguments

_PAIRS = {"pairs": (aten.reshape, "x", ...)}
_EVEN, _ODD = ((operator.getitem, (aten.unbind, _PAIRS, -1), index) for index in (0, 1))
_TURNED = {"turned": (aten.reshape, (aten.stack, [(aten.neg, _ODD), _EVEN], -1), ...)}
_COS, _SIN = (aten.slice, "cos", "cos_dim", 0, END, 2), (aten.slice, "sin", "sin_dim", 1, END, 2)
_COMPLEX = (aten.mul, (aten.view_as_complex, _PAIRS), "turns")
# Three ways to write one rotation: with full tables, by halves, and with complex numbers.
_FULL = (aten.add, (aten.mul, "x", "cos"), (aten.mul, _TURNED, "sin"))
_ROTATIONS = (
    _FULL,
    (
        interleave,
        (aten.sub, (aten.mul, _EVEN, _COS), (aten.mul, _ODD, _SIN)),
        (aten.add, (aten.mul, _EVEN, _SIN), (aten.mul, _ODD, _COS)),
        ...,
    ),
    (aten.reshape, {"product": (aten.view_as_real, _COMPLEX)}, ...),
)


class _Heads(NamedTuple):
    """A tensor of four dimensions, and which of 1 and 2 counts its heads."""

    node: Any
    axis: int


class _Tables(NamedTuple):
    """The cosines and sines of a rotary embedding."""

    cos: fx.Node
    sin: fx.Node
    paired: bool
    axis: int


class _Part(NamedTuple):
    """One run of tokens on its way to attention, with its norm and rotation."""

    source: fx.Node
    over: str
    norm: Normalised | None
    tables: _Tables | None


def fuse_heads(draft: Draft) -> bool:
    nodes = attentions(draft.graph)
    return any([_fuse(node, position) for node in nodes for position in range(3)])  # noqa: C419


def _fuse(attention: Any, position: int) -> bool:
    given = attention.args[position]
    if not is_float(given) or value(given).ndim != 4:
        return False
    heads, size = fixed(sizes(given)[1]), width(given)
    if not heads or size < 2 or power_of_two(heads) * power_of_two(size) > WIDEST_ROW:
        return False
    joined, joint_tables = _unrotated(_untransposed(_Heads(given, 1)))
    pieces = [joined]
    if (
        is_call(joined.node, aten.cat)
        and bound_arguments(joined.node)["dim"] % 4 == 3 - joined.axis
    ):
        pieces = [_Heads(node, joined.axis) for node in joined.node.args[0]]
    parts = [part for piece in pieces if (part := _part(piece, may_rotate=not joint_tables))]
    has_work = any(p.norm or p.tables or is_unfinished(p.source) for p in parts)
    if len(parts) < len(pieces) or not (has_work or joint_tables or len(parts) > 1):
        return False

    emitted = [_emit_part(attention, position, part, joint_tables) for part in parts]
    fused = emit(attention, join_heads, emitted, heads, value(given).dtype)
    attention.update_arg(position, emit(attention, aten.transpose.int, fused, 1, 2, like=given))
    return True


def _emit_part(before: Any, position: int, part: _Part, joint_tables: _Tables | None) -> fx.Node:
    rotation, size = None, width(before.args[position])
    if tables := joint_tables or part.tables:
        cos, sin = (emit(before, table_rows, table, tables.axis, size) for table in tables[:2])
        rotation = emit(before, Rotation, cos, sin, tables.paired, joint_tables is not None)
    eps, weight = (part.norm.eps, part.norm.weight) if part.norm else (0.0, None)
    return emit(
        before, Part, emit_matmul_output(before, part.source), part.over, eps, weight, rotation
    )


def table_rows(table: torch.Tensor, head_axis: int, size: int) -> torch.Tensor:
    """A table that broadcasts over heads as (batch or 1, tokens, head size)."""
    if table.is_complex():
        table = torch.view_as_real(table).flatten(-2)
    return table[(None,) * (4 - table.ndim)].squeeze(head_axis).expand(-1, -1, size)


def _part(piece: _Heads, may_rotate: bool) -> _Part | None:
    if value(piece.node).ndim != 4:
        return None
    piece, tables = _untransposed(piece), None
    if may_rotate:
        piece, tables = _unrotated(piece)
    if norm := _rms_norm(piece.node):
        piece = _untransposed(_Heads(norm.x, piece.axis))
    if piece.axis != 2 or not is_call(piece.node, aten.reshape):
        return None
    source = origin(piece.node.args[0])
    if not is_rows(source) or sizes(source)[:2] != sizes(piece.node)[:2]:
        return None
    if norm:
        return _Part(source, "head", norm, tables)
    if norm := _rms_norm(source):
        return _Part(norm.x, "token", norm, tables)
    return _Part(source, "none", None, tables)


def _untransposed(heads: _Heads) -> _Heads:
    node = origin(heads.node)
    swaps = is_call(node, aten.transpose) and {dim % 4 for dim in node.args[1:]} == {1, 2}
    if swaps or (is_call(node, aten.permute) and list(node.args[1]) == [0, 2, 1, 3]):
        return _untransposed(_Heads(node.args[0], 3 - heads.axis))
    return _Heads(node, heads.axis)


def _rms_norm(node: fx.Node) -> Normalised | None:
    for found in matches((aten.mul, "norm", "weight"), node):
        norm, weight = normalised(found["norm"]), found["weight"]
        is_weight = is_float(weight) and sizes(weight) == sizes(node)[-1:]
        if norm and not norm.centred and norm.weight is None and is_weight:
            return norm._replace(weight=weight) if sizes(norm.x) == sizes(node) else None
    norm = normalised(node)
    return norm if norm and not norm.centred else None


def _unrotated(heads: _Heads) -> tuple[_Heads, _Tables | None]:
    shape = sizes(heads.node)
    pairs = (*shape[:3], width(heads.node) // 2, 2)
    for pattern in _ROTATIONS:
        for found in matches(pattern, heads.node):
            cos, sin = (found.get(name) or found["turns"] for name in ("cos", "sin"))
            shapes = {"x": shape, "turned": shape, "pairs": pairs, "product": pairs}
            if (
                all(sizes(found[name]) == shapes[name] for name in shapes.keys() & found.keys())
                and is_float(found["x"])
                and _is_table(cos, heads, "turns" in found)
                and _is_table(sin, heads, "turns" in found)
                and is_last(found.get("cos_dim", -1), cos)
                and is_last(found.get("sin_dim", -1), sin)
            ):
                tables = _Tables(cos, sin, pattern is not _FULL, heads.axis)
                return _untransposed(_Heads(found["x"], heads.axis)), tables
    return heads, None


def _is_table(table: Any, heads: _Heads, is_complex: bool) -> bool:
    tensor = value(table)
    if not isinstance(tensor, torch.Tensor) or tensor.is_complex() != is_complex or tensor.ndim > 4:
        return False
    shape = (1,) * (4 - tensor.ndim) + sizes(table)
    # Taking every second element leaves a table's width open. `table_rows` settles it.
    is_wide = not width(table) or width(table) * (1 + is_complex) == width(heads.node)
    return tensor.ndim > 0 and shape[heads.axis] == 1 and is_wide
