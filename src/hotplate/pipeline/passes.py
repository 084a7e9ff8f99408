"""One pass through a component: make room, run, and recover when memory runs out."""

import contextlib
import copy
import functools
import gc
from collections.abc import Callable
from operator import is_
from typing import TYPE_CHECKING, Any

import torch

from hotplate.errors import BudgetError
from hotplate.pipeline import branches, conventions, footprints, tiling
from hotplate.pipeline.calls import Call
from hotplate.pipeline.gates import Gate
from hotplate.pipeline.joints import HARMLESS
from hotplate.pipeline.rehearsal import Rehearsal, rehearse
from hotplate.programs.arguments import Uncompilable, refill
from hotplate.programs.failures import is_out_of_memory
from hotplate.programs.library import Program, Request, Tally
from hotplate.programs.rewrites import holds_trials
from hotplate.residency.device import Memory
from hotplate.residency.manager import Activations
from hotplate.torch_private import (
    FakeTensor,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)
from hotplate.weights.unit import Unit

if TYPE_CHECKING:
    from hotplate.pipeline.component import Component


class Pass:
    def __init__(self, call: Call, gate: Gate, args: Any, kwargs: Any) -> None:
        self.call, self.gate, self.args, self.kwargs = call, gate, args, kwargs
        self.component: Component = gate.component
        self.manager, self.executor = self.component.manager, self.component.executor
        self._used: dict[Unit, None] = {}
        self._planned: set[Unit] = set()
        self._activations = Activations()
        self._rehearsal: Rehearsal | None = None
        self._has_built = False
        self._memory: Memory | None = None
        self.branch: branches.Branch | None = None
        self.has_step_cache = conventions.has_step_cache(self.component.root)
        self._own_kwargs = {k: v for k, v in kwargs.items() if k != branches.KEYWORD}

    def run(self) -> Any:
        """Only when streaming every weight leaves too little room does a VAE work in pieces."""
        module = self.gate.module
        remedies = tiling.remedies(module, self.gate.method)
        errors = []
        for note, settings in [("", {}), *remedies]:
            self._rehearsal = None
            try:
                with tiling.applied(module, settings):
                    if self.call.needs is not None:
                        self._require_too_much()
                    result = self._run_within_memory()
            except BudgetError as error:
                errors.append(error.with_traceback(None))
                continue
            if remedies:
                self.component.note(self.gate.method, note)
            return result
        least = min(errors, key=lambda error: error.needed)
        if self.call.needs is None or not self._rehearse().is_complete:
            raise least
        self.call.needs.append(least.needed)
        return self._blank_output()

    # A dry run, which finds the budget that a whole pipeline call needs

    def _require_too_much(self) -> None:
        activations = self._estimate()
        order = self.component.orders.of(self.gate)
        raise self.manager.too_small(self.manager.least(self.executor, order) + activations.needed)

    def _blank_output(self) -> Any:
        def blank(fake: torch.Tensor) -> torch.Tensor:
            return torch.zeros(fake.shape, dtype=fake.dtype, device=self.component.device)

        return _map_outputs(FakeTensor, blank, self._rehearse().output)

    # Memory

    def _run_within_memory(self) -> Any:
        device = self.manager.device
        shortages = 0
        while True:
            failures = device.failed_allocations()
            containers = [(c, copy.copy(c)) for c in _containers(self.args, self.kwargs)]
            try:
                self._prepare(shortages)
                return self._run_measured()
            except RuntimeError as error:
                ran_out = is_out_of_memory(error) or device.failed_allocations() > failures
                if device.is_host or not ran_out:
                    raise
            gc.collect()  # the failed pass's tensors hang on its frames
            for container, contents in containers:
                refill(container, contents)
            shortages += 1
            if not self.manager.ran_out(self.executor) and shortages > 1:
                raise BudgetError(
                    f"{device.torch_device} ran out of memory with every weight streamed; "
                    "stop other programs that use it, or use a smaller image or batch"
                )

    def _read_memory(self) -> Memory | None:
        self._memory = None if self.manager.device.is_host else self.manager.device.memory()
        return self._memory

    def _prepare(self, shortages: int) -> None:
        self._activations, memory = Activations(), self._read_memory()
        if shortages or self.manager.is_crowded(self.executor, memory):
            if self.component.library and holds_trials(self.component.device):
                # Merged products would take a second copy of weights that lie apart.
                self.executor.leave_home()
                self._read_memory()
            shape = self._shape()
            self._activations = (
                footprints.exactly(shape) or footprints.roughly(shape) or self._estimate()
            )
            if shortages > 1:  # the first may have come from another process, or a missing estimate
                wanted = max(2 * self._activations.wanted, self.manager.held_bytes() // 8)
                wanted = max(wanted, 2 * self.executor.reserve + 1)
                self._activations = Activations(self._activations.needed, wanted)
                footprints.remember(shape, self._activations)
        try:
            self._plan()
        except BudgetError:
            if (
                self.manager.device.is_host
                or footprints.exactly(self._shape()) == self._activations
            ):
                raise
            self._activations = self._estimate()  # a rough figure must not decide on tiling
            self._plan()

    def _plan(self) -> None:
        order = self.component.orders.of(self.gate)
        skipped, _, recorded = self.kwargs.get(branches.KEYWORD, ((), (), None))
        prefixes = tuple(f"{name}." for name in skipped)
        deep = {unit for unit in order if f"{unit.name}.".startswith(prefixes)}
        self.executor.expect(seldom=deep, skipped=deep if recorded else set())
        self.manager.prepare(self.executor, order, self._activations, self._memory)
        self._planned = set(order)

    def _shape(self) -> footprints.Shape:
        gate, component = self.gate, self.component
        entry = (component.architecture, gate.name, gate.method, tiling.settings_of(gate.module))
        return footprints.Shape.of((*entry, self.manager.device), self.args, self.kwargs)

    def _rehearse(self) -> Rehearsal:
        if self._rehearsal is None:
            self._rehearsal = rehearse(self.component, self.gate, self.args, self._own_kwargs)
        return self._rehearsal

    def _estimate(self) -> Activations:
        rehearsal, activations = self._rehearse(), footprints.UNKNOWN
        if rehearsal.is_complete:
            self.component.orders.learn(self.gate, list(rehearsal.order))
            transient = max(
                unit.transient_bytes(self.executor.recipe) for unit in self.executor.units
            )
            activations = footprints.from_peak(rehearsal.peak_bytes, transient)
        footprints.remember(self._shape(), activations)
        self._read_memory()  # the rehearsal took a while, and may have left tables behind
        return activations

    def _run_measured(self) -> Any:
        device, before = self.manager.device, self._memory
        is_unknown = self._activations == footprints.UNKNOWN
        if is_unknown:
            device.reset_peak()
        result = self._run_bound()
        held = self.manager.held_bytes()
        peak = sum(unit.nbytes for unit in self._used) if self.executor.in_place else held
        if before and (after := device.memory()):
            # The allocator's peak belongs to the user too, so it is read and not reset.
            is_new = is_unknown or after.peak > before.peak
            peak = after.peak if is_new else after.allocated
            measured = after.peak - after.allocated + sum(t.nbytes for t in _tensors(result))
            if is_unknown or (is_new and 0 < self._activations.wanted < measured):
                corrected = footprints.from_peak(measured, 0).wanted
                footprints.remember(self._shape(), Activations(self._activations.needed, corrected))
        self.component.record_peak(self.call, peak)
        return result

    # Running

    def _run_bound(self) -> Any:
        component, executor, gate = self.component, self.executor, self.gate
        assert executor.rest is not None
        self._used = {}
        try:
            component.current = self
            with executor.running_a_pass():
                args, kwargs = on_device(component.device, self.args, self.kwargs)
                graphs = component.graphs_for(gate)
                if graphs is not None and executor.has_current_copies:
                    switches = conventions.switches()
                    result = graphs.run(
                        gate.module, self._forward, args, kwargs, switches, self._may_capture
                    )
                else:
                    if graphs is not None:
                        graphs.expect_other_weights()
                    result = self._forward(*args, **kwargs)
        finally:
            component.current = None
        if self._used:
            component.orders.learn(gate, [unit for unit in self._used if unit is not executor.rest])
        return result

    def _forward(self, /, *args: Any, **kwargs: Any) -> Any:
        rest = self.executor.rest
        assert rest is not None
        if branch := kwargs.pop(branches.KEYWORD, None):
            skipped, deepest, recorded = branch
            self.branch = branches.Branch(
                branches.Cut(frozenset(skipped), frozenset(deepest)), recorded
            )
        # What is kept holds on to weights, and takes memory that streaming has better use for.
        is_kept = self.executor.is_resident and self.gate.is_step
        self.component.graphs.steady.begin(_tensors((args, kwargs)) if is_kept else ())
        if self.component.convolves_on_host and args and getattr(args[0], "ndim", 0) == 4:
            # On a CPU the input decides the layout of every convolution outside the programs.
            args = args[0].contiguous(memory_format=torch.channels_last), *args[1:]
        self.acquire(rest)
        result = self.gate(*args, **kwargs)
        self.executor.release(rest)
        is_handed_on = self.call.ledger and conventions.feeds_the_denoiser(self.gate.module)
        if self.component.channels_last and not is_handed_on:
            result = _contiguous(result)
        return (result, self.branch.recorded) if self.branch else result

    def _may_capture(self) -> bool:
        reasons = {block.reason for block in self.component.blocks.values()}
        if not self.executor.is_settled or reasons - {None, "", *HARMLESS}:
            return False
        if self.manager.device.is_host:
            return True
        # Each graph keeps its own activations for as long as it lives.
        memory = self.manager.device.memory()
        each = self.executor.reserve or (memory.total // 16 if memory else 0)
        return self.manager.spare_bytes(memory) >= (2 + self.component.graph_count) * each

    def acquire(self, unit: Unit) -> None:
        if unit not in self._planned and unit is not self.executor.rest:
            self.component.orders.learn(self.gate, [*self._used, unit])
            self._read_memory()
            # Activations that exist already are in that reading, and must not count twice.
            self._activations = Activations(0, self._activations.wanted)
            self._plan()
        self._used[unit] = None
        self.executor.acquire(unit)

    # Programs

    def obtain(self, request: Request) -> Program:
        """On the first miss, build everything that the whole pass lacks, all at once."""
        library, tally = self.component.library, Tally()
        assert library is not None
        try:
            program = library.find(request, tally)
            if program is None:
                self.call.libraries.add(library)
                library.prepare()
                library.build([request, *([] if self._has_built else self._coming())], tally)
                self._has_built = True
                program = library.find(request, tally)
        finally:
            self.component.credit(self.call, tally)
        assert program is not None
        return program

    def _coming(self) -> list[Request]:
        again = functools.partial(rehearse, self.component, self.gate, self.args)
        rehearsals = [self._rehearse(), *map(again, conventions.other_paddings(self._own_kwargs))]
        requests = []
        for (runner, _), call in (item for each in rehearsals for item in each.calls.items()):
            with contextlib.suppress(Uncompilable):
                state = runner.state(conventions.is_inert)
                requests.append(Request(runner.block, state, call))
        return requests


def on_device(device: torch.device, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Containers are rebuilt only if they must be, since a callee may add to the caller's."""
    if all(tensor.device == device for tensor in _tensors((args, kwargs))):
        return args, kwargs

    def moved(value: Any) -> Any:
        if all(tensor.device == device for tensor in _tensors(value)):
            return value
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)

    return tuple(map(moved, args)), {name: moved(value) for name, value in kwargs.items()}


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _containers(args: Any, kwargs: Any) -> list[Any]:
    return [value for value in (*args, *kwargs.values()) if type(value) in (list, dict)]


def _map_outputs(kind: type, function: Callable[[Any], Any], result: Any) -> Any:
    for leaf in tree_leaves(result):
        if hasattr(leaf, "logvar"):  # the distribution that a VAE's encoder returns
            vars(leaf).update(tree_map_only(kind, function, vars(leaf)))
    leaves, structure = tree_flatten(result)
    mapped = [function(leaf) if isinstance(leaf, kind) else leaf for leaf in leaves]
    return result if all(map(is_, mapped, leaves)) else tree_unflatten(mapped, structure)


def _contiguous(result: Any) -> Any:
    """Callers expect the layout that they get without us, and may `view` it."""
    return _map_outputs(torch.Tensor, lambda t: t.contiguous() if t.ndim == 4 else t, result)
