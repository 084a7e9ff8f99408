"""Device memory for one pass: planning around its activations, measuring them, and running out."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any

from hotplate.errors import BudgetError
from hotplate.programs.compile_pool import bytes_for_workers
from hotplate.programs.failures import is_out_of_memory, is_surely_out_of_memory
from hotplate.programs.rewrites import autotunes
from hotplate.residency.allocator import Memory
from hotplate.residency.manager import Activations
from hotplate.runtime.activations import estimates
from hotplate.runtime.activations.estimator import Estimator
from hotplate.runtime.calls import Call
from hotplate.runtime.hooks import Gate
from hotplate.runtime.retry import Checkpoint, Rescue, Unrepeatable
from hotplate.step_cache import skips
from hotplate.torch_private import tensors_in
from hotplate.weights.group import WeightGroup

_NOT_REPEATED = (
    "{} ran out of memory, and the pass cannot be repeated: its hooks, step cache or custom code "
    "would act twice. Call again, and hotplate will make more room"
)


class Room:
    def __init__(self, gate: Gate, args: Any, kwargs: Any, call: Call) -> None:
        self._gate, self._args, self._kwargs, self._call = gate, args, kwargs, call
        self._component = gate.component
        self._manager, self._executor = gate.component.manager, gate.component.executor
        self._device = self._manager.device
        self.estimator = Estimator(gate, args, kwargs)
        self.rescue = Rescue(self._device.torch_device)
        self.used: dict[WeightGroup, None] = {}  # in the order of their use
        self.peak_bytes = 0
        self._planned: set[WeightGroup] = set()
        self._activations = Activations()
        self._memory: Memory | None = None
        self._failures = 0  # the device's count, as of the latest look
        self._is_crowded = self._is_hopeless = self._was_replanned = False

    def shortage(self) -> BudgetError:
        """The error that the pass would give under a budget that is too small for it."""
        needed = self.estimator.exactly().needed
        least = self._manager.least(self._executor, self._component.orders.of(self._gate))
        return self._manager.too_small(least + needed)

    def run(self, compute: Callable[[], Any], is_untried: bool) -> Any:
        """Make room and `compute`. If memory runs out all the same, make more and go on.

        `is_untried` says that no pass like this one has run yet.
        """
        if self._device.is_host:
            self._prepare(0)
            return self._measured(compute)
        checkpoint = Checkpoint(self._args, self._kwargs, self._device.torch_device)
        self._failures, shortages = self._device.failed_allocations(), 0
        while True:
            try:
                self._prepare(shortages)
                if self._needs_rescue(checkpoint, is_untried):
                    result = self._measured(lambda: self.rescue.watch(self, compute))
                else:
                    result = self._measured(compute)
                break
            except BudgetError as error:
                if self._rewind(checkpoint):
                    raise
                raise Unrepeatable(str(error), error.needed) from None
            except RuntimeError as error:
                self.note_failure(error, shortages)
                if not self._rewind(checkpoint):
                    if not is_surely_out_of_memory(error):
                        raise
                    raise Unrepeatable(_NOT_REPEATED.format(self._device.torch_device)) from error
            self._clear_away()
            shortages += 1
        if shortages > 1 and self._activations != estimates.UNKNOWN:
            self.estimator.correct(self._activations.wanted)
        if self._was_replanned:  # around activations that are gone now
            self._executor.forget_plan()
        return result

    def acquire(self, group: WeightGroup) -> None:
        self.rescue.insist(self._acquire, (group,), {})

    def _acquire(self, group: WeightGroup) -> None:
        if group not in self._planned and group is not self._executor.rest:
            self._component.orders.learn(self._gate, [*self.used, group])
            self._read_memory()
            # Activations that exist already are in that reading, and must not count twice.
            self._plan(Activations(0, self._activations.wanted))
        self._executor.acquire(group)
        self.used[group] = None

    def release(self, group: WeightGroup) -> None:
        self.rescue.insist(self._executor.release, (group,), {})

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Lend build workers the memory of weights, which return much faster than a build ends."""
        has_evicted = self._manager.free_for_others(bytes_for_workers(), self._executor)
        yield
        if has_evicted:
            self._replan(self._activations.wanted)

    # Planning

    def _read_memory(self) -> None:
        self._memory = self._manager.reading()

    def _prepare(self, shortages: int) -> None:
        manager, executor = self._manager, self._executor
        self._activations, self.used = Activations(), {}
        self._read_memory()
        self._is_crowded = bool(shortages) or manager.is_crowded(executor, self._memory)
        if not self._is_crowded:
            self._plan(self._activations)
            return
        if self._component.library and autotunes(self._component.device):
            # Merged products would take a second copy of weights that lie apart.
            executor.leave_home()
            self._read_memory()
        harmless = manager.harmless_reserve(executor, self._memory)
        # The first shortage may have come from another process, or from a missing estimate.
        at_least = self._larger_reserve() if shortages > 1 else 0
        if cheap := self.estimator.cheaply(harmless):
            with contextlib.suppress(BudgetError):  # a bound must not cause an error
                self._plan_for(cheap, at_least)
                return
        exact = self.estimator.exactly()
        self._read_memory()  # a fake run takes a while, and may leave tables behind
        self._plan_for(exact, at_least)

    def _plan_for(self, estimate: Activations, at_least: int) -> None:
        self._activations = Activations(estimate.needed, max(estimate.wanted, at_least))
        self._plan(self._activations)

    def _replan(self, wanted: int) -> None:
        """In the middle of the pass."""
        self._was_replanned = True
        self._read_memory()
        self._plan(Activations(0, wanted))

    def _plan(self, activations: Activations) -> None:
        order = self._component.orders.of(self._gate)
        asked = skips.read(self._kwargs)
        skipped, recorded = (asked.modules, asked.is_skipping) if asked else ((), False)
        prefixes = tuple(f"{name}." for name in skipped)
        deep = {group for group in order if f"{group.name}.".startswith(prefixes)}
        self._executor.expect(seldom=deep, skipped=deep if recorded else set())
        self._manager.prepare(self._executor, order, activations, self._memory)
        self._planned = set(order)

    def _measured(self, compute: Callable[[], Any]) -> Any:
        device, before = self._device, self._memory
        is_unknown = self._activations == estimates.UNKNOWN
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
            # Weights that left during the pass would be taken for activations.
            is_larger = is_new and 0 < self._activations.wanted < measured
            if (is_unknown or is_larger) and not self._was_replanned:
                self.estimator.correct(estimates.from_peak(measured))
        elif self._executor.in_place:
            self.peak_bytes = sum(group.nbytes for group in self.used)
        else:
            self.peak_bytes = self._manager.held_bytes()
        return result

    # Running out

    def _needs_rescue(self, checkpoint: Checkpoint, is_untried: bool) -> bool:
        """A rescue slows each eager operation, so a pass that is known to fit goes without."""
        inspection = self._component.inspector.latest()
        if inspection.is_stock and checkpoint.is_whole:
            return False
        return is_untried or self._is_crowded or not self._memory or inspection.is_unpredictable

    def _rewind(self, checkpoint: Checkpoint) -> bool:
        """Undo the failed pass, or return False if a second one would show."""
        if not self.used:
            return True
        inspector = self._component.inspector
        inspector.expire()
        modules = self._gate.module.modules()
        learns = any(m.training and getattr(m, "track_running_stats", False) for m in modules)
        return inspector.current().is_stock and not learns and checkpoint.restore()

    def note_failure(self, error: RuntimeError, earlier: int) -> None:
        """Raise `error` again unless memory may be its cause. `earlier` tries have failed too."""
        before, self._failures = self._failures, self._device.failed_allocations()
        is_sure = is_surely_out_of_memory(error) or self._failures > before
        if not is_sure and not is_out_of_memory(error):
            raise error
        self._is_hopeless = not self._manager.ran_out(self._executor) and earlier > 0
        if self._is_hopeless and not is_sure:  # so the library's error has another cause
            raise error

    def _clear_away(self) -> None:
        self._call.stop_building()
        gc.collect()  # the failed try's tensors hang on its frames
        self._device.release()  # cuDNN and cuBLAS allocate outside torch's cache too
        if self._is_hopeless:
            raise BudgetError(
                f"{self._device.torch_device} ran out of memory with every weight streamed; "
                "stop other programs that use it, or use a smaller image or batch"
                + self._manager.advice_on_tiles()
            )

    def _larger_reserve(self) -> int:
        return max(2 * self._executor.reserve + 1, self._manager.held_bytes() // 8)

    def make_more_room(self) -> None:
        """For an operation that is about to be repeated."""
        self._clear_away()
        if needed := self._activations.needed:  # or each later step might run out here as well
            self.estimator.correct(max(self._activations.wanted, needed + needed // 2))
        self._replan(self._larger_reserve())
