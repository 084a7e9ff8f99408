"""An activation with its gate, a concatenation after it, and rounding for the next matmul."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from hotplate.programs.kernels.activation import Activation, activate
from hotplate.programs.kernels.epilogue import LinearWeights, project
from hotplate.programs.rewrites.cuda.draft import Draft
from hotplate.programs.rewrites.cuda.linears import identity, linear
from hotplate.programs.rewrites.cuda.matmuls import column_range, emit_matmul_output, rounding_of
from hotplate.programs.rewrites.patterns import (
    aten,
    calls,
    emit,
    is_call,
    is_last,
    is_rows,
    last_copy,
    origin,
    other_operand,
    replace,
    sizes,
    sole_reader,
    value,
)
from hotplate.torch_private import bound_arguments
from hotplate.weights.eight_bit import round_rows


class _Site(NamedTuple):
    """An activation in the graph, with its gate and the concatenation after it."""

    kind: str
    source: fx.Node
    factor: Any
    prefix: Any
    end: fx.Node

    @property
    def rounding(self) -> Any:
        """The rounding, if nothing else reads the result."""
        return rounding_of(self.end) if len(self.end.users) == 1 else None


def _sites(graph: fx.Graph) -> Iterator[_Site]:
    for node in calls(graph, aten.gelu, aten.silu):
        if not is_rows(node):
            continue
        end, factor, prefix = node, None, None
        reader, operand = other_operand(node, aten.mul)
        if reader and sizes(operand) == sizes(node):
            end, factor = reader, operand
        if is_call(node, aten.gelu):
            kind = "gelu_tanh" if bound_arguments(node)["approximate"] == "tanh" else "gelu"
        elif factor:
            kind = "silu"
        else:
            continue
        reader = sole_reader(end)
        if is_call(reader, aten.cat) and is_rows(reader) and len(reader.args[0]) == 2:
            first, second = map(origin, reader.args[0])
            if is_last(bound_arguments(reader)["dim"], reader) and second is end and is_rows(first):
                end, prefix = reader, first
        yield _Site(kind, node.args[0], factor, prefix, last_copy(end))


def fuse_activations(draft: Draft) -> bool:
    fired = False
    for site in _sites(draft.graph):
        _fuse(site, site.rounding)
        fired = True
    draft.graph.eliminate_dead_code()
    # What is rounded with no activation before it, such as attention's result, gains the same way.
    for rounding in calls(draft.graph, round_rows):
        if is_rows(x := rounding.args[0]):
            _fuse(_Site("none", x, None, None, x), rounding)
            fired = True
    return fired


def _fuse(site: _Site, rounding: Any) -> None:
    old = rounding or site.end
    factor = site.factor and emit_matmul_output(old, site.factor)
    given = emit(
        old, Activation, site.kind, emit_matmul_output(old, site.source), factor, site.prefix
    )
    replace(old, activate, given, *(rounding.args[1:] if rounding else [value(old).dtype]))


def fuse_epilogues(draft: Draft) -> bool:
    """Where the activation follows a 16-bit matmul, make both one kernel."""
    fired = False
    for site in _sites(draft.graph):
        runs = [column_range(node) for node in (site.source, site.factor) if node]
        if not all(is_call(matmul, linear) for matmul, _, _ in runs):
            continue
        x, dtype = runs[0][0].args[0], value(site.end).dtype
        inputs = {identity(matmul.args[0]) for matmul, _, _ in runs}
        if len(inputs) == 1 and value(x).dtype == dtype and dtype.itemsize == 2:
            layers = [
                emit(site.end, layer_rows, *p.args[1:], start, stop) for p, start, stop in runs
            ]
            factor = layers[1] if site.factor else None
            replace(site.end, project, x, site.kind, layers[0], factor, site.prefix)
            fired = True
    return fired


def layer_rows(
    weight: torch.Tensor, bias: torch.Tensor | None, start: int, stop: int
) -> LinearWeights:
    return LinearWeights(weight[start:stop], None if bias is None else bias[start:stop])
