"""One manager for each device: it holds the budget, and evicts some models to make room for others.

It reads the state of the device and its executors, asks `budget` and `planner`, and acts.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Sequence, Set
from time import monotonic

import torch

from hotplate import forks
from hotplate.errors import BudgetError
from hotplate.residency import budget, budget_errors, planner
from hotplate.residency.backends import Backend, backend_class
from hotplate.residency.budget import UNLIMITED, Activations, DeviceState, Memory
from hotplate.residency.executor import Executor, Offload
from hotplate.residency.planner import CurrentPlan, Decision, Demand, Occupants, Shortfall
from hotplate.sizes import Share
from hotplate.weights.group import WeightGroup

# A learned ceiling expires, since its cause may have been another process or one large image.
_CEILING_SECONDS = 300

_managers: dict[torch.device, "Manager"] = {}
_creation = forks.Lock()


def manager_for(device: torch.device) -> "Manager":
    """Return this process's manager of `device`, which all pipelines on it share."""
    with _creation:
        if device not in _managers:
            _managers[device] = Manager(backend_class(device)(device))
        return _managers[device]


class Manager:
    """Shares one device's memory among the models on it. Hold `lock` to use it.

    Reading the device takes time, so methods on a step's path are given a fresh reading, `memory`.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.lock = forks.Lock(backend.torch_device.type)
        self.budget: int | None = None
        self.loader = backend.loader(has_budget=False)
        self._executors: weakref.WeakSet[Executor] = weakref.WeakSet()
        self._clock = itertools.count(1)
        self._call_began = self._caller_bytes = 0
        self._ceiling, self._ceiling_expires = UNLIMITED, 0.0
        self._lent, self._ceiling_while_lending = 0, UNLIMITED

    # Settings

    def add(self, executor: Executor) -> None:
        """Put a model under this device's budget, until it is removed or collected."""
        executor.use(self.loader, self.budget, self._make_room_for_derived)
        self._executors.add(executor)

    def remove(self, executor: Executor) -> None:
        self._executors.discard(executor)

    def in_bytes(self, memory: int | Share | None) -> int | None:
        """Turn the `memory` option into a budget."""
        if not isinstance(memory, Share):
            return memory
        if (total := self.backend.total_bytes()) is None:
            raise BudgetError(
                f"memory cannot be a share on {self.backend.torch_device}, which does not report "
                'its size; give an amount such as "8GiB"'
            )
        return int(memory.fraction * total)

    def set_budget(self, nbytes: int | None) -> None:
        """Change the budget, and evict at once what exceeds it."""
        with self.lock:
            self.budget, self._ceiling = nbytes, UNLIMITED
            self.loader = self.backend.loader(has_budget=nbytes is not None)
            for executor in self._executors:
                executor.use(self.loader, nbytes, self._make_room_for_derived)
            self._evict(-self.spare_bytes(self.backend.memory()))
            self.backend.release()

    # Questions

    def _state(self, memory: Memory | None) -> DeviceState:
        return DeviceState(
            self.budget,
            memory,
            self.held_bytes(),
            self.backend.counts_activations,
            self._caller_bytes,
            self.backend.workspace_bytes,
            min(self._ceiling, self._ceiling_while_lending),
        )

    def _fixed_state(self) -> DeviceState:
        """Return the state for `fixed_limit`, which needs a reading only without a budget."""
        return self._state(self.backend.memory() if self.budget is None else None)

    def held_bytes(self) -> int:
        """Return the device memory that the weights of all models take."""
        return sum([executor.held_bytes for executor in self._executors])

    def peak_weight_bytes(self, used: Iterable[WeightGroup]) -> int:
        """Return what stands for the peak of a pass over `used`, on a device without figures."""
        return self.loader.device_bytes(used, self.held_bytes())

    def spare_bytes(self, memory: Memory | None) -> int:
        """Return how much can be allocated without evicting."""
        return budget.spare(self._state(memory))

    def fixed_limit(self) -> int | None:
        """Return the limit on a pass that no other process can change."""
        return budget.fixed_limit(self._fixed_state())

    def beyond_budget(self, nbytes: int) -> int:
        """Return by how much a pass of `nbytes` exceeds `fixed_limit`, whatever is free now."""
        return budget.beyond_budget(self._fixed_state(), nbytes)

    def is_crowded(self, executor: Executor, memory: Memory | None) -> bool:
        """Tell whether activations must be estimated, since weights may leave too little room."""
        missing = executor.missing_bytes(executor.groups) + self._lent
        return budget.is_crowded(self._state(memory), missing, executor.history.has_run_out)

    def harmless_reserve(self, executor: Executor, memory: Memory | None) -> int:
        """Return how much can be set aside for activations without streaming many more weights."""
        return budget.harmless_reserve(self._state(memory), executor.missing_bytes(executor.groups))

    def larger_reserve(self, executor: Executor) -> int:
        """Return the reserve to try after `executor` has run out of memory."""
        return budget.reserve_after_oom(self._state(None), executor.history.reserve)

    def has_room_for_graph(self, executor: Executor, graphs: int) -> bool:
        """Tell whether a model that has so many `graphs` may capture another."""
        state = self._state(self.backend.memory())
        return budget.has_room_for_graph(state, executor.history.reserve, graphs)

    # Running

    def begin_call(self, own_bytes: int) -> Memory | None:
        """Make room for `own_bytes` of the pipeline's own tensors. Return the reading before."""
        self._call_began = next(self._clock)
        if not self.backend.counts_activations:
            return None
        self._caller_bytes, memory = own_bytes, self.backend.memory()
        if monotonic() > self._ceiling_expires:
            self._ceiling = UNLIMITED
        self._evict(own_bytes - self.spare_bytes(memory))
        return memory

    def prepare(
        self,
        executor: Executor,
        order: Sequence[WeightGroup],
        activations: Activations,
        memory: Memory | None,
        seldom: Set[WeightGroup] = frozenset(),
        skipped: Set[WeightGroup] = frozenset(),
    ) -> None:
        """Plan a pass over `order` and make room for it, or raise `BudgetError`.

        `seldom` are the groups that only some steps use, and `skipped` those that this one skips.
        """
        executor.allow_derived()
        history, partners = executor.history, self._partners(executor)
        history.last_used = next(self._clock)
        if seldom != history.seldom and executor.plan and executor.plan.streamed:
            executor.forget_plan()
        history.seldom = seldom
        if executor.offload and self.park_offloaded(but=executor):
            memory = self.backend.memory()

        # Whether an eviction freed memory or only left a fragment shows in the next reading.
        while True:
            decision = self._decide(executor, order, activations, memory, partners)
            history.reserve = decision.reserve
            if not self._clear_the_way(executor, order, decision):
                break
            memory = self.backend.memory()

        if decision.plan is not executor.plan:
            self._change_plan(executor, order, decision)
        executor.begin(skipped)

    def _partners(self, executor: Executor) -> list[Executor]:
        """Return the models that take turns with `executor`, as a ControlNet does with a UNet."""
        last_used = executor.history.last_used
        if last_used < self._call_began or executor.offload:
            return []
        return [e for e in self._executors if e.history.last_used > last_used and not e.running]

    def _decide(
        self,
        executor: Executor,
        order: Sequence[WeightGroup],
        activations: Activations,
        memory: Memory | None,
        partners: Sequence[Executor],
    ) -> Decision:
        """Describe the device and its models to the planner."""
        state, history = self._state(memory), executor.history
        demand = Demand(
            executor.weight_sizes(order, with_derived=True),
            activations,
            lora_bytes=executor.lora_bytes() if state.counts_activations else 0,
            slots=self.loader.slots,
            seldom={position for position, group in enumerate(order) if group in history.seldom},
            offloads_blocks=executor.offload is Offload.BLOCKS,
        )
        running = sum([e.held_bytes for e in self._executors if e.running and e is not executor])
        idle = state.held - executor.held_bytes - running
        occupants = Occupants(
            running,
            evictable=idle + executor.unused_bytes(order),
            partners=[each.weight_sizes(each.order, with_derived=True) for each in partners],
        )
        current = None
        if executor.plan:
            current = CurrentPlan(executor.plan, history.block_room, executor.order == order)
        decision = planner.decide(state, demand, occupants, current)
        if isinstance(decision, Shortfall):
            needing = [each for each in self._executors if each.running or each is executor]
            if any([each.stop_counting_derived() for each in needing]):  # noqa: C419
                return self._decide(executor, order, activations, memory, partners)
            raise self.too_small(decision.needed)
        return decision

    def _clear_the_way(
        self, executor: Executor, order: Sequence[WeightGroup], decision: Decision
    ) -> bool:
        """Free what stands in the way of `decision`. Return whether to decide again."""
        if decision.plan.streamed and executor.plan and decision.plan is not executor.plan:
            executor.forget_plan()  # its ring and graphs go anyway, and their memory should count
            return True
        if decision.excess <= 0:
            return False
        held = self.held_bytes()
        self._evict(executor.shrink(decision.excess, keep=[executor.rest, *order]), but=executor)
        return self.held_bytes() != held

    def _change_plan(
        self, executor: Executor, order: Sequence[WeightGroup], decision: Decision
    ) -> None:
        # From one fully resident plan to another no weight moves, so graphs stay.
        if executor.plan is None or executor.plan.streamed:
            executor.forget_plan()
        for position in decision.plan.streamed:
            executor.evict(order[position])
        missing = executor.missing_bytes([executor.rest, *order])
        self._release_before(planner.bytes_to_allocate(decision, missing))
        executor.history.block_room = decision.block_room
        executor.follow(decision.plan, order)

    def _release_before(self, coming: int) -> None:
        """On a full device, empty the allocator's cache before weights are allocated.

        They would split its segments, of which the rest could then never be given back.
        """
        if (memory := self.backend.memory()) and budget.is_tight(memory, coming):
            self.backend.release()

    def preload(self, executor: Executor, groups: Sequence[WeightGroup]) -> None:
        """Start copying `groups` ahead of a call, if they fit without evicting anything."""
        if not self.loader.prefetches or executor.offload:
            return
        missing = executor.missing_bytes(groups)
        coming = missing + max(other.history.reserve for other in self._executors)
        if coming + self._lent <= self.spare_bytes(self.backend.memory()):
            # No later than the latest call's start, or that call would take it for a partner.
            executor.history.last_used = max(executor.history.last_used, self._call_began)
            if missing:
                self._release_before(coming)
            with contextlib.suppress(torch.OutOfMemoryError):  # the call itself will make room
                executor.preload(groups)

    # Evicting

    def _evict(self, nbytes: int, but: Executor | None = None) -> int:
        """Free `nbytes` from idle models, least recently used first. Return what is still owed."""
        if nbytes > 0:
            holders = [each for each in self._executors if each.held_bytes or each.plan]
            for executor in sorted(holders, key=lambda each: each.history.last_used):
                if nbytes > 0 and executor is not but and not executor.running:
                    nbytes = executor.shrink(nbytes)
        return nbytes

    def make_room(self, nbytes: int, but: Executor) -> int:
        """Evict other models for some work between passes. Return how much of `nbytes` it gets."""
        if not self.backend.counts_activations:
            return nbytes
        self._evict(nbytes - self.spare_bytes(self.backend.memory()), but)
        return min(nbytes, self.spare_bytes(self.backend.memory()))

    def _make_room_for_derived(self, nbytes: int) -> None:
        if self.budget is not None:
            self._evict(nbytes - self.spare_bytes(None))

    def evict_idle(self) -> None:
        """Make all the room there is, for work whose needs are unknown."""
        if self.backend.counts_activations:
            self._evict(UNLIMITED)

    def free_for_others(self, nbytes: int, running: Executor | None) -> bool:
        """Evict until other processes can have `nbytes`. Return whether anything had to leave."""
        if not (memory := self.backend.memory()):
            return False
        lacking = budget.lacking_for_others(memory, nbytes)
        if lacking > 0:
            owed = self._evict(lacking)
            if running:
                running.shrink(owed)
        self.backend.release()
        return lacking > 0

    def lend(self, nbytes: int) -> None:
        """Keep `nbytes` free for other processes from now on, as far as streaming weights can."""
        self._lent, self._ceiling_while_lending = 0, UNLIMITED
        if nbytes and self.backend.memory():
            self.free_for_others(nbytes, None)
            state = self._state(self.backend.memory())
            self._lent = nbytes
            self._ceiling_while_lending = budget.ceiling_while_lending(state, nbytes)

    def park(self, executor: Executor) -> None:
        """Take a model off the device, as `.to("cpu")` asks, if that frees anything."""
        if self.loader.can_evict:
            executor.park()

    def park_offloaded(self, but: Executor | None = None) -> bool:
        """Take idle models that the user has offloaded off the device. Return whether any were."""
        idle = [e for e in self._executors if e.offload and e is not but and not e.running]
        for executor in idle:
            executor.park()
        return bool(idle)

    # Running out of memory

    def ran_out(self, executor: Executor) -> bool:
        """Drop rings and graphs after an out-of-memory error. Return whether more could leave."""
        state = self._state(self.backend.memory())
        executor.history.has_run_out = True
        can_shrink = planner.has_leaner_plan(executor.latest_plan, state.held - executor.held_bytes)
        if state.memory is None:
            self._ceiling = budget.ceiling_after_oom(state)
            self._ceiling_expires = monotonic() + _CEILING_SECONDS
        for other in self._executors:
            if other is executor or not other.running:
                other.forget_plan()
        return can_shrink

    def too_small(self, nbytes: int) -> BudgetError:
        """Return the error for a pass whose weights and activations take `nbytes`."""
        return self.budget_error(budget.budget_for(self._state(self.backend.memory()), nbytes))

    def budget_error(self, needed: int, proposed: int | None = None) -> BudgetError:
        """Return the error that asks for `needed` in place of the `proposed` or current budget."""
        # No model is looked at, so the lock need not be held.
        state = DeviceState(
            proposed or self.budget,
            self.backend.memory(),
            counts_activations=self.backend.counts_activations,
        )
        return budget_errors.budget_error(state, str(self.backend.torch_device), needed)

    def advice_on_tiles(self) -> str:
        """Return a sentence for an error that free memory has caused, and not `fixed_limit`."""
        return budget_errors.advice_on_tiles(self._state(self.backend.memory()))
