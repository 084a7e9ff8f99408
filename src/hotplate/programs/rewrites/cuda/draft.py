"""A copy of a traced graph that passes are rewriting."""

import dataclasses
from typing import Any

from torch import fx

from hotplate.programs.job import CompileJob, Inputs
from hotplate.torch_private import size_expression


class Draft:
    """The graph that passes edit, and the weights that they have stacked."""

    def __init__(self, module: fx.GraphModule, inputs: Inputs, actual: dict[Any, int]) -> None:
        """`actual` holds each symbol's size in the call that the program is built for."""
        self._module, self.inputs, self._actual = module, inputs, actual
        self.graph = fx.Graph()
        self.graph.output(self.graph.graph_copy(module.graph, {}))
        self.weights = list(self.graph.find_nodes(op="placeholder"))[: len(inputs.weights)]
        self.stacks: list[list[int]] = []  # weights that are passed as one, in the first's place

    def actual_shape(self, node: fx.Node) -> tuple[int, ...]:
        shape = map(size_expression, node.meta["val"].shape)
        return tuple(n if isinstance(n, int) else int(n.xreplace(self._actual)) for n in shape)

    def finish(self) -> CompileJob:
        forms = dict(enumerate(self.inputs.weights))
        for first, *others in self.stacks:
            rows, columns = forms[first].shape
            for other in others:
                rows += forms.pop(other).shape[0]
                self.graph.erase_node(self.weights[other])
            forms[first] = forms[first]._replace(shape=(rows, columns))
        inputs = dataclasses.replace(self.inputs, weights=list(forms.values()))
        return CompileJob.of(fx.GraphModule(self._module, self.graph), inputs)
