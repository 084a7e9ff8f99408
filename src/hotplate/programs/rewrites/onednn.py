"""On x86, convolutions and products go straight to oneDNN.

Left to itself torch sends small convolutions to a slow kernel, lays a convolution's weights out
anew on every call, and gives float32 products to MKL, which runs at half speed on AMD processors.
"""

import platform
from typing import Any

import torch
from torch import fx

from hotplate.programs.rewrites.layouts import is_channels_last
from hotplate.torch_private import bound_arguments, onednn, version

aten = torch.ops.aten
# A weight's position among the inputs, then the padding, stride, dilation and groups.
Packing = list[Any]
_NO_EPILOGUE: tuple[Any, ...] = ("none", [], "")
_PACKED = "_hotplate_packed"


def _supports(dtype: torch.dtype) -> bool:
    is_present = bool(torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled)
    return is_present and platform.machine() in ("x86_64", "AMD64") and onednn.supports(dtype)


def rewrite(graph: fx.Graph) -> list[Packing]:
    positions = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    packings = []
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        given, output = bound_arguments(node), node.meta["val"]
        image = given["input"].meta["val"]
        if given["transposed"] or not is_channels_last(image) or not _supports(output.dtype):
            continue
        geometry = [_pair(given[name]) for name in ("padding", "stride", "dilation")] + [
            given["groups"]
        ]
        weight = given["weight"]
        _replace(node, onednn.convolution, given["input"], weight, given["bias"], *geometry)
        if weight in positions and len(weight.users) == 1:
            packings.append([positions[weight], *geometry])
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
    return packings


def _pair(value: Any) -> list[int]:
    return list(value) * (2 // len(value))


def _replace(node: fx.Node, target: Any, *args: Any) -> None:
    node.target, node.args, node.kwargs = target, (*args, *_NO_EPILOGUE), {}


def packed(weight: torch.Tensor, geometry: list[Any], prepare: Any = None) -> torch.Tensor:
    """`weight` in oneDNN's own layout. It gives the same bits, and lives as long as `weight`."""
    cache = vars(weight)
    state = weight.data_ptr(), version(weight), prepare  # a hook may edit it in mid-pass
    if _PACKED not in cache or cache[_PACKED][0] != state:
        data = weight.detach()  # kept, so that its address is not used again
        cache[_PACKED] = (
            state,
            data,
            onednn.pack_convolution(prepare(data) if prepare else data, *geometry),
        )
    return cache[_PACKED][2]
