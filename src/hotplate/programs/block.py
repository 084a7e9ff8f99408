"""Runs one block through whichever program its guards choose."""

import functools
from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn

from hotplate.programs import arguments, cpu_graph
from hotplate.programs.call import BlockCall, Form, WeightSignature
from hotplate.programs.failures import Uncompilable, is_out_of_memory, reason_for
from hotplate.programs.first_use import EagerReference
from hotplate.programs.inputs import InputPlan, LazyWeights
from hotplate.programs.interface import Interface, Rewrites
from hotplate.programs.program import (
    Native,
    NativeProgram,
    NoProgram,
    Pending,
    Program,
    Request,
    SampleCall,
)
from hotplate.programs.shadow import shadow_of, weight_tables
from hotplate.programs.state import State
from hotplate.torch_private import is_observed, numerics, tensors_in
from hotplate.weights.derived import DerivedWeights
from hotplate.weights.flatten import flatten
from hotplate.weights.layout import conform

_REMEMBERED_CALLS = 64

# The structure of a call's arguments, the dtypes and shapes of its tensors, and the switches.
CallKey = tuple[arguments.Structure, tuple[Any, ...], tuple[Any, ...]]


class _Choice(NamedTuple):
    """The program for all calls with one key, so that its guards are evaluated only once."""

    program: NativeProgram
    plan: InputPlan

    def launch(self, weights: LazyWeights, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return self.program.run(self.plan.inputs(weights, tensors))


class BlockRunner:
    """Reads the weights that the block holds at the moment, and knows nothing of their source.

    Its methods raise `Uncompilable` where the block has to run its own code instead.
    """

    def __init__(self, block: nn.Module, device: torch.device, channels_last: bool) -> None:
        self.block, self.device = block, device
        self.derived: DerivedWeights | None = None  # keeps the forms that programs take
        convolutional = any(isinstance(m, nn.Conv2d | nn.GroupNorm) for m in block.modules())
        self._channels_last = channels_last and convolutional
        self._state: State | None = None
        self._tables: dict[str, dict[str, Any]] = {}
        # The weights' signature, after a raw form of it that is quick to compare.
        self._weights: tuple[list[Any], WeightSignature] | None = None
        self._choices: dict[CallKey, _Choice | NoProgram] = {}
        self._latest: NativeProgram | None = None

    @property
    def rewrites(self) -> Rewrites | None:
        """What the program that ran last has and lacks. None before one has run."""
        return self._latest.interface.summary() if self._latest else None

    def state(self, is_inert: Callable[[Any], bool]) -> State:
        """Return the block's current state. Raise if it holds something that a program would drop.

        `is_inert` tells the forward hooks that a program may skip.
        """
        state = self._state
        if state is None or state.watch.changed():
            state = self._state = State(self.block)
            self._tables, self._weights = weight_tables(self.block), None
            self._choices.clear()
        if not all(map(is_inert, state.hooks)):
            raise Uncompilable("a module inside it has a forward hook")
        if is_observed():
            raise Uncompilable(
                "a global module hook, or a mode that sees each operation, is active"
            )
        if state.replaced:
            raise Uncompilable("a module inside it has had its forward replaced")
        if obstacle := state.obstacle():
            raise Uncompilable(obstacle)
        return state

    def run(
        self,
        state: State,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        switches: tuple[Any, ...],
        obtain: Callable[[Request], Program],
    ) -> Any:
        """Return what the block's forward would. `obtain` is asked once for each kind of call.

        `switches` are any process-wide settings, beyond torch's own, that the block's code reads.
        """
        key, tensors, leaves = self.describe(self._tables, args, kwargs, switches)
        if state.reads_attribute_of(chain(tensors, leaves)):
            raise Uncompilable("its code reads an attribute that was put on a tensor")
        choice = self._choices.get(key)
        if choice is None or (isinstance(choice, Pending) and choice.expired.is_set()):
            choice = self._choose(
                Request(self.block, state, self.call(key)), obtain, leaves, tensors
            )
            if len(self._choices) >= _REMEMBERED_CALLS:
                self._choices.clear()
            self._choices[key] = choice
        if isinstance(choice, NoProgram):
            raise Uncompilable(choice.reason)

        self._latest = program = choice.program
        weights = choice.plan.weights(leaves, self.derived)
        try:
            outputs = choice.launch(weights, tensors)
        except RuntimeError as error:  # it has changed nothing, so the block's code can take over
            if is_out_of_memory(error):
                raise
            raise Uncompilable(reason_for(error, "running its program")) from error
        if recording := cpu_graph.current_recording():
            recording.add_program(functools.partial(choice.launch, weights), tensors, outputs)

        result, changed = arguments.unflatten(program.interface.outputs, tensors + outputs)
        for where, contents in changed:
            arguments.refill(args[where] if isinstance(where, int) else kwargs[where], contents)
        return result

    def describe(
        self, tables: dict[str, dict[str, Any]], args: Any, kwargs: Any, switches: tuple[Any, ...]
    ) -> tuple[CallKey, list[torch.Tensor], list[torch.Tensor]]:
        """Return a key for the call, its tensors, and the plain tensors of the weights.

        `tables` are the `weight_tables` of the block, or of a shadow of it.
        """
        tensors: list[torch.Tensor] = []
        structure = arguments.flatten((args, kwargs), tensors)
        leaves: list[torch.Tensor] = []
        slots = [w for table in tables.values() if table for w in table.values()]
        # A LoRA's factors beside a quantized weight follow the arguments, so any rank will do.
        wrappers = [w is not None and flatten(w, leaves, tensors) for w in slots]
        forms = [(leaf.dtype, leaf.shape, leaf.stride()) for leaf in leaves]
        if self._weights is None or self._weights[0] != [wrappers, forms]:
            paths = [f"{at}:{k}" for at, t in tables.items() for k, w in t.items() if w is not None]
            signature = WeightSignature(
                tuple(paths),
                tuple(wrapper for wrapper in wrappers if wrapper is not False),
                tuple(Form(dtype, tuple(shape), stride) for dtype, shape, stride in forms),
            )
            self._weights = [wrappers, forms], signature
            self._choices.clear()
        devices = [tensor.device for tensor in (*tensors, *leaves)]
        if devices.count(self.device) != len(devices):
            raise Uncompilable(f"it is given a tensor that is not on {self.device}")
        described = tuple([(tensor.dtype, tensor.shape) for tensor in tensors])
        return (structure, described, numerics(self.device.type) + switches), tensors, leaves

    def call(self, key: CallKey) -> BlockCall:
        """Spell out the key that `describe` has just returned."""
        assert self._weights is not None
        structure, described, switches = key
        dtypes, shapes = tuple(d for d, _ in described), tuple(tuple(s) for _, s in described)
        feature_map = self._channels_last and bool(shapes) and len(shapes[0]) == 4
        return BlockCall(
            self.device, self._weights[1], structure, dtypes, shapes, feature_map, switches
        )

    # A call of a new kind

    def _choose(
        self,
        request: Request,
        obtain: Callable[[Request], Program],
        leaves: list[torch.Tensor],
        tensors: list[torch.Tensor],
    ) -> _Choice | NoProgram:
        """Get the program for a call, and take it through any checks that it still needs."""
        program = obtain(request)
        while isinstance(program, NativeProgram) and program.first_use:
            sample = self._sample(request.call, program.interface, leaves, tensors)
            program = program.first_use(request, sample) or obtain(request)
        if isinstance(program, NoProgram):
            return program
        # No guard covers a use such as `f"{size}"`, so such code is compared at every size.
        if request.state.has_foreign_use_of_sizes():
            sample = self._sample(request.call, program.interface, leaves, tensors)
            if fault := _fault_of(program, sample):
                return NoProgram(program.guards, fault)
        return _Choice(program, InputPlan(program.interface, request.call))

    def _sample(
        self,
        call: BlockCall,
        interface: Interface,
        leaves: list[torch.Tensor],
        tensors: list[torch.Tensor],
    ) -> SampleCall:
        """Make this call repeatable, by the block's own code and by any program."""
        given = list(map(conform, tensors, call.strides()))

        def run_eager(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            if self.derived:
                self.derived.yield_to_weights()
            # A shadow has none of our hooks, and the lists and dicts that it may change are copies.
            shadow = shadow_of(self.block)
            args, kwargs = arguments.unflatten(call.structure, tensors)
            result = type(shadow).forward(shadow, *args, **kwargs)
            containers = dict(enumerate(args)) | kwargs
            blanks: Any = defaultdict(list)
            _, changed = arguments.unflatten(interface.outputs, blanks)
            return tensors_in((result, [containers[where] for where, _ in changed]))

        def run_native(native: Native, interface: Interface) -> list[torch.Tensor]:
            plan = InputPlan(interface, call)
            outputs = native(plan.inputs(plan.weights(leaves, self.derived), given))
            return tensors_in(arguments.unflatten(interface.outputs, given + outputs))

        return SampleCall(given, run_eager, run_native)


def _fault_of(program: NativeProgram, sample: SampleCall) -> str:
    """Return how `program` fails on this very call, or "". Nothing is recorded."""
    reference = EagerReference(sample, program.interface.tolerance)
    try:
        return reference.fault(sample.run_native(program.run, program.interface))
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return reason_for(error, "running its program")
