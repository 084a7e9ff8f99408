"""Running one block through whichever program its guards choose."""

import dataclasses
import enum
import functools
from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn

from hotplate.programs import arguments, cpu_graph
from hotplate.programs.arguments import Uncompilable
from hotplate.programs.autotune import Evidence, Native, Reference
from hotplate.programs.call import BlockCall, Form, Weights
from hotplate.programs.failures import is_out_of_memory, reason_for
from hotplate.programs.guards import evaluated
from hotplate.programs.program_cache import Program, Request
from hotplate.programs.replica import replicate, weight_tables
from hotplate.programs.rewrites.cpu.onednn import forget_packed, packed
from hotplate.programs.rewrites.upsampling import folded
from hotplate.programs.state import State
from hotplate.programs.verdicts import Rewrites
from hotplate.torch_private import is_observed, numerics, tensors_in
from hotplate.weights.flatten import flatten
from hotplate.weights.layout import conform, stacked

_REMEMBERED_CALLS = 64

Prepared = list[torch.Tensor | Callable[[], torch.Tensor]]


class Keeps(enum.Enum):
    """Which of the forms that a program wants its weights in may outlast a call."""

    NOTHING = enum.auto()
    SAME_SIZE = enum.auto()  # they take the place of the weights themselves in a budget
    ALL = enum.auto()


class Choice(NamedTuple):
    program: Program
    strides: list[tuple[int, ...]]
    packings: dict[int, list[Any]]  # by the weight's position, for the sizes of this call


class BlockRunner:
    """Reads the weights that the block holds at the moment, and knows nothing of their source."""

    def __init__(self, block: nn.Module, device: torch.device, channels_last: bool) -> None:
        self.block, self.device = block, device
        convolutional = any(isinstance(m, nn.Conv2d | nn.GroupNorm) for m in block.modules())
        self._channels_last = channels_last and convolutional
        self.keeps = Keeps.NOTHING
        self._state: State | None = None
        self._weights: tuple[list[Any], Weights] | None = None
        self._choices: dict[Any, Choice] = {}
        self._latest: Program | None = None

    @property
    def rewrites(self) -> Rewrites | None:
        """What the program that ran last has and lacks. None before one has run."""
        return Rewrites.of(self._latest.interface) if self._latest else None

    def state(self, is_inert: Callable[[Any], bool]) -> State:
        """The block's current state. Raises if it holds something that a program would drop."""
        if self._state is None or self._state.watch.changed():
            self._state, self._weights = State(self.block), None
            self._tables = weight_tables(self.block)
            self._choices.clear()
        if not all(map(is_inert, self._state.hooks)):
            raise Uncompilable("a module inside it has a forward hook")
        if is_observed():
            raise Uncompilable(
                "a global module hook, or a mode that sees each operation, is active"
            )
        if self._state.replaced:
            raise Uncompilable("a module inside it has had its forward replaced")
        if obstacle := self._state.obstacle():
            raise Uncompilable(obstacle)
        return self._state

    def describe(
        self, tables: dict[str, dict[str, Any]], args: Any, kwargs: Any, switches: tuple[Any, ...]
    ) -> tuple[tuple[Any, ...], list[torch.Tensor], list[torch.Tensor]]:
        """Return a key for the call, its tensors, and the plain tensors of the weights."""
        tensors: list[torch.Tensor] = []
        structure = arguments.flatten((args, kwargs), tensors)
        leaves: list[torch.Tensor] = []
        slots = [w for table in tables.values() if table for w in table.values()]
        # A LoRA's factors beside a quantized weight follow the arguments, so any rank will do.
        wrappers = [w is not None and flatten(w, leaves, tensors) for w in slots]
        forms = [(leaf.dtype, leaf.shape, leaf.stride()) for leaf in leaves]
        if self._weights is None or self._weights[0] != [wrappers, forms]:
            paths = [f"{at}:{k}" for at, t in tables.items() for k, w in t.items() if w is not None]
            weights = Weights(
                tuple(paths),
                tuple(wrapper for wrapper in wrappers if wrapper is not False),
                tuple(Form(dtype, tuple(shape), stride) for dtype, shape, stride in forms),
            )
            self._weights = [wrappers, forms], weights
            self._choices.clear()
        if any(tensor.device != self.device for tensor in (*tensors, *leaves)):
            raise Uncompilable(f"it is given a tensor that is not on {self.device}")
        described = tuple([(tensor.dtype, tensor.shape) for tensor in tensors])
        return (structure, described, numerics(self.device.type) + switches), tensors, leaves

    def call(self, key: tuple[Any, ...]) -> BlockCall:
        """Spell out what `describe` has just returned."""
        assert self._weights is not None
        structure, described, switches = key
        dtypes, shapes = tuple(d for d, _ in described), tuple(tuple(s) for _, s in described)
        feature_map = self._channels_last and bool(shapes) and len(shapes[0]) == 4
        return BlockCall(
            self.device, self._weights[1], structure, dtypes, shapes, feature_map, switches
        )

    def run(
        self,
        state: State,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        switches: tuple[Any, ...],
        obtain: Callable[[Request], Program],
    ) -> Any:
        key, tensors, leaves = self.describe(self._tables, args, kwargs, switches)
        if state.reads_attribute_of(chain(tensors, leaves)):
            raise Uncompilable("its code reads an attribute that was put on a tensor")
        choice = self._choices.get(key)
        if choice is None:
            request = Request(self.block, state, self.call(key))
            program, strides = obtain(request), request.call.strides()
            while program.settle:
                evidence = self._evidence(request.call, program.interface, leaves, tensors)
                program = program.settle(request, evidence) or obtain(request)
            if program.run and state.has_foreign_use_of_sizes():
                evidence = self._evidence(request.call, program.interface, leaves, tensors)
                program = _checked(program, evidence)
            packings = _packings(program.interface, request.call) if program.run else {}
            choice = Choice(program, strides, packings)
            if len(self._choices) >= _REMEMBERED_CALLS:
                self._choices.clear()
            self._choices[key] = choice
        program = choice.program
        if program.run is None:
            raise Uncompilable(program.reason)
        self._latest = program
        weights = self._program_weights(leaves, program.interface, choice.packings)
        launch = functools.partial(_launch, program.run, weights, choice.strides)
        try:
            outputs = cpu_graph.launch(launch, tensors)
        except RuntimeError as error:  # it has changed nothing, so the block's code can take over
            if is_out_of_memory(error):
                raise
            raise Uncompilable(reason_for(error, "running its program")) from error
        result, changed = arguments.unflatten(program.interface["outputs"], tensors + outputs)
        for where, contents in changed:
            arguments.refill(args[where] if isinstance(where, int) else kwargs[where], contents)
        return result

    def _evidence(
        self,
        call: BlockCall,
        interface: dict[str, Any],
        leaves: list[torch.Tensor],
        tensors: list[torch.Tensor],
    ) -> Evidence:
        strides = call.strides()
        given = list(map(conform, tensors, strides))

        def eager(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            if self.keeps is Keeps.SAME_SIZE:  # packing them again lets go of the pages read here
                forget_packed(leaves)
            # A twin has no gates, and the lists and dicts that it may write into are copies.
            twin, (args, kwargs) = (
                replicate(self.block),
                arguments.unflatten(call.structure, tensors),
            )
            result = type(twin).forward(twin, *args, **kwargs)
            containers = dict(enumerate(args)) | kwargs
            blanks: Any = defaultdict(list)
            _, changed = arguments.unflatten(interface["outputs"], blanks)
            return tensors_in((result, [containers[where] for where, _ in changed]))

        def run(native: Native, interface: dict[str, Any]) -> list[torch.Tensor]:
            packings = _packings(interface, call)
            outputs = native(self._inputs(leaves, given, strides, interface, packings))
            return tensors_in(arguments.unflatten(interface["outputs"], given + outputs))

        return Evidence(given, eager, run)

    def _inputs(
        self,
        leaves: list[torch.Tensor],
        tensors: list[torch.Tensor],
        strides: list[tuple[int, ...]],
        interface: dict[str, Any],
        packings: dict[int, list[Any]] | None = None,
    ) -> list[torch.Tensor]:
        weights = self._program_weights(leaves, interface, packings or {})
        return _conformed(weights, strides, tensors)

    def _program_weights(
        self, leaves: list[torch.Tensor], interface: dict[str, Any], packings: dict[int, list[Any]]
    ) -> Prepared:
        """Forms of a weight are left as functions, or each tape would keep a copy of its own."""
        weights: dict[int, Any] = dict(enumerate(leaves))
        to_fold = dict.fromkeys(interface["foldings"], folded)
        for position, geometry in packings.items() if self.keeps is not Keeps.NOTHING else ():
            if self.keeps is Keeps.ALL or position not in to_fold:
                fold = to_fold.pop(position, None)
                weights[position] = functools.partial(packed, leaves[position], geometry, fold)
        for position in to_fold:
            fold = functools.partial(folded, leaves[position])
            weights[position] = fold() if self.keeps is Keeps.ALL else fold
        for first, *others in interface["stacks"]:
            weights[first] = stacked([leaves[first], *map(weights.pop, others)])
        return list(weights.values())


def _checked(program: Program, evidence: Evidence) -> Program:
    """Compare at this call's sizes, since no guard covers a use such as `f"{size}"`."""
    assert program.run is not None
    reference = Reference(evidence, program.interface["tolerance"])
    try:
        fault = reference.fault(evidence.run(program.run, program.interface))
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        fault = reason_for(error, "running its program")
    return dataclasses.replace(program, run=None, reason=fault) if fault else program


def _packings(interface: dict[str, Any], call: BlockCall) -> dict[int, list[Any]]:
    return {
        position: [*geometry, list(evaluated(shape, call.sizes))]
        for position, *geometry, shape in interface["packings"]
    }


def _made(weight: torch.Tensor | Callable[[], torch.Tensor]) -> torch.Tensor:
    return weight if isinstance(weight, torch.Tensor) else weight()


def _conformed(weights: Prepared, strides: Any, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    # A program trusts strides and alignment blindly, and would give wrong numbers.
    return [*map(_made, weights), *map(conform, tensors, strides)]


def _launch(run: Any, weights: Prepared, strides: Any, tensors: list[torch.Tensor]) -> Any:
    return run(_conformed(weights, strides, tensors))
