"""Estimating one forward's activations: from calls that are known, or else by a fake run."""

import contextlib
import functools
from collections.abc import Sequence

from hotplate.digests import digest
from hotplate.programs.failures import Uncompilable
from hotplate.programs.program import Request
from hotplate.residency.budget import Activations
from hotplate.runtime.activations import estimates, keys
from hotplate.runtime.activations.estimates import Estimates, Sizes
from hotplate.runtime.fake_run import FakeRun, fake_run
from hotplate.runtime.invocation import Invocation
from hotplate.runtime.library import Variant
from hotplate.runtime.state import PreparedModel, Resources


class Estimator:
    """Predicts what one invocation needs, without running it. It does no work until asked."""

    def __init__(
        self, invocation: Invocation, prepared: PreparedModel, resources: Resources
    ) -> None:
        self.invocation, self.prepared, self.resources = invocation, prepared, resources
        self._fake_run: FakeRun | None = None

    def fake_run(self) -> FakeRun:
        if self._fake_run is None:
            self._fake_run = fake_run(self.invocation, self.prepared, self.resources)
        return self._fake_run

    def requests(self) -> list[Request]:
        """Return the programs that the forward needs, with padding masks and without."""
        invocation, library = self.invocation, self.resources.library
        runs = [self.fake_run()]
        for kwargs in library.other_paddings(invocation.kwargs):
            runs.append(fake_run(invocation._replace(kwargs=kwargs), self.prepared, self.resources))
        requests = []
        for (runner, _), call in (item for run in runs for item in run.calls.items()):
            with contextlib.suppress(Uncompilable):
                requests.append(Request(runner.block, runner.state(library.is_inert), call))
        return requests

    # Activations

    def exactly(self) -> Activations:
        """Return the estimate from a fake run of this very call, in this process or an earlier."""
        known, sizes = self._known
        if sizes not in known.predicted:
            run, executor, needed = self.fake_run(), self.resources.executor, None
            if run.is_complete:
                self.prepared.order.learn(self.invocation, list(run.order))
                transient = max(group.transient_bytes(executor.layout) for group in executor.groups)
                needed = estimates.from_peak(run.peak_bytes, transient)
            known.add_predicted(sizes, needed, [group.name for group in run.order])
        return known.exactly(sizes) or estimates.UNKNOWN

    def cheaply(self, harmless: int) -> Activations | None:
        """Return an estimate that takes no fake run. Up to `harmless` bytes, any bound will do."""
        known, sizes = self._known
        exact = known.exactly(sizes)
        if exact and exact != estimates.UNKNOWN:
            return exact
        return known.roughly(sizes, harmless) or exact

    def correct(self, wanted: int) -> None:
        """Set this much aside for such calls, for as long as the process lives."""
        known, sizes = self._known
        known.add_measured(sizes, wanted)

    @functools.cached_property
    def _known(self) -> tuple[Estimates, Sizes]:
        """The estimates for this kind of call, under the variant that is applied at first use."""
        invocation, resources = self.invocation, self.resources
        state, fingerprint = resources.inspector.latest().state, resources.fingerprint
        model = fingerprint.of(invocation.model, state, resources.executor)
        kinds, sizes = keys.of_call(invocation, resources.device, resources.library)
        known = estimates.of(
            digest(model, kinds), resources.estimates_folder if fingerprint.is_complete else None
        )
        if known.order:
            groups = self.prepared.groups
            self.prepared.order.learn(invocation, [groups[name] for name in known.order])
        return known, sizes

    # Variants

    def variants(self) -> Sequence[Variant]:
        """Return the ways to run the forward, in the order in which to try them."""
        module, method = self.invocation.module, self.invocation.method
        return self.resources.library.variants(module, method, lambda: self._afresh()._excess())

    def min_budget(self) -> int:
        """Return the smallest budget that the forward fits in, under any of its variants."""
        manager, executor = self.resources.manager, self.resources.executor
        budgets = []
        for variant in self.variants():
            with variant.applied_to(self.invocation.module):
                needed = self._afresh().exactly().needed
            weights = executor.weight_sizes(self.prepared.order.of(self.invocation)).min_bytes
            budgets.append(manager.too_small(weights + needed).needed)
        return min(budgets)

    def _afresh(self) -> "Estimator":
        return Estimator(self.invocation, self.prepared, self.resources)

    def _excess(self) -> int:
        """Return by how much the forward exceeds the budget, or the device, if all blocks stream.

        It can turn tiles on, which change the image. So only the model, the call and that limit
        count: no reading of free memory, and no earlier measurement.
        """
        manager, executor = self.resources.manager, self.resources.executor
        if manager.fixed_limit() is None:
            return 0
        sizes_of = {group: group.nbytes + group.branch_bytes for group in executor.groups}
        weights = sizes_of.pop(executor.rest) + max(sizes_of.values(), default=0)
        known, sizes = self._known
        bound = known.at_most(sizes)
        if bound is not None and not manager.beyond_budget(weights + bound):
            return 0
        return manager.beyond_budget(weights + self.exactly().needed)
