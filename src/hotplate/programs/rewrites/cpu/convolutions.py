"""Turns each 3x3 convolution into `hotplate::convolve`, and fuses the work around it into that."""

from operator import getitem
from typing import Any

import torch
from torch import fx

from hotplate.programs.convolution import algorithms
from hotplate.programs.convolution.direct import has_onednn
from hotplate.programs.convolution.group_norm import FACTORS
from hotplate.programs.convolution.operator import CONVOLVE
from hotplate.programs.guards import written
from hotplate.programs.interface import Convolution
from hotplate.programs.rewrites.cpu.onednn import for_each_side, in_channels_last
from hotplate.programs.rewrites.patterns import (
    calls,
    is_call,
    is_channels_last,
    matches,
    origin,
    other_operand,
    replace,
    sizes,
    value,
)
from hotplate.torch_private import Sizes, bound_arguments, writes_in_place

aten = torch.ops.aten
_NORMALIZED = (
    aten.permute,
    (aten.addcmul, "shift", (aten.permute, "x", [0, 2, 3, 1]), "scale"),
    [0, 3, 1, 2],
)


def convolve_doubled(x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
    """What a trace records for an upsampler and its convolution."""
    result = CONVOLVE(x, weight, bias, len(weight), 1, True)
    return result if is_channels_last(x) else result.contiguous()


def rewrite(graph: fx.Graph, symbols: Sizes) -> list[Convolution]:
    """Return the weights that the caller has to pass in one of their forms."""
    for node in calls(graph, aten.convolution):
        _take_over(node)
    # Fusing moves reads past other operations, which is safe only if none of those writes.
    if not any(map(writes_in_place, graph.nodes)):
        for node in calls(graph, CONVOLVE.overloadpacket):
            _fuse(node)
    graph.eliminate_dead_code()
    positions = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    found = []
    for node in calls(graph, CONVOLVE.overloadpacket):
        given = bound_arguments(node)
        weight, x = given["weight"], given["x"]
        if weight in positions and len(weight.users) == 1:
            node.args, node.kwargs = tuple((given | {"chooses_form": False}).values()), {}
            shape = written(symbols, list(sizes(x)))
            found.append(Convolution(positions[weight], shape, given["padding"], given["doubles"]))
    return found


def _take_over(node: fx.Node) -> None:
    given = bound_arguments(node)
    x, weight, image = given["input"], value(given["weight"]), value(given["input"])
    *frame_padding, padding, other_padding = [0, *for_each_side(given["padding"], image)]
    is_plain = _is_plain(given) and not any(frame_padding) and image.ndim in (4, 5)
    if not (is_plain and weight.shape[-2:] == (3, 3) and padding == other_padding <= 1):
        return
    arguments = given["weight"], given["bias"], len(weight), padding, False
    if is_channels_last(image):
        node.target, node.args, node.kwargs = CONVOLVE, (x, *arguments), {}
    elif value(node).is_contiguous() and algorithms.usable_tiles(weight.shape, image.dtype, False):
        in_channels_last(node, CONVOLVE, x, *arguments)


def _fuse(node: fx.Node) -> None:
    """Take in a norm and SiLU before the convolution, and what is added to its result."""
    given = bound_arguments(node)
    if value(node).dtype != torch.float32 or value(node).ndim != 4:
        return
    if not given["doubles"]:
        given |= _prologue(given["x"])
    last = node
    while True:
        total, added = other_operand(last, aten.add)
        name = total and _role_of(added, node)
        if (
            not name
            or given[name] is not None
            or origin(added) is last
            or not _is_alike(total, node)
        ):
            break
        given[name], last = added, total
    replace(last, CONVOLVE, *(given | _shortcut(given["residual"])).values())


def _shortcut(residual: Any) -> dict[str, Any]:
    """Take in the 1x1 convolution that gives the residual, if there is one for this alone."""
    if not is_call(residual, aten.convolution) or len(residual.users) != 1:
        return {}
    given = bound_arguments(residual)
    x, weight = given["input"], given["weight"]
    is_pointwise = value(weight).shape[2:] == (1, 1) and not any(given["padding"])
    if not (is_pointwise and _is_plain(given) and is_channels_last(value(x))):
        return {}
    return {"residual": x, "shortcut": weight, "shortcut_bias": given["bias"]}


def _is_plain(given: dict[str, Any]) -> bool:
    is_dense = {*given["stride"], *given["dilation"], given["groups"]} == {1}
    return is_dense and not given["transposed"] and has_onednn(value(given["input"]).dtype)


def _prologue(x: fx.Node) -> dict[str, Any]:
    fused: dict[str, Any] = {}
    for found in matches((aten.silu, "x"), x):
        if _is_alike(found["x"], x):
            fused = {"x": found["x"], "activates": True}
    for found in matches(_NORMALIZED, fused.get("x", x)):
        are_factors = all(_is_factor(found[name]) for name in ("scale", "shift"))
        if are_factors and _is_alike(found["x"], x):
            return fused | found
    return fused


def _is_factor(node: fx.Node) -> bool:
    return node.target is getitem and getattr(node.args[0], "target", None) is FACTORS


def _role_of(added: fx.Node, result: fx.Node) -> str | None:
    if value(added).dtype != torch.float32:
        return None
    if sizes(added) == (*sizes(result)[:2], 1, 1):
        return "embedding"
    return "residual" if sizes(added) == sizes(result) else None


def _is_alike(node: fx.Node, other: fx.Node) -> bool:
    is_equal = (sizes(node), value(node).dtype) == (sizes(other), value(other).dtype)
    return is_equal and is_channels_last(value(node))
