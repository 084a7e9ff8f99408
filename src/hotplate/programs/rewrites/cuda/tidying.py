"""Bringing a traced graph into the form that the passes count on.

Afterwards no operation writes in place, and none depends on the strides of its input or asks an
intermediate for its size. So a pass may replace any node by one that has the same values.
"""

import functools
import operator
from typing import Any

import torch
from torch import fx

from hotplate.programs.failures import Uncompilable
from hotplate.programs.rewrites.cuda.linears import name_batched_linears, name_linears, round_once
from hotplate.programs.rewrites.cuda.writes import remove_writes
from hotplate.programs.rewrites.patterns import (
    aten,
    calls,
    emit,
    is_call,
    sizes,
    value,
)
from hotplate.torch_private import UNTRACKED_VIEW, bound_arguments, size_expression

_ARITHMETIC = {"Add": operator.add, "Mul": operator.mul, "FloorDiv": operator.floordiv}


def tidy(graph: fx.Graph) -> None:
    """Raise Uncompilable if the graph cannot be brought into that form."""
    _take_sizes_from_inputs(graph)
    graph.eliminate_dead_code()
    remove_writes(graph)
    _free_layouts(graph)
    name_linears(graph)
    name_batched_linears(graph)
    round_once(graph)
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
