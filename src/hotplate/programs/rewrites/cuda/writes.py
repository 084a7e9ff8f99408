"""Replacing operations that write in place by ones that do not."""

import operator
from typing import Any

import torch
from torch import fx

from hotplate.programs.failures import Uncompilable
from hotplate.programs.rewrites.patterns import (
    END,
    aten,
    calls,
    emit,
    is_call,
    is_last,
    sizes,
    value,
    width,
)
from hotplate.torch_private import UNTRACKED_VIEW, bound_arguments, writes_in_place


def interleave(even: torch.Tensor, odd: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.stack([even, odd], -1).flatten(-2).to(dtype)


def remove_writes(graph: fx.Graph) -> None:
    for node in calls(graph, aten.empty_like, aten.empty, aten.new_empty):
        _replace_interleaving(node)
    for node in filter(writes_in_place, graph.nodes):
        name, overload = node.target.__name__.split(".")
        pure = getattr(getattr(aten, name.removesuffix("_"), None), overload, None)
        target, *others = node.all_input_nodes
        dtype = value(node).dtype
        promoted = {torch.promote_types(getattr(value(o), "dtype", dtype), dtype) for o in others}
        is_simple = name.endswith("_") and pure and torch.Tag.pointwise in pure.tags
        if not (is_simple and _is_private(target) and promoted <= {dtype}):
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
