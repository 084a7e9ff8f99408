"""On x86, convolutions and matmuls go straight to oneDNN.

Left to itself torch sends small convolutions to a slow kernel, lays a convolution's weights out
anew on every call, and gives float32 matmuls to MKL, which runs at half speed on AMD processors.
"""

import platform
from typing import Any

import torch
from torch import fx

from hotplate.programs.guards import written
from hotplate.programs.interface import Packing
from hotplate.programs.rewrites.patterns import is_channels_last
from hotplate.torch_private import Sizes, bound_arguments, onednn, size_expression

aten = torch.ops.aten
_NO_EPILOGUE: tuple[Any, ...] = ("none", [], "")


def _supports(dtype: torch.dtype) -> bool:
    is_present = bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)
    return is_present and platform.machine() in ("x86_64", "AMD64") and onednn.supports(dtype)


def rewrite(graph: fx.Graph, symbols: Sizes) -> list[Packing]:
    """Send convolutions and matmuls to oneDNN. Return the weights that may be packed for it."""
    _rewrite_linears(graph)
    return _rewrite_convolutions(graph, symbols)


def _rewrite_convolutions(graph: fx.Graph, symbols: Sizes) -> list[Packing]:
    positions = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    packings = []
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        given, output = bound_arguments(node), node.meta["val"]
        image = given["input"].meta["val"]
        is_video = image.ndim == 5 and size_expression(output.stride(4)) == 1
        is_usable = (is_video or is_channels_last(image)) and _supports(output.dtype)
        if given["transposed"] or not is_usable:
            continue
        padding, stride, dilation = (
            _for_each_side(given[name], image) for name in ("padding", "stride", "dilation")
        )
        geometry = padding, stride, dilation, given["groups"]
        weight = given["weight"]
        if is_video:
            _replace_in_video(node, given["input"], weight, given["bias"], *geometry)
        else:
            _replace(node, onednn.convolution, given["input"], weight, given["bias"], *geometry)
        if weight in positions and len(weight.users) == 1:
            shape = written(symbols, list(map(size_expression, image.shape)))
            packings.append(Packing(positions[weight], *geometry, shape))
    return packings


def _rewrite_linears(graph: fx.Graph) -> None:
    for target in (aten.addmm.default, aten.mm.default):
        for node in graph.find_nodes(op="call_function", target=target):
            *bias, rows, columns = node.args
            is_linear = not node.kwargs and all(each.meta["val"].ndim == 1 for each in bias)
            is_float32 = node.meta["val"].dtype == torch.float32
            if (
                is_linear
                and columns.target is aten.t.default
                and is_float32
                and _supports(torch.float32)
            ):
                _replace(node, onednn.linear, rows, columns.args[0], bias[0] if bias else None)


def _for_each_side(value: Any, image: torch.Tensor) -> list[int]:
    return list(value) * ((image.ndim - 2) // len(value))


def _replace_in_video(node: fx.Node, video: fx.Node, *rest: Any) -> None:
    """Convolve in channels last, between two copies that the compiler merges with other work."""
    graph, clone = node.graph, aten.clone.default
    convolution: Any = onednn.convolution
    with graph.inserting_before(node):
        turned = graph.call_function(clone, (video,), {"memory_format": torch.channels_last_3d})
        result = graph.call_function(convolution, (turned, *rest, *_NO_EPILOGUE))
    node.target, node.args = clone, (result,)
    node.kwargs = {"memory_format": torch.contiguous_format}


def _replace(node: fx.Node, target: Any, *args: Any) -> None:
    node.target, node.args, node.kwargs = target, (*args, *_NO_EPILOGUE), {}
