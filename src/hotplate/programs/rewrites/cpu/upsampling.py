"""Takes the folding of an upsampler's weight out of the graph, so that it is done only once."""

import dataclasses

import torch
from torch import fx

from hotplate.programs.job import Inputs
from hotplate.programs.rewrites.patterns import calls
from hotplate.weights.layout import dense_strides


def take_folded_weights(graph: fx.Graph, inputs: Inputs) -> tuple[list[int], Inputs]:
    """Leave the folding to the caller, who can keep it. Return which weights need it."""
    weights = list(graph.find_nodes(op="placeholder"))[: len(inputs.weights)]
    forms, positions = list(inputs.weights), []
    for node in calls(graph, torch.ops.aten.convolution):
        source = kernels = node.args[1]
        while source.op == "call_function" and source.all_input_nodes:
            source = source.all_input_nodes[0]
        shape = tuple(kernels.meta["val"].shape)
        if source in weights and len(source.users) == 1 and _is_folding(source, shape):
            positions.append(weights.index(source))
            stride = dense_strides(shape, channels_last=True)
            forms[positions[-1]] = forms[positions[-1]]._replace(shape=shape, stride=stride)
            node.replace_input_with(kernels, source)
    graph.eliminate_dead_code()
    return positions, dataclasses.replace(inputs, weights=forms)


def _is_folding(source: fx.Node, shape: tuple[int, ...]) -> bool:
    own = tuple(source.meta["val"].shape)
    return own[2:] == (3, 3) and shape == (4 * own[0], own[1], 2, 2)
