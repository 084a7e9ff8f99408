"""Device memory for one pass: estimating its activations, planning around them, and measuring."""

import copy
import gc
from collections.abc import Callable
from typing import Any

from hotplate.errors import BudgetError
from hotplate.pipeline import branches
from hotplate.pipeline.calls import Call
from hotplate.pipeline.gates import Gate
from hotplate.pipeline.memory import footprints, tiling
from hotplate.pipeline.rehearsal import Rehearsal, rehearse
from hotplate.pipeline.values import tensors_in
from hotplate.programs.arguments import refill
from hotplate.programs.failures import is_out_of_memory
from hotplate.programs.rewrites import holds_trials
from hotplate.residency.allocator import Memory
from hotplate.residency.manager import Activations
from hotplate.weights.unit import Unit


class Room:
    def __init__(self, gate: Gate, args: Any, kwargs: Any) -> None:
        self._gate, self._args, self._kwargs = gate, args, kwargs
        self._component = gate.component
        self._manager, self._executor = gate.component.manager, gate.component.executor
        self.used: dict[Unit, None] = {}  # in the order of their use
        self.peak_bytes = 0
        self._planned: set[Unit] = set()
        self._activations = Activations()
        self._rehearsal: Rehearsal | None = None
        self._memory: Memory | None = None

    def rehearsal(self) -> Rehearsal:
        if self._rehearsal is None:
            self._rehearsal = rehearse(self._gate, self._args, self._kwargs)
        return self._rehearsal

    def shortage(self) -> BudgetError:
        """The error that the pass would give under a budget that is too small for it."""
        activations = self._estimate()
        least = self._manager.least(self._executor, self._component.orders.of(self._gate))
        return self._manager.too_small(least + activations.needed)

    def run(self, compute: Callable[[], Any], call: Call) -> Any:
        """Make room and `compute`. If memory runs out all the same, make more and start again."""
        device = self._manager.device
        given = (*self._args, *self._kwargs.values())
        shortages = 0
        while True:
            failures = device.failed_allocations()
            containers = [(c, copy.copy(c)) for c in given if type(c) in (list, dict)]
            try:
                self._prepare(shortages)
                return self._measured(compute)
            except RuntimeError as error:
                ran_out = is_out_of_memory(error) or device.failed_allocations() > failures
                if device.is_host or not ran_out:
                    raise
            call.stop_building()
            gc.collect()  # the failed pass's tensors hang on its frames
            for container, contents in containers:
                refill(container, contents)
            shortages += 1
            if not self._manager.ran_out(self._executor) and shortages > 1:
                raise BudgetError(
                    f"{device.torch_device} ran out of memory with every weight streamed; "
                    "stop other programs that use it, or use a smaller image or batch"
                )

    def acquire(self, unit: Unit) -> None:
        if unit not in self._planned and unit is not self._executor.rest:
            self._component.orders.learn(self._gate, [*self.used, unit])
            self._read_memory()
            # Activations that exist already are in that reading, and must not count twice.
            self._activations = Activations(0, self._activations.wanted)
            self._plan()
        self.used[unit] = None
        self._executor.acquire(unit)

    def _read_memory(self) -> None:
        self._memory = self._manager.reading()

    def _prepare(self, shortages: int) -> None:
        manager, executor = self._manager, self._executor
        self._activations, self.used = Activations(), {}
        self._read_memory()
        if shortages or manager.is_crowded(executor, self._memory):
            if self._component.library and holds_trials(self._component.device):
                # Merged products would take a second copy of weights that lie apart.
                executor.leave_home()
                self._read_memory()
            shape = self._shape()
            self._activations = (
                footprints.exactly(shape) or footprints.roughly(shape) or self._estimate()
            )
            if shortages > 1:  # the first may have come from another process, or a missing estimate
                wanted = max(2 * self._activations.wanted, manager.held_bytes() // 8)
                wanted = max(wanted, 2 * executor.reserve + 1)
                self._activations = Activations(self._activations.needed, wanted)
                footprints.remember(shape, self._activations)
        try:
            self._plan()
        except BudgetError:
            if manager.device.is_host or footprints.exactly(self._shape()) == self._activations:
                raise
            self._activations = self._estimate()  # a rough figure must not decide on tiling
            self._plan()

    def _plan(self) -> None:
        order = self._component.orders.of(self._gate)
        skipped, _, recorded = self._kwargs.get(branches.KEYWORD, ((), (), None))
        prefixes = tuple(f"{name}." for name in skipped)
        deep = {unit for unit in order if f"{unit.name}.".startswith(prefixes)}
        self._executor.expect(seldom=deep, skipped=deep if recorded else set())
        self._manager.prepare(self._executor, order, self._activations, self._memory)
        self._planned = set(order)

    def _shape(self) -> footprints.Shape:
        gate, architecture = self._gate, self._component.architecture
        entry = (architecture, gate.name, gate.method, tiling.settings_of(gate.module))
        return footprints.Shape.of((*entry, self._manager.device), self._args, self._kwargs)

    def _estimate(self) -> Activations:
        rehearsal, activations, executor = self.rehearsal(), footprints.UNKNOWN, self._executor
        if rehearsal.is_complete:
            self._component.orders.learn(self._gate, list(rehearsal.order))
            transient = max(unit.transient_bytes(executor.recipe) for unit in executor.units)
            activations = footprints.from_peak(rehearsal.peak_bytes, transient)
        footprints.remember(self._shape(), activations)
        self._read_memory()  # the rehearsal took a while, and may have left tables behind
        return activations

    def _measured(self, compute: Callable[[], Any]) -> Any:
        device, before = self._manager.device, self._memory
        is_unknown = self._activations == footprints.UNKNOWN
        if is_unknown:
            device.reset_peak()
        result = compute()
        if self.used:
            self._component.orders.learn(self._gate, list(self.used))
        if before and (after := device.memory()):
            # The allocator's peak belongs to the user too, so it is read and not reset.
            is_new = is_unknown or after.peak > before.peak
            self.peak_bytes = after.peak if is_new else after.allocated
            measured = after.peak - after.allocated + sum(t.nbytes for t in tensors_in(result))
            if is_unknown or (is_new and 0 < self._activations.wanted < measured):
                corrected = footprints.from_peak(measured, 0).wanted
                footprints.remember(self._shape(), Activations(self._activations.needed, corrected))
        elif self._executor.in_place:
            self.peak_bytes = sum(unit.nbytes for unit in self.used)
        else:
            self.peak_bytes = self._manager.held_bytes()
        return result
