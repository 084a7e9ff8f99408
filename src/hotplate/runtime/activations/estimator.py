"""Estimating one pass's activations: from calls that are known, or else by a fake run."""

import functools
from typing import Any

from hotplate.digests import digest
from hotplate.hf import tiling
from hotplate.residency.manager import Activations
from hotplate.runtime.activations import estimates, keys
from hotplate.runtime.activations.estimates import Footprints, Sizes
from hotplate.runtime.fake_run import FakeRun, rehearse
from hotplate.runtime.hooks import Gate


class Estimator:
    def __init__(self, gate: Gate, args: Any, kwargs: Any) -> None:
        self._gate, self._args, self._kwargs = gate, args, kwargs
        self._component = gate.component
        self._rehearsal: FakeRun | None = None

    def rehearsal(self) -> FakeRun:
        if self._rehearsal is None:
            self._rehearsal = rehearse(self._gate, self._args, self._kwargs)
        return self._rehearsal

    @functools.cached_property
    def _known(self) -> tuple[Footprints, Sizes]:
        gate, component = self._gate, self._component
        state, fingerprint = component.inspector.latest().state, component.fingerprint
        model = fingerprint.of(component.root, state, component.executor)
        kinds, sizes = keys.of_call(component.device, self._args, self._kwargs)
        key = digest(model, gate.name, gate.method, tiling.settings_of(gate.module), kinds)
        known = estimates.of(key, component.records if fingerprint.is_complete else None)
        if known.order:
            component.orders.learn(gate, [component.groups[name] for name in known.order])
        return known, sizes

    def exactly(self) -> Activations:
        """By a fake run of this very call, in this process or an earlier one."""
        known, sizes = self._known
        if sizes not in known.rehearsed:
            rehearsal, executor, needed = self.rehearsal(), self._component.executor, None
            if rehearsal.is_complete:
                self._component.orders.learn(self._gate, list(rehearsal.order))
                transient = max(group.transient_bytes(executor.layout) for group in executor.groups)
                needed = estimates.from_peak(rehearsal.peak_bytes, transient)
            known.add_rehearsed(sizes, needed, [group.name for group in rehearsal.order])
        return known.exactly(sizes) or estimates.UNKNOWN

    def cheaply(self, harmless: int) -> Activations | None:
        """With no fake run, if that can be done. Up to `harmless` bytes, any bound will do."""
        known, sizes = self._known
        exact = known.exactly(sizes)
        if exact and exact != estimates.UNKNOWN:
            return exact
        return known.roughly(sizes, harmless) or exact

    def correct(self, wanted: int) -> None:
        """Set this much aside for such calls, for as long as the process lives."""
        known, sizes = self._known
        known.add_measured(sizes, wanted)

    def beyond_budget(self) -> int:
        """By how much the pass exceeds the budget, or the device, with every block streamed.

        Only the model, the call and that limit count: no reading, and no earlier measurement.
        """
        manager, executor = self._component.manager, self._component.executor
        if manager.fixed_limit() is None:
            return 0
        blocks = [u.nbytes + u.branch_bytes for u in executor.groups if u is not executor.rest]
        weights = executor.rest.nbytes + executor.rest.branch_bytes + max(blocks, default=0)
        known, sizes = self._known
        bound = known.at_most(sizes)
        if bound is not None and not manager.beyond_budget(weights + bound):
            return 0
        return manager.beyond_budget(weights + self.exactly().needed)
