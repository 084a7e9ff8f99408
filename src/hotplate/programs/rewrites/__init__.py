"""Passes over a traced graph. They match operations, so every family gains.

This module applies those that need no trial, and `candidates` lists those that do.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from hotplate.programs.job import Inputs
from hotplate.programs.rewrites.attention import KeepingAttention
from hotplate.programs.rewrites.cpu import onednn
from hotplate.programs.rewrites.cpu.gelu import gelu
from hotplate.programs.rewrites.cpu.group_norm import KeepingTokensInRows, group_norm
from hotplate.programs.rewrites.cpu.upsampling import take_folded_weights
from hotplate.programs.rewrites.cuda.integers import pad_integer_products
from hotplate.programs.rewrites.upsampling import (
    FindingUpsamplers,
    convolve_doubled,
    convolve_folded,
)
from hotplate.torch_private import Sizes

# Here rewritten graphs are built beside the plain one, and the device decides which is kept.
AUTOTUNED_DEVICES = {"cuda"}


def autotunes(device: torch.device) -> bool:
    return device.type in AUTOTUNED_DEVICES


def _is_tuned_cpu(device: torch.device) -> bool:
    return device.type == "cpu" and not autotunes(device)


@contextlib.contextmanager
def recognizing(device: torch.device) -> Iterator[None]:
    """Around a trace: catches functions that would be hard to find once they are taken apart."""
    modes: list[Any] = []
    if autotunes(device):
        modes = [KeepingAttention(), FindingUpsamplers(convolve_doubled)]
    elif _is_tuned_cpu(device):
        modes = [KeepingTokensInRows(), FindingUpsamplers(convolve_folded)]
    with contextlib.ExitStack() as stack:
        for mode in modes:
            stack.enter_context(mode)
        yield


def replacements(device: torch.device) -> dict[Any, Callable[..., Any]]:
    """Operations to trace as other code. That code returns NotImplemented to decline."""
    aten = torch.ops.aten
    on_cpu: dict[Any, Any] = {aten.native_group_norm.default: group_norm, aten.gelu.default: gelu}
    return on_cpu if _is_tuned_cpu(device) else {}


def rewrite(
    module: fx.GraphModule, inputs: Inputs, symbols: Sizes
) -> tuple[Inputs, dict[str, Any]]:
    """Apply what needs no trial, in place. Return the new inputs, and how to prepare weights."""
    # A write to a view has no users either, and is kept because it is marked as impure.
    module.graph.eliminate_dead_code()
    _divide_by_floats(module.graph)
    if inputs.device.type == "cuda":
        pad_integer_products(module.graph)
    if not _is_tuned_cpu(inputs.device):
        return inputs, {"foldings": [], "packings": []}
    foldings, inputs = take_folded_weights(module.graph, inputs)
    packings = onednn.rewrite(module.graph, symbols)
    module.graph.eliminate_dead_code()
    return inputs, {"foldings": foldings, "packings": packings}


def _divide_by_floats(graph: fx.Graph) -> None:
    """Some of a UNet's ResNets divide by 1 and others by 1.0, which would cost a build."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.div.Tensor):
        if type(node.args[1]) is int:
            node.update_arg(1, float(node.args[1]))
