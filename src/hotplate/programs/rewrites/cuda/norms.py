"""A layer or RMS norm, with the residual before it and the modulation and rounding after it."""

import operator
from typing import Any, NamedTuple

from torch import fx

from hotplate.programs.kernels.norm import Norm, Residual, normalize
from hotplate.programs.kernels.operands import WIDEST_ROW
from hotplate.programs.rewrites.cuda.draft import Draft
from hotplate.programs.rewrites.cuda.matmuls import emit_matmul_output, is_unfinished, rounding_of
from hotplate.programs.rewrites.patterns import (
    aten,
    emit,
    is_float,
    is_last,
    is_rows,
    last_copy,
    matches,
    origin,
    other_operand,
    replace,
    sizes,
    value,
    width,
)
from hotplate.torch_private import FUSED_RMS_NORM

_MEAN_SQUARE = (aten.mean, (aten.pow, "x", 2), ["dim"], True)
_SPELT_OUT = (aten.mul, "x", (aten.rsqrt, (aten.add, _MEAN_SQUARE, "eps")))
_RMS = (operator.getitem, (FUSED_RMS_NORM, "x", [...], "weight", "eps"), 0)
_LAYER = (operator.getitem, (aten.native_layer_norm, "x", [...], "weight", "bias", "eps"), 0)


class Normalised(NamedTuple):
    """The input and settings of a layer or RMS norm in the graph."""

    x: fx.Node
    centred: bool
    eps: float
    weight: Any
    bias: Any


def normalised(node: Any) -> Normalised | None:
    """What `node` normalises over the last dimension, if it does."""
    for pattern in (_LAYER, _RMS, _SPELT_OUT):
        for found in matches(pattern, node):
            x, eps = found["x"], found["eps"]
            if is_float(x) and isinstance(eps, float) and is_last(found.get("dim", -1), x):
                return Normalised(x, pattern is _LAYER, eps, found.get("weight"), found.get("bias"))
    return None


def fuse_norms(draft: Draft) -> bool:
    fired = False
    for node in list(draft.graph.nodes):
        is_usable = is_rows(node) and origin(node) is node and width(node) <= WIDEST_ROW
        if is_usable and (norm := normalised(node)):
            _fuse(node, norm)
            fired = True
    return fired


def _fuse(node: fx.Node, norm: Normalised) -> None:
    end, modulation = _modulation(node, norm)
    rounding = rounding_of(end)
    x, residual, total = norm.x, None, None
    if added := _residual(norm.x):
        x, branch, gate = added
        total = last_copy(norm.x)
        residual = emit(end, Residual, emit_matmul_output(end, branch), gate, value(total).dtype)
    # A LoRA, or a layer that stays in float, reads the values beside their codes.
    dtype = value(end).dtype if set(end.users) != {rounding} else None
    settings = emit(end, Norm, norm.centred, norm.eps, *modulation)
    fused = emit(end, normalize, x, residual, settings, dtype, rounding and rounding.args[1])
    if total:
        # Whatever reads the sum before the kernel, such as the modulation, keeps its own.
        kept = emit(end, operator.getitem, fused, 0, like=total)
        total.replace_all_uses_with(kept, lambda reader: reader > kept)
    if rounding:
        replace(rounding, operator.getitem, fused, 2)
    replace(end, operator.getitem, fused, 1)


def _broadcasts(operand: Any, rows: fx.Node) -> bool:
    return is_float(operand) and value(operand).ndim <= 3 and width(operand) == width(rows)


def _modulation(node: fx.Node, norm: Normalised) -> tuple[fx.Node, tuple[Any, ...]]:
    """Follow the norm's result. Return where that ends, and the rest of `Norm`'s fields."""
    weight, gain, base, shift = norm.weight, None, 0.0, None
    reader, operand = other_operand(node, aten.mul)
    if weight is None and norm.bias is None and reader and sizes(operand) == (width(node),):
        node, weight = reader, operand
        reader, operand = other_operand(node, aten.mul)
    if _broadcasts(operand, node):
        node, gain = reader, operand
        for found in matches((aten.add, "gain", 1), gain):
            if _broadcasts(found["gain"], node):
                gain, base = found["gain"], 1.0
    reader, operand = other_operand(node, aten.add)
    if _broadcasts(operand, node):
        node, shift = reader, operand
    return last_copy(node), (weight, norm.bias, gain, base, shift)


def _residual(total: fx.Node) -> tuple[Any, Any, Any] | None:
    """Read `total` as `x + gate * branch`, so that the branch is a matmul if any term is."""
    readings = [
        (found["x"], found["branch"], found.get("gate"))
        for term in ((aten.mul, "gate", "branch"), "branch")
        for found in matches((aten.add, "x", term), total)
        if all(
            is_rows(found[name]) and sizes(found[name]) == sizes(total) for name in ("x", "branch")
        )
        and ("gate" not in found or _broadcasts(found["gate"], total))
    ]
    return max(readings, key=lambda reading: is_unfinished(reading[1]), default=None)
