"""Computes a block of 16-bit floats in float32, on a CPU where that is faster.

The graph becomes the one that a float32 model has, between casts of its inputs and its outputs. So
every later rewrite applies to it, and weights stay in 16 bits.
"""

import dataclasses
import math
from typing import Any

import torch
from torch import fx

from hotplate.programs.convolution.operator import CONVOLVE
from hotplate.programs.job import Inputs
from hotplate.programs.matmul.choices import NARROW_FLOATS, computes_in_float32
from hotplate.programs.rewrites.patterns import calls, emit, is_call, value
from hotplate.torch_private import (
    CAST,
    FUSED_ATTENTION,
    OpOverload,
    tree_leaves,
    tree_map_only,
    writes_in_place,
)

aten = torch.ops.aten
_CONVOLUTIONS = aten.convolution, CONVOLVE.overloadpacket
_MATMULS = aten.mm, aten.addmm, aten.bmm, aten.baddbmm, *_CONVOLUTIONS, *FUSED_ATTENTION
_SOURCES = ("placeholder", "get_attr")
# A block with no weight this large spends its time on calls, to which the casts would add.
_FEWEST_ELEMENTS = 128 * 128


def widen(graph: fx.Graph, inputs: Inputs) -> tuple[list[int], Inputs]:
    """Rewrite `graph` if its matmuls are in a slow format. Return the weights to pass in float32.

    Those are the convolutions', so that the passes after this one can derive forms from them.
    """
    if all(math.prod(weight.shape) < _FEWEST_ELEMENTS for weight in inputs.weights):
        return [], inputs
    dtypes = {dtype for node in calls(graph, *_MATMULS) for dtype in _narrow_dtypes(node)}
    convolves = any(map(_has_3x3_kernel, calls(graph, *_CONVOLUTIONS)))
    is_slow = any(computes_in_float32(dtype, convolves) for dtype in dtypes)
    if not is_slow or any(map(_needs_its_dtype, graph.nodes)):
        return [], inputs
    forms, positions = list(inputs.weights), []
    for position, node in enumerate(graph.find_nodes(op="placeholder")[: len(forms)]):
        is_kernel = len(forms[position].shape) > 3 and _narrow_dtypes(node)
        if is_kernel and node.users and graph.output_node() not in node.users:
            node.meta["val"] = _wide_tensor(value(node))
            forms[position] = forms[position]._replace(dtype=torch.float32)
            positions.append(position)
    _widen_operations(graph)
    if not any(map(writes_in_place, graph.nodes)):
        _drop_idle_casts(graph)
    return positions, dataclasses.replace(inputs, weights=forms)


def _widen_operations(graph: fx.Graph) -> None:
    output = graph.output_node()
    results = {node: value(node) for node in output.all_input_nodes if _narrow_dtypes(node)}
    for node in list(graph.nodes):
        if node.op == "call_function":
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), _wide_dtype)
            if _narrow_dtypes(node):
                node.meta["val"] = tree_map_only(torch.Tensor, _wide_tensor, value(node))
        elif node.op in _SOURCES and _narrow_dtypes(node) and (readers := {*node.users} - {output}):
            cast = _cast(min(readers), node, _wide_tensor(value(node)))
            for reader in readers:
                reader.replace_input_with(node, cast)
    for node, narrow in results.items():
        if node.op not in _SOURCES:
            output.replace_input_with(node, _cast(output, node, narrow))


def _drop_idle_casts(graph: fx.Graph) -> None:
    """Remove the casts that are now from float32 to float32."""
    for node in calls(graph, CAST):
        is_idle = dict(node.kwargs) == {"dtype": value(node.args[0]).dtype}
        if is_idle and graph.output_node() not in node.users:
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def before_widening(node: fx.Node) -> fx.Node:
    """Return the float that `node` is an exact float32 copy of, or else `node` itself."""
    while is_call(node, CAST, aten.to) and value(node).dtype == torch.float32:
        source: Any = node.args[0]
        is_exact = value(source).dtype in (*NARROW_FLOATS, torch.float32)
        if not is_exact or value(source).device != value(node).device:
            break
        node = source
    return node


def _narrow_dtypes(node: fx.Node) -> set[torch.dtype]:
    dtypes = {each.dtype for each in tree_leaves(value(node)) if isinstance(each, torch.Tensor)}
    return dtypes.intersection(NARROW_FLOATS)


def _has_3x3_kernel(convolution: fx.Node) -> bool:
    return tuple(value(convolution.args[1]).shape[2:][-2:]) == (3, 3)


def _needs_its_dtype(node: fx.Node) -> bool:
    """Whether `node` reads the bits of a 16-bit float, or is another library's operation."""
    if node.op != "call_function" or not any(map(_narrow_dtypes, (node, *node.all_input_nodes))):
        return False
    if isinstance(node.target, OpOverload):
        return node.target is aten.view.dtype or node.target.namespace not in ("aten", "hotplate")
    return getattr(node.target, "__name__", "") != "getitem"


def _wide_dtype(argument: Any) -> Any:
    is_narrow = isinstance(argument, torch.dtype) and argument in NARROW_FLOATS
    return torch.float32 if is_narrow else argument


def _wide_tensor(fake: torch.Tensor) -> torch.Tensor:
    if fake.dtype not in NARROW_FLOATS:
        return fake
    return fake.new_empty_strided(fake.shape, fake.stride(), dtype=torch.float32)


def _cast(before: fx.Node, source: fx.Node, result: torch.Tensor) -> fx.Node:
    """Patterns see through `CAST` but not through this, and so never reach the 16-bit value."""
    return emit(before, aten.to.dtype, source, result.dtype, like=result)
