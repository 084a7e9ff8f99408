"""Sends float32 linear layers to `hotplate::linear`, or those of few rows straight to oneDNN.

torch gives them to MKL, which lays the weight out anew in every call and lacks AVX-512 on AMD.
"""

import operator
from typing import Any

import torch
from torch import fx

from hotplate.programs.convolution.direct import NO_EPILOGUE, has_onednn
from hotplate.programs.guards import written
from hotplate.programs.interface import Matrix
from hotplate.programs.matmul.choices import strassen_pays
from hotplate.programs.matmul.linear import linear
from hotplate.programs.rewrites.cpu.widening import before_widening
from hotplate.programs.rewrites.patterns import (
    calls,
    emit,
    fixed,
    is_call,
    is_last,
    replace,
    sizes,
    value,
)
from hotplate.torch_private import UNTRACKED_VIEW, Sizes, onednn, writes_in_place

aten = torch.ops.aten
# The size of a weight from which oneDNN repays its slower call: with many rows, and with few.
_FEWEST_ELEMENTS, _FEWEST_FOR_FEW_ROWS = 256 * 256, 1024 * 1024


def rewrite(graph: fx.Graph, symbols: Sizes) -> list[Matrix]:
    """Rewrite the layers. Return the weights that may be passed in a prepared form."""
    if has_onednn(torch.float32):
        # A matmul may only take the place of later operations if nothing is written in between.
        may_fuse = not any(map(writes_in_place, graph.nodes))
        for node in calls(graph, aten.addmm, aten.mm):
            _rewrite(node, may_fuse)
        graph.eliminate_dead_code()
    positions = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    matrices = []
    for node in graph.find_nodes(op="call_function", target=linear):
        x, weight, _, _, strassen, _ = node.args
        if weight in positions and len(weight.users) == 1 and all(map(fixed, sizes(weight))):
            shape = written(symbols, list(sizes(x)))
            matrices.append(Matrix(positions[weight], shape, strassen))
    return matrices


def _rewrite(node: Any, may_fuse: bool) -> None:
    *biases, rows, columns = node.args
    if node.kwargs or value(node).dtype != torch.float32 or columns.target is not aten.t.default:
        return
    if biases and sizes(biases[0]) != sizes(node)[1:]:
        return
    bias, wide, x = biases[0] if biases else None, columns.args[0], _unflattened(rows)
    weight = before_widening(wide) if before_widening(wide).op == "placeholder" else wide
    outputs, inputs = map(fixed, sizes(weight))
    # A matrix as input has a row for each sample, which is too few for any preparation to pay.
    if outputs * inputs < (_FEWEST_FOR_FEW_ROWS if x is rows else _FEWEST_ELEMENTS):
        return
    if x is rows and value(weight).dtype == torch.float32:
        node.target, node.args = onednn.linear, (rows, weight, bias, *NO_EPILOGUE)
        return
    gating = _gating(node, x) if may_fuse else None
    strassen = x is not rows and strassen_pays(outputs, inputs)
    shape = *value(x).shape[:-1], outputs // 2 if gating else outputs
    arguments = x, weight, bias, outputs, strassen, bool(gating)
    result = emit(node, linear, *arguments, like=value(node).new_empty(shape))
    if gating:
        gating.replace_all_uses_with(result)
    else:
        replace(node, aten.flatten.using_ints, result, 0, -2)


def _unflattened(rows: Any) -> fx.Node:
    """Return the (batch, ..., width) that `rows` is a view of, or else `rows`."""
    if is_call(rows, aten.view, UNTRACKED_VIEW):
        source = sizes(rows.args[0])
        if len(source) > 2 and source[-1] == sizes(rows)[-1]:
            return rows.args[0]
    return rows


def _gating(matmul: fx.Node, x: fx.Node) -> Any:
    """Return the product of GEGLU, if nothing else reads the result of `matmul`."""
    view = _sole_user(matmul)
    if not is_call(view, aten.view, UNTRACKED_VIEW) or sizes(view)[:-1] != sizes(x)[:-1]:
        return None
    for reader in list(view.users):
        if is_call(reader, aten.sym_size) and not is_last(reader.args[1], view):
            reader.update_arg(0, x)  # or it would keep the unfused matmul alive
    split = _sole_user(view)
    if not is_call(split, aten.split) or len(split.args) != 3 or not is_last(split.args[2], view):
        return None
    halves = {each.args[1]: each for each in split.users if each.target is operator.getitem}
    if len(split.users) != 2 or halves.keys() != {0, 1} or 2 * split.args[1] != sizes(view)[-1]:
        return None
    gelu, product = _sole_user(halves[1]), _sole_user(halves[0])
    is_exact = is_call(gelu, aten.gelu) and gelu.kwargs.get("approximate", "none") == "none"
    return (
        product if is_exact and is_call(product, aten.mul) and _sole_user(gelu) is product else None
    )


def _sole_user(node: fx.Node) -> Any:
    return next(iter(node.users)) if len(node.users) == 1 else None
