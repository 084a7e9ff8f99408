"""Reading and editing a graph in which nothing is written in place. No question adds a guard.

A pattern is `(operation, *patterns)`, a list of patterns, a name that captures what stands there,
`{name: pattern}` for both, `...` for anything, or a constant. Matching sees through copies and
casts between floats, which a kernel that computes in float32 has no need of.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from hotplate.torch_private import CAST, size_expression

aten = torch.ops.aten
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
END = 2**63 - 1  # where a slice stops that is open at its end
Found = dict[str, Any]

# Values


def value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else None


def is_float(node: Any) -> bool:
    return isinstance(value(node), torch.Tensor) and value(node).dtype in FLOATS


def sizes(node: fx.Node) -> tuple[Any, ...]:
    return tuple(map(size_expression, value(node).shape))


def fixed(size: Any) -> int:
    """A size as a number, or 0 if it is dynamic."""
    return int(size) if isinstance(size, int) or size.is_Integer else 0


def width(node: fx.Node) -> int:
    return fixed(sizes(node)[-1]) if sizes(node) else 0


def is_rows(node: Any) -> bool:
    """Whether kernels can take it as (batch, tokens, width)."""
    return is_float(node) and value(node).ndim == 3 and width(node) > 1


def is_last(dim: Any, node: fx.Node) -> bool:
    return dim in (-1, value(node).ndim - 1)


def is_channels_last(tensor: torch.Tensor) -> bool:
    """With one channel both layouts look alike, and libraries then choose differently."""
    if tensor.ndim != 4:
        return False
    channels, stride = size_expression(tensor.shape[1]), size_expression(tensor.stride(1))
    return channels != 1 and stride == 1


def is_autocast(tensor: torch.Tensor) -> bool:
    """A call that is recorded whole would lose the casts that autocast adds inside it."""
    kind = tensor.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


# Walking


def is_call(node: Any, *operations: Any) -> bool:
    if not isinstance(node, fx.Node) or node.op != "call_function":
        return False
    return getattr(node.target, "overloadpacket", node.target) in operations


def calls(graph: fx.Graph, *operations: Any) -> list[Any]:
    return [node for node in graph.nodes if is_call(node, *operations)]


def _is_copy(node: Any) -> bool:
    if not is_float(node) or not node.args or not is_float(source := node.args[0]):
        return False
    if is_call(node, aten.clone, aten.alias, aten.detach, CAST):
        return value(node).device == value(source).device
    if is_call(node, aten.slice, aten.reshape, aten.expand):
        return sizes(node) == sizes(source)
    return is_call(node, aten.mul, aten.div) and node.args[1] == 1 and not node.kwargs


def origin(node: Any) -> Any:
    """The first node that holds `node`'s values."""
    while _is_copy(node):
        node = node.args[0]
    return node


def last_copy(node: fx.Node) -> fx.Node:
    """The last node that holds `node`'s values before they are read."""
    while len(node.users) == 1 and _is_copy(reader := next(iter(node.users))):
        node = reader
    return node


def sole_reader(node: fx.Node) -> Any:
    readers = list(last_copy(node).users)
    return readers[0] if len(readers) == 1 else None


def other_operand(node: fx.Node, operation: Any) -> tuple[Any, Any]:
    """The `operation` that alone reads `node` and keeps its shape, and its other operand."""
    reader = sole_reader(node)
    for found in matches((operation, node, "other"), reader):
        if is_float(reader) and is_float(found["other"]) and sizes(reader) == sizes(node):
            return reader, found["other"]
    return None, None


# Matching


def matches(pattern: Any, thing: Any, found: Found | None = None) -> Iterator[Found]:
    """Every way in which `thing` fits `pattern`."""
    thing, found = origin(thing), found or {}
    if isinstance(pattern, str):
        if found.get(pattern, thing) == thing:
            yield found | {pattern: thing}
    elif isinstance(pattern, dict):
        ((name, inner),) = pattern.items()
        for named in matches(name, thing, found):
            yield from matches(inner, thing, named)
    elif isinstance(pattern, list):
        if isinstance(thing, list | tuple):
            yield from _match_each(pattern, thing, found)
    elif isinstance(pattern, tuple):
        operation, *operands = pattern
        if is_call(thing, operation) and not thing.kwargs:
            yield from _match_each(operands, thing.args, found)
            if operation in (aten.add, aten.mul):
                yield from _match_each(operands, thing.args[::-1], found)
    elif pattern is ... or origin(pattern) == thing:
        yield found


def _match_each(patterns: Sequence[Any], things: Sequence[Any], found: Found) -> Iterator[Found]:
    if len(patterns) != len(things):
        return
    if not patterns:
        yield found
        return
    for first in matches(patterns[0], things[0], found):
        yield from _match_each(patterns[1:], things[1:], first)


# Editing


def emit(before: fx.Node, function: Callable[..., Any], *args: Any, like: Any = None) -> fx.Node:
    """Insert a call, whose result has the shape and dtype of `like`, a node or a fake tensor."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args)
    node.meta["val"] = value(like) if isinstance(like, fx.Node) else like
    return node


def replace(old: fx.Node, function: Callable[..., Any], *args: Any) -> fx.Node:
    new = emit(old, function, *args, like=old)
    old.replace_all_uses_with(new)
    return new
