"""Device memory for one attempt at a forward: planning it, measuring it, and running out.

The device's manager decides which weights stay. This tells it how much room activations need.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

from hotplate.errors import BudgetError
from hotplate.programs.compile_pool import bytes_for_workers
from hotplate.programs.failures import is_out_of_memory, is_surely_out_of_memory
from hotplate.programs.rewrites import autotunes
from hotplate.residency.budget import Activations, Memory
from hotplate.runtime import background
from hotplate.runtime.activations import estimates
from hotplate.runtime.activations.estimator import Estimator
from hotplate.runtime.state import Resources
from hotplate.step_cache import skips
from hotplate.torch_private import tensors_in
from hotplate.weights.group import WeightGroup


class ActivationPlanner:
    """Call `plan`, then `acquire` for each weight group, and then `finish` or `note_failure`.

    `oom_count` says how many earlier attempts have run out of memory.
    """

    def __init__(
        self, estimator: Estimator, oom_count: int, stop_building: Callable[[], None]
    ) -> None:
        resources = estimator.resources
        self.estimator, self._oom_count, self._stop_building = estimator, oom_count, stop_building
        self._invocation, self._order = estimator.invocation, estimator.prepared.order
        self._manager, self._executor = resources.manager, resources.executor
        self._backend = resources.backend
        self._used: dict[WeightGroup, None] = {}  # in the order of their use
        self._planned: set[WeightGroup] = set()
        self._activations = Activations()
        self._memory: Memory | None = None  # the latest reading
        self._at_start: Memory | None = None
        self._failures = self._backend.failed_allocations()
        self._is_crowded = self._is_hopeless = self._was_replanned = False

    @property
    def has_started(self) -> bool:
        """Whether any of the model's code may have run."""
        return bool(self._used)

    @property
    def is_tight(self) -> bool:
        """Whether memory is short, or the device does not say."""
        return self._is_crowded or not self._memory

    # Planning

    def plan(self) -> None:
        """Make room for the forward. Activations are estimated only if the device is crowded."""
        self._memory = self._backend.memory()
        self._is_crowded = bool(self._oom_count) or self._manager.is_crowded(
            self._executor, self._memory
        )
        if self._is_crowded:
            self._plan_by_estimate()
        else:
            self._plan(self._activations)
        self._at_start = self._memory
        if self._activations == estimates.UNKNOWN:
            self._backend.reset_peak()  # so the forward measures itself

    def _plan_by_estimate(self) -> None:
        manager, executor, resources = self._manager, self._executor, self.estimator.resources
        if resources.programs and autotunes(resources.device):
            # Merged matmuls would take a second copy of weights that lie apart.
            executor.evict_sources()
            self._memory = self._backend.memory()
        harmless = manager.harmless_reserve(executor, self._memory)
        # The first failure may have come from another process, or from a missing estimate.
        at_least = manager.larger_reserve(executor) if self._oom_count > 1 else 0
        if cheap := self.estimator.cheaply(harmless):
            with contextlib.suppress(BudgetError):  # a bound must not cause an error
                return self._plan_for(cheap, at_least)
        exact = self.estimator.exactly()
        self._memory = self._backend.memory()  # a fake run takes a while, and may cache tables
        return self._plan_for(exact, at_least)

    def _plan_for(self, estimate: Activations, at_least: int) -> None:
        self._activations = Activations(estimate.needed, max(estimate.wanted, at_least))
        self._plan(self._activations)

    def _plan_midway(self, wanted: int) -> None:
        # Activations that exist already are in this reading, and must not count twice.
        self._memory = self._backend.memory()
        self._plan(Activations(0, wanted))

    def _plan(self, activations: Activations) -> None:
        order = self._order.of(self._invocation)
        seldom: set[WeightGroup] = set()
        if asked := skips.read(self._invocation.kwargs):
            prefixes = tuple(f"{name}." for name in asked.modules)
            seldom = {group for group in order if f"{group.name}.".startswith(prefixes)}
        skipped = seldom if asked and asked.is_skipping else set()
        self._manager.prepare(self._executor, order, activations, self._memory, seldom, skipped)
        self._planned = {self._executor.rest, *order}

    # Running

    def acquire(self, group: WeightGroup) -> None:
        """Bind `group`'s device weights, after a new plan if it was not expected."""
        if group not in self._planned:
            self._order.learn(self._invocation, [*self._used, group])
            self._plan_midway(self._activations.wanted)
        self._executor.acquire(group)
        self._used[group] = None

    @contextlib.contextmanager
    def lending_to_builds(self) -> Iterator[None]:
        """Lend build workers the memory of weights, which return much faster than a build ends."""
        has_evicted = self._manager.free_for_others(bytes_for_workers(), self._executor)
        yield
        if has_evicted:
            self._was_replanned = True
            self._plan_midway(self._activations.wanted)

    def finish(self, result: Any) -> int:
        """Learn from a forward that has succeeded, and return its peak of device memory."""
        if self._used:
            self._order.learn(self._invocation, list(self._used))
        peak_bytes = self._measure(result)
        if self._oom_count > 1 and self._activations != estimates.UNKNOWN:
            self.estimator.correct(self._activations.wanted)
        if self._was_replanned:  # around activations that are gone now
            self._executor.forget_plan()
        return peak_bytes

    def _measure(self, result: Any) -> int:
        before = self._at_start
        if not before or not (after := self._backend.memory()):
            return self._manager.peak_weight_bytes(self._used)
        # The allocator's peak belongs to the user too, so it is reset only where nothing is known.
        is_unknown = self._activations == estimates.UNKNOWN
        is_new = is_unknown or after.peak > before.peak
        measured = after.peak - after.allocated + sum(t.nbytes for t in tensors_in(result))
        is_larger = is_new and 0 < self._activations.wanted < measured
        # Weights that left during the forward would be taken for activations.
        if (is_unknown or is_larger) and not self._was_replanned:
            self.estimator.correct(estimates.from_peak(measured))
        return after.peak if is_new else after.allocated

    # Running out

    def note_failure(self, error: RuntimeError, earlier: int) -> bool:
        """Return whether lack of memory may have caused `error`, after `earlier` such failures."""
        if not self._backend.counts_activations:
            return False
        before, self._failures = self._failures, self._backend.failed_allocations()
        is_sure = is_surely_out_of_memory(error) or self._failures > before
        if not is_sure and not is_out_of_memory(error):
            return False
        self._is_hopeless = not self._manager.ran_out(self._executor) and earlier > 0
        return is_sure or not self._is_hopeless  # or else the library's error has another cause

    def clear_away(self) -> None:
        """Free what a failure has left behind. Raise if no leaner plan remains."""
        self._stop_building()
        gc.collect()  # the failed attempt's tensors hang on its frames
        self._backend.release()  # cuDNN and cuBLAS allocate outside torch's cache too
        if self._is_hopeless and not background.give_way(self._manager):
            raise BudgetError(
                f"{self._backend.torch_device} ran out of memory with every weight streamed; "
                "stop other programs that use it, or use a smaller image or batch"
                + self._manager.advice_on_tiles()
            )

    def make_more_room(self) -> None:
        """Plan again in the middle of the forward, for an operation that will be repeated."""
        self.clear_away()
        if needed := self._activations.needed:  # or each later step might run out here as well
            self.estimator.correct(max(self._activations.wanted, needed + needed // 2))
        self._was_replanned = True
        self._plan_midway(self._manager.larger_reserve(self._executor))


class AutogradPlanner:
    """Makes room for a forward that keeps all its activations, whose size is unknown.

    Idle models give way only as far as the weights need, or else `evicts_all`.
    """

    def __init__(self, resources: Resources, evicts_all: bool) -> None:
        self._resources, self._evicts_all = resources, evicts_all
        self.has_started = False

    def plan(self, groups: list[WeightGroup]) -> None:
        manager = self._resources.manager
        if self._evicts_all:
            manager.evict_idle()
        else:
            manager.make_room(sum(group.nbytes for group in groups), but=self._resources.executor)
        # With no attempt to follow this one, there is nothing to rewind for.
        self.has_started = not self._evicts_all

    def note_failure(self, error: RuntimeError, earlier: int) -> bool:
        return self._resources.backend.counts_activations and is_out_of_memory(error)

    def clear_away(self) -> None:
        gc.collect()  # the failed attempt's tensors hang on its frames
        if self._evicts_all:
            device, label = self._resources.device, self._resources.notices.label
            raise BudgetError(
                f"{device} has too little memory for {label} while gradients are recorded, which "
                "keeps all its weights and activations; call it under torch.no_grad()"
            )
