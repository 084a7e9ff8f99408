"""CPU graphs: one forward recorded as a list of operations and programs, as a CUDA graph is.

Between programs that stream weights through the caches, the Python of a model and of our guards
runs cold, and takes a fifth of a small model's step.
"""

import contextlib
import contextvars
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from hotplate.torch_private import (
    TorchDispatchMode,
    dispatching,
    tree_flatten,
    tree_map_only,
    tree_unflatten,
    without_our_modes,
    without_transparent_mode,
    written_by,
)

aten = torch.ops.aten
_Launch = Callable[[list[torch.Tensor]], list[torch.Tensor]]

_READS_VALUES = "its code reads the values of a tensor"
# These reach a tensor's values without an operation.
_EXPORTS = {"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__", "apply_"}
_recording: contextvars.ContextVar["Recording | None"] = contextvars.ContextVar(
    "cpu_graph", default=None
)


class Recorder:
    """The `Capturer` of CPU graphs."""

    replays_on_device = False
    sees_all_writes = True
    # In a longer forward, Python takes too little to repay the one that records it.
    max_forward_seconds = 0.5

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device

    def synchronize(self) -> None:
        """Do nothing, since no work is ever queued."""

    def capture(self, run: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        recording = Recording()
        token = _recording.set(recording)
        try:
            with _Exports(recording), dispatching(recording):
                leaves, structure = tree_flatten(run())
        finally:
            _recording.reset(token)
        play = recording.finished([leaf for leaf in leaves if torch.is_tensor(leaf)])
        leaves = [leaf.detach() if torch.is_tensor(leaf) else leaf for leaf in leaves]
        outputs: list[Any] = [leaf for leaf in leaves if torch.is_tensor(leaf)]

        def replay() -> None:
            # Autocast's casts were recorded as operations.
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                for output, result in zip(outputs, play(), strict=True):
                    output.set_(result)

        return replay, tree_unflatten(leaves, structure)


def paused() -> contextlib.AbstractContextManager[Any]:
    """Hide from our modes how a program is chosen. Only its launch belongs in a graph."""
    return without_our_modes() if _recording.get() else without_transparent_mode()


def current_recording() -> "Recording | None":
    return _recording.get()


class Recording(TorchDispatchMode):
    """Writes down each operation as it runs, and any reason why replaying them would be wrong."""

    def __init__(self) -> None:
        super().__init__()
        self.obstacle = ""
        self._graph = fx.Graph()
        self._first = self._graph.placeholder("constants")
        self._constants: list[Any] = []
        # Holding each tensor keeps its id, and its storage's address, from being used again.
        self._nodes: dict[int, tuple[torch.Tensor, fx.Node]] = {}
        self._fixed: set[int] = set()
        self._computed: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Before it happens: this forward is one more than the caller asked for.
        if any(_storage(each) not in self._computed for each in written_by(func, args, kwargs)):
            raise RuntimeError("its code writes into an input, or into a tensor that it keeps")
        result = func(*args, **kwargs)
        if _depends_on_values(func, args):
            self.obstacle = _READS_VALUES
        elif func is aten.lift_fresh.default:  # `torch.Tensor([t])` reads `t` unseen by any mode
            self.obstacle = "its code makes a tensor from Python's values"
        self._add(func, args, kwargs, result)
        return result

    def add_program(
        self, launch: _Launch, tensors: list[torch.Tensor], outputs: list[torch.Tensor]
    ) -> None:
        """Record that `launch(tensors)` has just given `outputs`."""
        self._add(operator.call, (self._constant(launch), tensors), {}, outputs)

    def add_step(self, function: Callable[..., Any], *args: Any) -> None:
        """Record a call that computes nothing, to be made at this point of every replay."""
        self._graph.call_function(operator.call, tuple(map(self._constant, (function, *args))))

    def _constant(self, value: Any) -> fx.Node:
        self._constants.append(value)
        return self._graph.call_function(operator.getitem, (self._first, len(self._constants) - 1))

    def _node(self, tensor: torch.Tensor) -> fx.Node:
        """Return the node that gave `tensor`. One from outside the forward becomes a constant."""
        if id(tensor) not in self._nodes:
            if _storage(tensor) in self._computed:
                self.obstacle = "its code makes an alias that cannot be followed"
            self._fixed.add(_storage(tensor))
            self._nodes[id(tensor)] = tensor, self._constant(tensor)
        return self._nodes[id(tensor)][1]

    def _add(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        args, kwargs = tree_map_only(torch.Tensor, self._node, (args, kwargs))
        self._name(result, self._graph.call_function(function, args, kwargs))

    def _name(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, list | tuple):
            for index, item in enumerate(result):
                self._name(item, self._graph.call_function(operator.getitem, (node, index)))
        elif isinstance(result, torch.Tensor):
            self._nodes[id(result)] = result, node
            self._computed |= {_storage(result)} - self._fixed - {0}

    def finished(self, outputs: list[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
        """Return the function that computes `outputs` again. Raise if there can be none."""
        self._graph.output(list(map(self._node, outputs)))
        if self.obstacle:
            raise RuntimeError(self.obstacle)
        # A GraphModule would keep its source for as long as the process lives.
        code, constants = self._graph.python_code("self"), self._constants
        exec(code.src, names := dict(code.globals))
        return functools.partial(names.pop("forward"), None, constants)


class _Exports(TorchFunctionMode):
    """Notices the ways to read a tensor's values that a dispatch mode does not see."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _EXPORTS:
            self._recording.obstacle = _READS_VALUES
        return func(*args, **(kwargs or {}))


def _depends_on_values(func: Any, args: Any) -> bool:
    if func is aten.index.Tensor:
        return any(
            index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]
        )
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags))


def _storage(tensor: torch.Tensor) -> int:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else 0
