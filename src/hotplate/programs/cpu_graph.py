"""A CPU's counterpart of a CUDA graph: one pass as a list of operations and programs to call.

Between programs that stream weights through the caches, the Python of a model and of our guards
runs cold, and takes a fifth of a small model's step.
"""

import contextlib
import contextvars
import functools
import operator
from collections.abc import Callable, Iterator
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
Launch = Callable[[list[torch.Tensor]], list[torch.Tensor]]

_READS_VALUES = "its code reads the values of a tensor"
# These reach a tensor's values without an operation.
_EXPORTS = {"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__", "apply_"}
_recording: contextvars.ContextVar["_Recording | None"] = contextvars.ContextVar(
    "tape", default=None
)


class Recorder:
    """Captures as a device does."""

    is_host = True

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device

    def synchronize(self) -> None:
        pass

    def capture(self, run: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        recording = _Recording()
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
            # Casts are on the tape already.
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                for output, result in zip(outputs, play(), strict=True):
                    output.set_(result)

        return replay, tree_unflatten(leaves, structure)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Around the choice of a program, of which only `launch` belongs on the tape."""
    with without_our_modes() if _recording.get() else without_transparent_mode():
        yield


def launch(program: Launch, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    outputs = program(tensors)
    if recording := _recording.get():
        recording.add(operator.call, (recording.constant(program), tensors), {}, outputs)
    return outputs


class _Recording(TorchDispatchMode):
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
        # Before it happens: this pass is one more than the caller asked for.
        if any(_storage(each) not in self._computed for each in written_by(func, args, kwargs)):
            raise RuntimeError("its code writes into an input, or into a tensor that it keeps")
        result = func(*args, **kwargs)
        if _depends_on_values(func, args):
            self.obstacle = _READS_VALUES
        elif func is aten.lift_fresh.default:  # `torch.Tensor([t])` reads `t` unseen by any mode
            self.obstacle = "its code makes a tensor from Python's values"
        self.add(func, args, kwargs, result)
        return result

    def constant(self, value: Any) -> fx.Node:
        self._constants.append(value)
        return self._graph.call_function(operator.getitem, (self._first, len(self._constants) - 1))

    def _node(self, tensor: torch.Tensor) -> fx.Node:
        if id(tensor) not in self._nodes:
            if _storage(tensor) in self._computed:
                self.obstacle = "its code makes an alias that cannot be followed"
            self._fixed.add(_storage(tensor))
            self._nodes[id(tensor)] = tensor, self.constant(tensor)
        return self._nodes[id(tensor)][1]

    def add(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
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
        self._graph.output(list(map(self._node, outputs)))
        if self.obstacle:
            raise RuntimeError(self.obstacle)
        # A GraphModule would keep its source for as long as the process lives.
        code, constants = self._graph.python_code("self"), self._constants
        exec(code.src, names := dict(code.globals))
        return functools.partial(names.pop("forward"), None, constants)


class _Exports(TorchFunctionMode):
    def __init__(self, recording: _Recording) -> None:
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
