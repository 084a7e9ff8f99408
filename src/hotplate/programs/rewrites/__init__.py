"""Passes over a traced graph. They match operations, so every model family gains.

This module applies those that always hold for a compile target. `cuda.candidates` lists those that
have to win in autotuning.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from hotplate.programs.interface import Convolution, Matrix, Packing
from hotplate.programs.job import Inputs
from hotplate.programs.rewrites.attention import KeepingAttention
from hotplate.programs.rewrites.cpu import convolutions, linears, onednn, widening
from hotplate.programs.rewrites.cpu.gelu import gelu
from hotplate.programs.rewrites.cpu.group_norm import SplittingGroupNorms
from hotplate.programs.rewrites.cuda.integers import pad_integer_matmuls
from hotplate.programs.rewrites.upsampling import (
    FindingUpsamplers,
    convolve_doubled,
)
from hotplate.torch_private import Sizes

AUTOTUNED_DEVICES = {"cuda"}


class Rewritten(NamedTuple):
    """What a graph takes after `rewrite`. `Interface` explains all but the first."""

    inputs: Inputs
    convolutions: list[Convolution]
    packings: list[Packing]
    matrices: list[Matrix]
    widenings: list[int]


def autotunes(device: torch.device) -> bool:
    """Whether rewritten candidates can be built for `device`, beside the plain program."""
    return device.type in AUTOTUNED_DEVICES


def _gets_cpu_rewrites(device: torch.device) -> bool:
    return device.type == "cpu" and not autotunes(device)


@contextlib.contextmanager
def recognizing(device: torch.device) -> Iterator[None]:
    """Around a trace, catch the functions that would be hard to find once they are taken apart."""
    modes: list[Any] = []
    if autotunes(device):
        modes = [KeepingAttention(), FindingUpsamplers(convolve_doubled)]
    elif _gets_cpu_rewrites(device):
        modes = [SplittingGroupNorms(), FindingUpsamplers(convolutions.convolve_doubled, True)]
    with contextlib.ExitStack() as stack:
        for mode in modes:
            stack.enter_context(mode)
        yield


def replacements(device: torch.device) -> dict[Any, Callable[..., Any]]:
    """Return the operations to trace as other code, which returns NotImplemented to decline."""
    aten = torch.ops.aten
    on_cpu: dict[Any, Any] = {aten.gelu.default: gelu}
    return on_cpu if _gets_cpu_rewrites(device) else {}


def rewrite(module: fx.GraphModule, inputs: Inputs, symbols: Sizes) -> Rewritten:
    """Apply, in place, the passes that need no autotuning."""
    # A write to a view has no users either, and is kept because it is marked as impure.
    module.graph.eliminate_dead_code()
    _divide_by_floats(module.graph)
    if inputs.device.type == "cuda":
        pad_integer_matmuls(module.graph)
    if not _gets_cpu_rewrites(inputs.device):
        return Rewritten(inputs, [], [], [], [])
    widenings, inputs = widening.widen(module.graph, inputs)
    found = convolutions.rewrite(module.graph, symbols)
    matrices = linears.rewrite(module.graph, symbols)
    packings = onednn.rewrite(module.graph, symbols)
    module.graph.eliminate_dead_code()
    return Rewritten(inputs, found, packings, matrices, widenings)


def _divide_by_floats(graph: fx.Graph) -> None:
    """Make divisors floats. Some ResNets divide by 1 and others by 1.0, which costs a build."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.div.Tensor):
        if type(node.args[1]) is int:
            node.update_arg(1, float(node.args[1]))
