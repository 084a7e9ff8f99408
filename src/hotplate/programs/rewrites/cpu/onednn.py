"""On x86, convolutions go straight to oneDNN.

Left to itself torch sends small ones to a slow kernel, and lays weights out anew on every call.
"""

from typing import Any

import torch
from torch import fx

from hotplate.programs.convolution.direct import NO_EPILOGUE, UNPADDED, has_onednn
from hotplate.programs.convolution.operator import CONVOLVE
from hotplate.programs.guards import written
from hotplate.programs.interface import Packing
from hotplate.programs.rewrites.patterns import emit, is_channels_last, sizes, value
from hotplate.torch_private import Sizes, bound_arguments, onednn, size_expression

aten = torch.ops.aten


def rewrite(graph: fx.Graph, symbols: Sizes) -> list[Packing]:
    """Send convolutions to oneDNN. Return the weights that may be packed for it."""
    positions = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    packings = []
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        given, output = bound_arguments(node), node.meta["val"]
        image = given["input"].meta["val"]
        is_video = image.ndim == 5 and size_expression(output.stride(4)) == 1
        is_usable = (is_video or is_channels_last(image)) and has_onednn(output.dtype)
        if given["transposed"] or not is_usable:
            continue
        padding, stride, dilation = (
            for_each_side(given[name], image) for name in ("padding", "stride", "dilation")
        )
        geometry = padding, stride, dilation, given["groups"]
        weight = given["weight"]
        if is_video:
            operands = given["input"], weight, given["bias"]
            in_channels_last(node, onednn.convolution, *operands, *geometry, *NO_EPILOGUE)
        else:
            _replace(node, onednn.convolution, given["input"], weight, given["bias"], *geometry)
        if weight in positions and len(weight.users) == 1:
            shape = written(symbols, list(map(size_expression, image.shape)))
            packings.append(Packing(positions[weight], *geometry, shape))
    for node in graph.find_nodes(op="call_function", target=CONVOLVE):
        given = bound_arguments(node)
        if (weight := given["shortcut"]) in positions and len(weight.users) == 1:
            shape = written(symbols, list(sizes(given["residual"])))
            padding, stride, dilation = map(list, UNPADDED)
            packings.append(Packing(positions[weight], padding, stride, dilation, 1, shape))
    return packings


def for_each_side(given: Any, image: torch.Tensor) -> list[int]:
    return list(given) * ((image.ndim - 2) // len(given))


def in_channels_last(node: fx.Node, convolution: Any, x: fx.Node, *rest: Any) -> None:
    """Convolve between two copies, which the compiler merges with the work around them."""
    layout = torch.channels_last if value(x).ndim == 4 else torch.channels_last_3d
    turned = emit(node, aten.clone.default, x, like=_laid_out(value(x), layout))
    turned.kwargs = {"memory_format": layout}
    result = emit(node, convolution, turned, *rest, like=_laid_out(value(node), layout))
    node.target, node.args = aten.clone.default, (result,)
    node.kwargs = {"memory_format": torch.contiguous_format}


def _laid_out(fake: torch.Tensor, layout: torch.memory_format) -> torch.Tensor:
    return torch.empty_like(fake, memory_format=layout)


def _replace(node: fx.Node, target: Any, *args: Any) -> None:
    node.target, node.args, node.kwargs = target, (*args, *NO_EPILOGUE), {}
