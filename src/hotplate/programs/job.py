"""A traced graph as plain data, which a worker process can compile without the block's code."""

import dataclasses
import importlib
import io
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch import fx

from hotplate.programs.call import Form
from hotplate.torch_private import (
    FakeTensorMode,
    HigherOrderOperator,
    OpOverload,
    Sizes,
    trace_operations,
)
from hotplate.weights.layout import dense_strides

# Shorter sizes take little memory, and models tend to branch on them.
_LONG_SIZE = 256


@dataclass(frozen=True)
class Argument:
    """A tensor whose sizes are numbers, or the names of dynamic sizes."""

    dtype: torch.dtype
    shape: tuple[int | str, ...]
    channels_last: bool = False


@dataclass(frozen=True)
class Inputs:
    """The dtypes, shapes and layouts of a program's weights and arguments."""

    device: torch.device
    weights: Sequence[Form]
    arguments: Sequence[Argument]
    examples: dict[str, int]  # a typical value of each dynamic size

    def fakes(self) -> tuple[Sizes, FakeTensorMode, list[torch.Tensor]]:
        sizes = Sizes()
        symbols = {name: sizes.dynamic(name, example) for name, example in self.examples.items()}
        forms: list[Any] = list(self.weights)
        for argument in self.arguments:
            shape = [symbols[size] if isinstance(size, str) else size for size in argument.shape]
            forms.append((argument.dtype, shape, dense_strides(shape, argument.channels_last)))
        mode = FakeTensorMode(shape_env=sizes)
        # With symbolic sizes its cache seldom hits, and filling it nearly doubles a trace's time.
        mode.cache_enabled = False
        with mode:
            tensors = [
                torch.empty_strided(shape, stride, dtype=dtype, device=self.device)
                for dtype, shape, stride in forms
            ]
        return sizes, mode, tensors


@dataclass(frozen=True)
class _Reference:
    """Stands for an earlier node among a node's arguments."""

    name: str


@dataclass(frozen=True)
class CompileJob:
    """One graph to compile, in a form that can be pickled and compared."""

    inputs: Inputs
    nodes: bytes
    backends: tuple[bool, bool, bool]  # these decide how libraries lay their outputs out
    options: Mapping[str, Any] = field(default_factory=dict)  # Inductor's, beyond the usual ones
    modules: tuple[str, ...] = ()  # those that define operators of ours in the graph
    script: str = ""  # the whole program, if the graph needs no compiling

    @staticmethod
    def of(module: fx.GraphModule, inputs: Inputs, modules: tuple[str, ...] = ()) -> "CompileJob":
        nodes, constants = [], {}
        for node in module.graph.nodes:
            arguments = fx.node.map_arg((node.args, node.kwargs), _refer_to)
            nodes.append((node.name, node.op, node.target, *arguments))
            if node.op == "get_attr":
                constants[node.target] = attrgetter(node.target)(module)
        buffer = io.BytesIO()
        _Pickler(buffer).dump((nodes, constants))
        return CompileJob(inputs, buffer.getvalue(), current_backends(), modules=modules)

    @property
    def formats(self) -> frozenset[torch.dtype]:
        dtypes = [each.dtype for each in self.inputs.weights]
        dtypes += [each.dtype for each in self.inputs.arguments]
        return frozenset(dtype for dtype in dtypes if dtype.is_floating_point)

    def simplest(self) -> "CompileJob":
        """A sum in each of the same formats, which any working toolchain can build."""
        graph, aten = fx.Graph(), torch.ops.aten
        arguments = [Argument(dtype, (8,), False) for dtype in self.formats | {torch.float32}]
        given = [graph.placeholder(f"x{index}") for index in range(len(arguments))]
        floats = [graph.call_function(aten.to.dtype, (x, torch.float32)) for x in given]
        graph.output([graph.call_function(aten.add.Tensor, (x, 1)) for x in floats])
        return CompileJob.of(
            fx.GraphModule({}, graph), Inputs(self.inputs.device, [], arguments, {})
        )

    def smaller(self) -> "CompileJob | None":
        """The same program, tuned on examples whose long sizes are halved. None if it has none."""
        examples = self.inputs.examples
        halves = {name: n // 2 for name, n in examples.items() if n >= _LONG_SIZE and n % 2 == 0}
        inputs = dataclasses.replace(self.inputs, examples=examples | halves)
        return dataclasses.replace(self, inputs=inputs) if halves else None

    def graph(self) -> fx.GraphModule:
        for module in self.modules:
            importlib.import_module(module)
        nodes, constants = pickle.loads(self.nodes)
        graph = fx.Graph()
        made: dict[str, fx.Node] = {}
        for name, op, target, *arguments in nodes:
            args, kwargs = fx.node.map_aggregate(
                tuple(arguments), lambda a: made[a.name] if isinstance(a, _Reference) else a
            )
            made[name] = graph.create_node(op, target, args, kwargs, name)
        return fx.GraphModule(constants, graph)

    def lowered(self) -> tuple[fx.GraphModule, Sizes, list[torch.Tensor]]:
        """The graph with our own functions opened into operations and kernels, and its inputs."""
        sizes, mode, inputs = self.inputs.fakes()
        mode.allow_non_fake_inputs = True  # the graph's constants
        module = self.graph()
        homes = (getattr(node.target, "__module__", "") for node in module.graph.nodes)
        if any(str(home).startswith("hotplate.") for home in homes):
            with mode, torch.no_grad():
                module = trace_operations(module, inputs, {})
        return module, sizes, inputs


def current_backends() -> tuple[bool, bool, bool]:
    """Return whether cuDNN, oneDNN and deterministic algorithms are on."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    return torch.backends.cudnn.enabled, bool(torch.backends.mkldnn.enabled), deterministic


def _refer_to(node: fx.Node) -> Any:
    return _Reference(node.name)


class _Pickler(pickle.Pickler):
    """Pickles torch's operators and memory formats by name."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, HigherOrderOperator):
            return _in_torch, (f"ops.higher_order.{value.name()}",)
        if isinstance(value, OpOverload):
            return _in_torch, (f"ops.{value}",)
        # Left alone, pickle would name whichever of the user's modules has imported torch.
        if isinstance(value, torch.memory_format):
            return _in_torch, (str(value).removeprefix("torch."),)
        return NotImplemented


def _in_torch(name: str) -> Any:
    return attrgetter(name)(torch)
