"""Replays a model's whole forward as one graph, where launching kernels is what takes the time.

A call of a new kind runs as it is. Once it repeats it is timed, and captured if that would help.
The first replays are compared with an ordinary forward.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import nn

from hotplate.programs import arguments
from hotplate.programs.agreement import disagreement
from hotplate.programs.capturers import Capturer, Replay
from hotplate.programs.effects import Effects
from hotplate.programs.failures import Uncompilable
from hotplate.programs.shadow import named_modules, weight_tables
from hotplate.programs.state import State, has_own_forward
from hotplate.torch_private import (
    FORWARD_HOOKS,
    is_observed,
    library_numerics,
    numerics,
    tensors_in,
    tree_leaves,
    tree_map_only,
)
from hotplate.weights.binding import capturing

MAX_GRAPHS = 4
_MAX_KEYS = 64  # the kinds of call that are counted
_MAX_PATIENCE = 64
# The share of a forward for which the host must be busy launching, for a graph to help.
_LAUNCH_BOUND = 0.5
# A capture costs about as much as this many replays save.
_REPLAYS_TO_REPAY = 40
# A graph is compared with an ordinary forward at its first replay in so many pipeline calls. Memory
# that it wrongly relies on may stay valid until a call ends.
_CHECKED_CALLS = 2


class _Key(NamedTuple):
    """All that must be equal in the calls that one graph serves."""

    structure: arguments.Structure
    forms: tuple[Any, ...]
    switches: tuple[Any, ...]


class _Call(NamedTuple):
    """A call that may be captured. `tensors` are those among its arguments."""

    key: _Key
    forward: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: list[torch.Tensor]


@dataclass
class _Graph:
    """One captured forward, with the tensors that its replays read and write."""

    replay: Replay
    inputs: list[torch.Tensor]
    outputs: Any
    replays: int = 0
    checked_in: list[object] = field(default_factory=list)

    def launch(self, tensors: list[torch.Tensor]) -> None:
        for static, tensor in zip(self.inputs, tensors, strict=True):
            static.copy_(tensor)
        self.replay()

    def needs_check(self, call: object) -> bool:
        checked_in = self.checked_in
        return len(checked_in) < _CHECKED_CALLS and all(each is not call for each in checked_in)


class Graphs:
    """The graphs of one model. A graph freezes addresses, and all that Python decided.

    `read_state` must return the same object for as long as the model's Python side is unchanged.
    """

    def __init__(
        self, capturer: Capturer, read_state: Callable[[], State], warn: Callable[[str], None]
    ) -> None:
        self.failure = ""  # why the latest attempt gave no graph, for the report
        self._capturer, self._read_state, self._warn = capturer, read_state, warn
        self._graphs: dict[_Key, _Graph] = {}  # the least recently used comes first
        self._counts: dict[_Key, int] = {}  # of the calls that have no graph
        self._refused: set[_Key] = set()
        self._patience = 2  # how often a kind of call must be seen before it is captured
        self._is_distrusted = False
        self._state: State | None = None  # the one that the graphs have frozen
        self._early: _Graph | None = None

    def __len__(self) -> int:
        return len(self._graphs)

    @property
    def device_graphs(self) -> int:
        """How many graphs hold device memory."""
        return len(self._graphs) if self._capturer.replays_on_device else 0

    def clear(self) -> None:
        """Drop all graphs. Call it when weights move to other addresses."""
        while self._graphs:
            self._drop_oldest()
        self._counts.clear()
        self._state = self._early = None

    def expect_other_weights(self) -> None:
        """Disregard an early replay. Call it when the weights' addresses get other contents."""
        self._early = None

    def launch_early(self, args: Any, kwargs: Any, switches: tuple[Any, ...]) -> None:
        """Start this call's replay, so that the device works while the host looks for changes.

        If there are any, `run` finds the graph gone. The replay has written only its own memory.
        """
        self._early = None
        if self._graphs and self._capturer.replays_on_device and not torch.is_grad_enabled():
            key, tensors = self._describe(args, kwargs, switches)
            if key and (graph := self._graphs.get(key)):
                graph.launch(tensors)
                self._early = graph

    def run(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        switches: tuple[Any, ...],
        may_capture: Callable[[], bool],
        call: object,
    ) -> Any:
        """Replay a graph, or run `forward`. `call` is one object for all steps of an image."""
        early, self._early = self._early, None
        key, tensors = self._describe(args, kwargs, switches)
        if self._state and (
            self._state is not self._read_state() or self._state.obstacle() or is_observed()
        ):
            self.clear()
        is_tagged = self._state and self._state.reads_attribute_of(tensors)
        if key is None or is_tagged or self._is_distrusted:
            return forward(*args, **kwargs)

        if key not in self._graphs:
            if self._count(key) >= self._patience and key not in self._refused and may_capture():
                return self._run_and_capture(
                    module, _Call(key, forward, args, kwargs, tensors), may_capture
                )
            return forward(*args, **kwargs)

        graph = self._graphs[key] = self._graphs.pop(key)
        if early is not graph:
            graph.launch(tensors)
        graph.replays += 1
        replayed = tree_map_only(torch.Tensor, torch.Tensor.clone, graph.outputs)
        if not graph.needs_check(call):
            return replayed
        expected = forward(*args, **kwargs)
        graph.checked_in.append(call)
        if difference := disagreement(tensors_in(replayed), tensors_in(expected)):
            self._distrust(key, f"a replay differed from an ordinary pass {difference}")
        return expected

    def _describe(
        self, args: Any, kwargs: Any, switches: tuple[Any, ...]
    ) -> tuple[_Key | None, list[torch.Tensor]]:
        """Return the call's key and tensors. It has no key if it is given other objects."""
        tensors: list[torch.Tensor] = []
        try:
            structure = arguments.flatten((args, kwargs), tensors)
        except Uncompilable:
            return None, []
        forms = tuple([(t.dtype, t.shape, t.stride(), t.device) for t in tensors])
        kernels = numerics(self._capturer.torch_device.type), library_numerics()
        return _Key(structure, forms, (switches, kernels)), tensors

    def _count(self, key: _Key) -> int:
        if len(self._counts) > _MAX_KEYS:
            self._counts.clear()
            self._refused.clear()
        count = self._counts[key] = self._counts.get(key, 0) + 1
        return count

    def _drop_oldest(self) -> None:
        if self._graphs.pop(next(iter(self._graphs))).replays < _REPLAYS_TO_REPAY:
            self._back_off()

    def _back_off(self) -> None:
        """Wait twice as long before the next capture, since the last did not pay for itself."""
        self._patience = min(2 * self._patience, _MAX_PATIENCE)

    def _distrust(self, key: _Key, reason: str) -> None:
        """Do without graphs from now on."""
        self._graphs.pop(key, None)
        self._is_distrusted, self.failure = True, reason
        self._warn(reason)
        self.clear()

    # Capturing

    def _run_and_capture(
        self, module: nn.Module, call: _Call, may_capture: Callable[[], bool]
    ) -> Any:
        """Return the result of an ordinary forward, and capture another if that is safe."""
        self._state = state = self._read_state()
        if obstacle := self._obstacle_in(state):
            self.failure = obstacle
        if obstacle or _runs_other_code(module, state):
            self._back_off()
            self.clear()
            return call.forward(*call.args, **call.kwargs)
        result = self._run_timed(module, call)
        if state.watch.changed() or state is not self._state:
            self._back_off()
            self.clear()
        elif not may_capture():  # only now is it known which blocks run eagerly at these sizes
            self._refused.discard(call.key)  # it may be quicker once they have programs
        elif call.key not in self._refused:
            self._capture(call.key, call.forward, call.tensors)
        return result

    def _obstacle_in(self, state: State) -> str:
        """Return why the model's code must not be frozen, or ""."""
        if state.aliasing and not self._capturer.sees_all_writes:
            return f"its code uses .{state.aliasing}, through which it may write unseen"
        return state.obstacle() or state.opaque_attribute()

    def _run_timed(self, module: nn.Module, call: _Call) -> Any:
        """Run `call`, and refuse its key if it has effects or a graph would not be faster."""
        key, forward, args, kwargs, tensors = call
        weights = (w for table in weight_tables(module).values() for w in table.values())
        effects = Effects([*tensors, *weights], self._capturer.torch_device)
        self._capturer.synchronize()
        start = perf_counter()
        result = forward(*args, **kwargs)
        launching = perf_counter() - start
        self._capturer.synchronize()
        total = perf_counter() - start
        obstacle = _unrepeatable(key.structure, (args, kwargs), tensors, result) or effects.found()
        if obstacle:
            self.failure = obstacle
        is_long = total > self._capturer.max_forward_seconds
        if obstacle or is_long or launching < _LAUNCH_BOUND * total:
            self._refused.add(key)
        return result

    def _capture(self, key: _Key, forward: Callable[..., Any], tensors: list[torch.Tensor]) -> None:
        def run() -> Any:
            args, kwargs = arguments.unflatten(key.structure, inputs)
            return forward(*args, **kwargs)

        if len(self._graphs) >= MAX_GRAPHS:
            self._drop_oldest()
        try:
            with torch.inference_mode(False), torch.no_grad(), capturing():
                inputs = [tensor.clone() for tensor in tensors]
                replay, outputs = self._capturer.capture(run)
        except RuntimeError as error:  # the forward waits for the device, or copies from the host
            self._refused.add(key)
            self.failure = str(error).strip().splitlines()[0][:200]
        else:
            self.failure = ""
            self._graphs[key] = _Graph(replay, inputs, outputs)


def _unrepeatable(structure: Any, given: Any, tensors: list[torch.Tensor], result: Any) -> str:
    """Return what a replay could not repeat of a forward that got `tensors` in `structure`."""
    try:
        arguments.flatten(tree_leaves(result), [])
        # A tensor that has taken another's place gets a new number.
        is_same = arguments.flatten(given, list(tensors)) == structure
    except Uncompilable:
        return "it returns an object whose tensors cannot be found"
    return "" if is_same else "it changes its arguments"


def _runs_other_code(module: nn.Module, state: State) -> bool:
    """Whether a replay would skip a hook or a wrapper, draw random numbers or write a buffer."""
    learns = (
        m.training and (getattr(m, "p", 0) or list(m.buffers(False)))
        for m in named_modules(module).values()
    )
    hooks = state.hooks or any(vars(module)[kind] for kind in FORWARD_HOOKS) or is_observed()
    wrapped = state.replaced or not has_own_forward(module)
    return bool(any(learns) or hooks or wrapped)
