"""Replaying a whole pass as one captured graph, where launching kernels is what takes the time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Protocol

import torch
from torch import nn

from hotplate.programs import arguments
from hotplate.programs.agreement import disagreement
from hotplate.programs.arguments import Uncompilable
from hotplate.programs.effects import Effects
from hotplate.programs.replica import named_modules, weight_tables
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
_MAX_SIGHTINGS = 64
# The share of a pass for which the host must be busy launching, for a graph to help.
_LAUNCH_BOUND = 0.5
# In a longer pass on a CPU, Python takes too little to repay the pass that records it.
_LONGEST_HOST_PASS = 0.5
# A capture costs about as much as this many replays save.
_REPLAYS_TO_REPAY = 40
# A graph is compared with an ordinary pass at its first replay in so many calls. Memory that it
# wrongly relies on may stay valid until a call ends.
_CHECKED_CALLS = 2


class Capturer(Protocol):
    torch_device: torch.device
    is_host: bool

    def capture(self, run: Callable[[], Any]) -> tuple[Callable[[], None], Any]: ...

    def synchronize(self) -> None: ...


@dataclass
class _Graph:
    replay: Callable[[], None]
    inputs: list[torch.Tensor]
    outputs: Any
    replays: int = 0
    checked_in: list[object] = field(default_factory=list)

    def launch(self, tensors: list[torch.Tensor]) -> None:
        for frozen, tensor in zip(self.inputs, tensors, strict=True):
            frozen.copy_(tensor)
        self.replay()


class Graphs:
    """The graphs of one module. A graph freezes addresses, and all that Python decided."""

    def __init__(
        self, device: Capturer, read_state: Callable[[], State], warn: Callable[[str], None]
    ) -> None:
        self._device, self._read_state, self._warn = device, read_state, warn
        self._graphs: dict[Any, _Graph] = {}
        self._sightings: dict[Any, int] = {}
        self._refused: set[Any] = set()
        self._patience = 2
        self._is_distrusted = False
        self._state: State | None = None
        self._early: _Graph | None = None
        self.failure = ""

    def __len__(self) -> int:
        return len(self._graphs)

    def clear(self) -> None:
        while self._graphs:
            self._drop_oldest()
        self._sightings.clear()
        self._state = self._early = None

    def _drop_oldest(self) -> None:
        if self._graphs.pop(next(iter(self._graphs))).replays < _REPLAYS_TO_REPAY:
            self._wait_longer()

    def _wait_longer(self) -> None:
        self._patience = min(2 * self._patience, 64)

    def _describe(self, args: Any, kwargs: Any, switches: Any) -> tuple[Any, list[torch.Tensor]]:
        tensors: list[torch.Tensor] = []
        try:
            structure = arguments.flatten((args, kwargs), tensors)
        except Uncompilable:
            return None, []
        forms = tuple([(t.dtype, t.shape, t.stride(), t.device) for t in tensors])
        kernels = numerics(self._device.torch_device.type), library_numerics()
        return (structure, forms, switches, kernels), tensors

    def launch_early(self, args: Any, kwargs: Any, switches: tuple[Any, ...]) -> None:
        """Start this call's replay, so that the device works while the host looks for changes.

        If there are any, `run` finds the graph gone. The replay has written only its own memory.
        """
        self._early = None
        if self._graphs and not self._device.is_host and not torch.is_grad_enabled():
            key, tensors = self._describe(args, kwargs, switches)
            if graph := self._graphs.get(key):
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
        """Replay or run `forward`. `call` is the same object for all passes of one image."""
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
            if len(self._sightings) > _MAX_SIGHTINGS:
                self._sightings.clear()
                self._refused.clear()
            seen = self._sightings[key] = self._sightings.get(key, 0) + 1
            if seen < self._patience or key in self._refused or not may_capture():
                return forward(*args, **kwargs)
            self._state = state = self._read_state()
            if obstacle := self._obstacle_in(state):
                self.failure = obstacle
            if obstacle or _runs_other_code(module, state):
                self._wait_longer()
                self.clear()
                return forward(*args, **kwargs)
            result = self._timed(key, module, forward, args, kwargs, tensors)
            if state.watch.changed() or state is not self._state:
                self._wait_longer()
                self.clear()
            elif key not in self._refused:
                self._capture(key, forward, key[0], tensors)
            return result

        graph = self._graphs[key] = self._graphs.pop(key)
        if early is not graph:
            graph.launch(tensors)
        graph.replays += 1
        replayed = tree_map_only(torch.Tensor, torch.Tensor.clone, graph.outputs)
        if len(graph.checked_in) == _CHECKED_CALLS or any(c is call for c in graph.checked_in):
            return replayed
        expected = forward(*args, **kwargs)
        graph.checked_in.append(call)
        if difference := disagreement(tensors_in(replayed), tensors_in(expected)):
            self._graphs.pop(key, None)
            self._is_distrusted = True
            self.failure = f"a replay differed from an ordinary pass {difference}"
            self._warn(self.failure)
            self.clear()
        return expected

    def _obstacle_in(self, state: State) -> str:
        # A CPU's recording sees every write, and a GPU's only those that raise a version.
        if "data" in state.scan.foreign_names and not self._device.is_host:
            return "its code uses .data, through which it may write unseen"
        return state.obstacle() or state.opaque_attribute()

    def expect_other_weights(self) -> None:
        """Call when the addresses that graphs read get other contents."""
        self._early = None

    def _timed(
        self,
        key: Any,
        module: nn.Module,
        forward: Callable[..., Any],
        args: Any,
        kwargs: Any,
        tensors: list[torch.Tensor],
    ) -> Any:
        kept = (w for table in weight_tables(module).values() for w in table.values())
        effects = Effects([*tensors, *kept], self._device.torch_device)
        self._device.synchronize()
        start = perf_counter()
        result = forward(*args, **kwargs)
        launching = perf_counter() - start
        self._device.synchronize()
        total = perf_counter() - start
        is_long = self._device.is_host and total > _LONGEST_HOST_PASS
        if obstacle := _obstacle(key[0], (args, kwargs), tensors, result) or effects.found():
            self.failure = obstacle
        if obstacle or is_long or launching < _LAUNCH_BOUND * total:
            self._refused.add(key)
        return result

    def _capture(
        self, key: Any, forward: Callable[..., Any], structure: Any, tensors: list[torch.Tensor]
    ) -> None:
        def run() -> Any:
            args, kwargs = arguments.unflatten(structure, inputs)
            return forward(*args, **kwargs)

        if len(self._graphs) >= MAX_GRAPHS:
            self._drop_oldest()
        try:
            with torch.inference_mode(False), torch.no_grad(), capturing():
                inputs = [tensor.clone() for tensor in tensors]
                replay, outputs = self._device.capture(run)
        except RuntimeError as error:  # the pass waits for the device, or copies from the host
            self._refused.add(key)
            self.failure = str(error).strip().splitlines()[0][:200]
        else:
            self.failure = ""
            self._graphs[key] = _Graph(replay, inputs, outputs)


def _obstacle(structure: Any, given: Any, tensors: list[torch.Tensor], result: Any) -> str:
    """What a replay could not repeat of a pass that was given `tensors` in this `structure`."""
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
