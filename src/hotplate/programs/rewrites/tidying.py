"""Bringing a traced graph into the form that the passes count on.

Afterwards no operation writes in place, and none depends on the strides of its input or asks an
intermediate for its size. So a pass may replace any node by one that has the same values.
"""

import functools
import operator
from typing import Any

import torch
from torch import fx

from hotplate.programs.arguments import Uncompilable
from hotplate.programs.rewrites.patterns import (
    aten,
    calls,
    emit,
    is_call,
    is_last,
    matches,
    origin,
    replace,
    sizes,
    value,
    width,
)
from hotplate.torch_private import UNTRACKED_VIEW, bound_arguments, size_expression, writes_in_place
from hotplate.weights.eight_bit import round_rows

END = 2**63 - 1
_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}


def tidy(graph: fx.Graph) -> None:
    """Raise Uncompilable if the graph cannot be brought into that form."""
    _take_sizes_from_inputs(graph)
    graph.eliminate_dead_code()
    _remove_writes(graph)
    _free_layouts(graph)
    _name_linears(graph)
    _name_batched_linears(graph)
    _round_once(graph)
    graph.eliminate_dead_code()


def _take_sizes_from_inputs(graph: fx.Graph) -> None:
    """A question about its size would keep a replaced tensor alive."""
    places: dict[Any, tuple[fx.Node, int]] = {}
    for node in graph.find_nodes(op="placeholder"):
        for dim, size in enumerate(sizes(node)):
            places.setdefault(size, (node, dim))

    def spell(size: Any, before: fx.Node) -> Any:
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size in places:
            return emit(before, aten.sym_size.int, *places[size])
        if size.is_Pow and size.exp.is_Integer and size.exp > 0:
            function, terms = operator.mul, [size.base] * int(size.exp)
        else:
            function, terms = _ARITHMETIC[type(size).__name__], size.args
        spelt = [spell(term, before) for term in terms]
        return functools.reduce(functools.partial(emit, before, function), spelt)

    for node in calls(graph, aten.sym_size, aten.sym_numel, aten.sym_stride):
        try:
            _substitute(node, spell(size_expression(value(node)), node))
        except KeyError:
            if is_call(node, aten.sym_stride):
                raise Uncompilable("it depends on strides") from None


def _substitute(old: fx.Node, new: Any) -> None:
    for user in list(old.users):
        given: Any = fx.node.map_arg((user.args, user.kwargs), lambda n: new if n is old else n)
        user.args, user.kwargs = given


# Writes


def interleave(even: torch.Tensor, odd: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.stack([even, odd], -1).flatten(-2).to(dtype)


def _remove_writes(graph: fx.Graph) -> None:
    for node in calls(graph, aten.empty_like, aten.empty, aten.new_empty):
        _replace_interleaving(node)
    for node in filter(writes_in_place, graph.nodes):
        name, overload = node.target.__name__.split(".")
        pure = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
        target, *others = node.all_input_nodes
        dtypes = {getattr(value(other), "dtype", value(node).dtype) for other in others}
        is_simple = name.endswith("_") and pure and torch.Tag.pointwise in pure.tags
        if not (is_simple and _is_private(target) and dtypes <= {value(node).dtype}):
            raise Uncompilable("it writes into a tensor that has other readers")
        node.target = pure


def _is_private(node: Any) -> bool:
    """Whether only its one reader can see the node's memory."""
    if node.op != "call_function" or len(node.users) > 1:
        return False
    is_alias = getattr(node.target, "is_view", False) or is_call(node, UNTRACKED_VIEW)
    if is_alias or node.target is operator.getitem:
        source = node.args[0]
        return _is_private(source) if is_alias or getattr(source.target, "is_view", False) else True
    return True


def _replace_interleaving(out: fx.Node) -> None:
    """`out[..., 0::2] = even; out[..., 1::2] = odd`."""
    writes: dict[Any, Any] = {}
    for half in out.users:
        if is_call(half, aten.slice) and len(half.users) == 1:
            given, (write,) = bound_arguments(half), half.users
            is_half = is_last(given["dim"], out) and given["step"] == 2 and given["end"] == END
            is_filled = is_call(write, aten.copy_) and write.args[0] is half and not write.users
            if is_half and is_filled and sizes(write.args[1]) == sizes(half):  # type: ignore[arg-type]
                writes[given["start"]] = write
    if writes.keys() != {0, 1} or not width(out) or width(out) % 2:
        return
    halves, last = [write.args[0] for write in writes.values()], max(writes.values())
    if all(user in halves or user > last for user in out.users):
        even, odd = writes[0].args[1], writes[1].args[1]
        joined = emit(last, interleave, even, odd, value(out).dtype, like=out)
        for node in (*writes.values(), *halves):
            out.graph.erase_node(node)
        out.replace_all_uses_with(joined)


# Layouts


def laid_out(x: torch.Tensor, order: list[int]) -> torch.Tensor:
    """`x` dense, with its dimensions in this order in memory."""
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def _free_layouts(graph: fx.Graph) -> None:
    for node in calls(graph, aten.view, UNTRACKED_VIEW):
        if node.target is not aten.view.dtype:
            node.target = aten.reshape.default
    for node in calls(graph, aten.as_strided):
        if bound_arguments(node)["storage_offset"] or not _keep_layout(node, node.args[0]):
            raise Uncompilable("it depends on strides")
    # The model's own code goes on with the outputs, and may `view` them.
    for output in graph.find_nodes(op="output"):
        for result in output.all_input_nodes:
            _keep_layout(output, result)


def _keep_layout(reader: fx.Node, node: fx.Node) -> bool:
    shape, strides = sizes(node), list(map(size_expression, value(node).stride()))
    order: list[int] = [dim for dim, size in enumerate(shape) if size == 1]
    step = 1
    while len(order) < len(shape):
        fitting = [d for d in range(len(shape)) if d not in order and _equal(strides[d], step)]
        if not fitting:
            return False
        order.insert(0, fitting[0])
        step = step * shape[fitting[0]]
    reader.replace_input_with(node, emit(reader, laid_out, node, order, like=node))
    return True


def _equal(first: Any, second: Any) -> bool:
    difference = first - second
    return (difference if isinstance(difference, int) else difference.expand()) == 0


# Products


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    rows = x.flatten(0, -2)
    result = rows @ weight.t() if bias is None else torch.addmm(bias, rows, weight.t())
    return result.view(*x.shape[:-1], weight.shape[0])


def _name_linears(graph: fx.Graph) -> None:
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


def _name_batched_linears(graph: fx.Graph) -> None:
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


def _round_once(graph: fx.Graph) -> None:
    first: dict[Any, fx.Node] = {}
    for node in calls(graph, round_rows):
        x, dtype, _ = node.args
        kept = first.setdefault((identity(x), dtype), node)
        if kept is not node:
            node.replace_all_uses_with(kept)
