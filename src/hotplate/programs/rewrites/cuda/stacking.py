"""One matmul for all layers that share an input, over weights that are neighbours in memory."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from hotplate.programs.rewrites.cuda.draft import Draft
from hotplate.programs.rewrites.cuda.linears import identity, linear
from hotplate.programs.rewrites.patterns import aten, calls, emit, is_call, replace, value, width
from hotplate.weights.eight_bit import multiply
from hotplate.weights.layout import neighbours

# Each layer's columns must begin at a multiple of 16 bytes, for attention and for wide loads.
_COLUMN_ALIGNMENT = 8


def stack_matmuls(draft: Draft) -> bool:
    places = {
        draft.weights[index]: (group, rank, index)
        for group, members in enumerate(neighbours(draft.inputs.weights))
        for rank, index in enumerate(members)
    }
    sharing: dict[Any, list[Any]] = defaultdict(list)
    for node in calls(draft.graph, linear, multiply):
        x, weight, last = node.args
        is_own = weight in places and len(weight.users) == 1
        is_ready = not isinstance(last, fx.Node) or last.op == "placeholder"
        if is_own and is_ready and width(node) % _COLUMN_ALIGNMENT == 0:
            source = x.args if is_call(x, operator.getitem) else identity(x)
            sharing[node.target, source, value(node).dtype, places[weight][0]].append(node)
    for nodes in sharing.values():
        for run in _runs({places[node.args[1]][1]: node for node in nodes}):
            draft.stacks.append([places[node.args[1]][2] for node in run])
            _merge(run)
    return bool(draft.stacks)


def _runs(by_rank: dict[int, Any]) -> Iterator[list[Any]]:
    """Two or more nodes whose weights follow one another."""
    for _, pairs in itertools.groupby(enumerate(sorted(by_rank)), lambda pair: pair[1] - pair[0]):
        if len(run := [by_rank[rank] for _, rank in pairs]) > 1:
            yield run


def joined_biases(biases: list[torch.Tensor | None], widths: list[int]) -> torch.Tensor | None:
    like = next((bias for bias in biases if bias is not None), None)
    if like is None:
        return None
    pairs = zip(biases, widths, strict=True)
    return torch.cat([like.new_zeros(count) if bias is None else bias for bias, count in pairs])


def _merge(run: list[Any]) -> None:
    """The first weight's argument now stands for the stack, and the others lose their readers."""
    earliest, widths = min(run), list(map(width, run))
    x, _, last = earliest.args
    if earliest.target is linear:
        last = emit(earliest, joined_biases, [node.args[2] for node in run], widths)
    like = value(earliest).new_empty((*value(earliest).shape[:-1], sum(widths)))
    merged = emit(earliest, earliest.target, x, run[0].args[1], last, like=like)
    for node, stop, count in zip(run, itertools.accumulate(widths), widths, strict=True):
        replace(node, aten.slice.Tensor, merged, -1, stop - count, stop)
