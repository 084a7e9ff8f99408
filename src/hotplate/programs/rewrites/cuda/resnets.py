"""A channels-last group norm, with the bias and time embedding before it and the SiLU after it."""

import operator
from typing import Any

from torch import fx

from hotplate.programs.kernels.group_norm import GroupNorm, normalize_groups
from hotplate.programs.kernels.operands import WIDEST_ROW
from hotplate.programs.rewrites.cuda.draft import Draft
from hotplate.programs.rewrites.patterns import (
    aten,
    calls,
    emit,
    fixed,
    is_call,
    is_float,
    last_copy,
    matches,
    origin,
    replace,
    sizes,
    sole_reader,
    value,
)
from hotplate.torch_private import bound_arguments, size_expression


def fuse_group_norms(draft: Draft) -> bool:
    fired = False
    for node in calls(draft.graph, operator.getitem):
        if node.args[1] == 0 and is_call(node.args[0], aten.native_group_norm):
            fired |= _fuse(node, bound_arguments(node.args[0]))
    return fired


def _fuse(node: fx.Node, given: dict[str, Any]) -> bool:
    # On CUDA torch first copies the input into the layout that its own kernel needs.
    x, image_offset = _without_embedding(origin(given["input"]))
    if not is_float(x) or value(x).ndim < 3 or not _has_channels_last(x):
        return False
    if not 1 < fixed(sizes(x)[1]) <= WIDEST_ROW:
        return False
    end, kind = last_copy(node), "none"
    if is_call(reader := sole_reader(node), aten.silu):
        end, kind = last_copy(reader), "silu"
    channel_offset = None
    # cuDNN adds a bias in a pass of its own.
    if is_call(x, aten.convolution) and x.args[2] is not None and _leads_only_to(x, node.args[0]):
        channel_offset = x.args[2]
        x = emit(x, x.target, *x.args[:2], None, *x.args[3:], like=x)
    settings = given["group"], given["eps"], given["weight"], given["bias"], kind
    norm = emit(end, GroupNorm, *settings, channel_offset, image_offset)
    replace(end, normalize_groups, x, norm, value(end).dtype)
    return True


def _has_channels_last(x: Any) -> bool:
    """A convolution follows its input, whose layout an earlier fusion may have changed."""
    if is_call(x, aten.convolution) and is_call(origin(x.args[0]), normalize_groups):
        return True
    return bool(size_expression(value(x).stride(1)) == 1)


def _without_embedding(total: fx.Node) -> tuple[Any, Any]:
    for found in matches((aten.add, "x", "offset"), total):
        x, offset = found["x"], found["offset"]
        if is_float(x) and is_float(offset) and sizes(x) == sizes(total):
            per_channel = (sizes(x)[1], *[1] * (value(x).ndim - 2))
            if sizes(offset)[1:] == per_channel:
                return x, offset
    return total, None


def _leads_only_to(x: fx.Node, norm: Any) -> bool:
    reader = sole_reader(x)
    return reader is norm or (is_call(reader, aten.add) and sole_reader(reader) is norm)
