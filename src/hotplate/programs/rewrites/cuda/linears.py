"""Each linear layer as one node, and the inputs that layers share."""

from typing import Any

import torch
from torch import fx

from hotplate.programs.rewrites.patterns import (
    aten,
    calls,
    is_call,
    matches,
    origin,
    replace,
    sizes,
    value,
)
from hotplate.weights.eight_bit import round_rows


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    rows = x.flatten(0, -2)
    result = rows @ weight.t() if bias is None else torch.addmm(bias, rows, weight.t())
    return result.view(*x.shape[:-1], weight.shape[0])


def name_linears(graph: fx.Graph) -> None:
    for node in calls(graph, aten.addmm, aten.mm):
        if node.target not in (aten.addmm.default, aten.mm.default) or node.kwargs:
            continue
        *biases, x, columns = node.args
        if not is_call(columns, aten.t) or any(sizes(b) != sizes(node)[1:] for b in biases):
            continue
        result, readers = node, list(node.users)
        if is_call(x, aten.reshape) and len(readers) == 1 and is_call(readers[0], aten.reshape):
            unfolded, leading = sizes(x.args[0]), sizes(readers[0])[:-1]
            if leading and unfolded == (*leading, sizes(x)[1]):
                x, result = x.args[0], readers[0]
        replace(result, linear, x, columns.args[0], biases[0] if biases else None)


def name_batched_linears(graph: fx.Graph) -> None:
    """torch multiplies a strided input batch by batch. Layers that share it can share a copy."""
    sharing: dict[fx.Node, list[tuple[fx.Node, fx.Node]]] = {}
    for node in calls(graph, aten.bmm):
        for found in matches((aten.bmm, "x", (aten.expand, (aten.t, "weight"), ...)), node):
            x, weight = found["x"], found["weight"]
            if value(x).dtype == value(weight).dtype == value(node).dtype:
                sharing.setdefault(x, []).append((node, weight))
    for x, layers in sharing.items():
        for node, weight in layers if len(layers) > 1 else ():
            replace(node, linear, x, weight, None)


def identity(node: fx.Node) -> Any:
    """Equal for nodes with equal values, such as two layers' own `silu(embedding)`."""
    first = origin(node)
    is_unary = is_call(first, aten.silu, aten.relu)
    return (first.target, first.args) if is_unary else first, value(node).dtype


def round_once(graph: fx.Graph) -> None:
    first: dict[Any, fx.Node] = {}
    for node in calls(graph, round_rows):
        x, dtype, _ = node.args
        kept = first.setdefault((identity(x), dtype), node)
        if kept is not node:
            node.replace_all_uses_with(kept)
