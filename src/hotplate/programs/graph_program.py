"""Graph programs: a CPU graph with nothing worth fusing becomes a script, and needs no compiler."""

import ast
import copy
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from hotplate.programs import operators, script
from hotplate.torch_private import (
    UNTRACKED_VIEW,
    OpOverload,
    size_expression,
    writes_in_place,
)

aten = torch.ops.aten

_LIBRARY_CALLS = {
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.convolution.default,
}
# One of these alone takes the same single pass over memory as a compiled loop.
_SINGLE_PASSES = {
    aten.add.Tensor,
    aten.addcmul.default,
    aten.sub.Tensor,
    aten.mul.Tensor,
    aten.div.Tensor,
    aten.clone.default,
    aten.cat.default,
    aten.constant_pad_nd.default,
}
_MAX_SINGLE_PASSES = 2
_MAX_TINY_OPERATIONS = 4


def script_for(graph: fx.Graph) -> str:
    """Return a script that runs `graph` as it is, or "" if compiling would make it faster."""
    if any(node.op == "get_attr" or writes_in_place(node) for node in graph.nodes):
        return ""
    graph = copy.deepcopy(graph)
    _drop_identities(graph)
    work = [node for node in graph.nodes if not _is_free(node) and not _is_library_call(node)]
    passes = [node for node in work if not _is_tiny(node)]
    if len(passes) > _MAX_SINGLE_PASSES or len(work) - len(passes) > _MAX_TINY_OPERATIONS:
        return ""
    for node in passes:
        sources = (source for given in node.all_input_nodes for source in _viewed(given))
        if node.target not in _SINGLE_PASSES or any(source in passes for source in sources):
            return ""
    try:
        return script.text_of(_statements(graph))
    except script.NotAScript:
        return ""


def _statements(graph: fx.Graph) -> list[ast.stmt]:
    match ast.parse(graph.python_code("self").src).body:
        case [ast.FunctionDef(args=ast.arguments(args=[_, *inputs]), body=body)]:
            names = ", ".join(each.arg for each in inputs)
            return ast.parse(f"[{names}] = args; args.clear()").body + body
    raise script.NotAScript("the graph needs more than a function")


def _drop_identities(graph: fx.Graph) -> None:
    """Remove the likes of `x / 1`, and of the copy that dropout leaves."""
    for node in list(graph.nodes):
        is_by_one = node.target in (aten.div.Tensor, aten.mul.Tensor) and node.args[1] == 1
        if not (is_by_one or node.target is aten.clone.default):
            continue
        source = node.args[0]
        # Otherwise a result might come to share its memory with an input, or with another result.
        is_private = all(
            each.op != "placeholder" and len(_tensor_users(each)) == 1 for each in _viewed(source)
        )
        if is_private and _form(source) == _form(node):
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _form(node: fx.Node) -> object:
    if (value := node.meta.get("val")) is None:  # a rewrite has added it, so it equals no other
        return node
    return value.dtype, *map(size_expression, (*value.shape, *value.stride()))


def _tensor_users(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if not _is_arithmetic(user)]


def _viewed(node: Any) -> Iterator[fx.Node]:
    """Yield `node`, and each node of which it is a view."""
    yield node
    if _is_view(node):
        yield from _viewed(node.args[0])


def _is_free(node: fx.Node) -> bool:
    return node.op != "call_function" or _is_view(node) or _is_arithmetic(node)


def _is_arithmetic(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | int | float)


def _is_view(node: fx.Node) -> bool:
    if node.target in (operator.getitem, UNTRACKED_VIEW.default):
        return True
    # `as_strided` would trust that eager code lays its results out as the trace did.
    is_view = isinstance(node.target, OpOverload) and node.target.is_view
    return is_view and node.target is not aten.as_strided.default


def _is_library_call(node: fx.Node) -> bool:
    if not isinstance(target := node.target, OpOverload):
        return False
    is_known = target in _LIBRARY_CALLS or operators.implementation_of(target) is not None
    return is_known or target.namespace == "mkldnn" or "scaled_dot_product" in target.name()


def _is_tiny(node: fx.Node) -> bool:
    """Whether it works on a vector for each image, such as a time embedding."""
    if not isinstance(node.target, OpOverload) or torch.Tag.pointwise not in node.target.tags:
        return False
    if not isinstance(value := node.meta.get("val"), torch.Tensor):
        return False
    return value.ndim <= 2 and len(getattr(size_expression(value.numel()), "free_symbols", ())) <= 1
