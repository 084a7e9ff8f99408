"""One manager for each device: it holds the budget, and decides who makes room for whom."""

import contextlib
import itertools
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic

import torch

from hotplate import forks
from hotplate.errors import BudgetError
from hotplate.residency.allocator import Memory
from hotplate.residency.device import DRIVERS, Device
from hotplate.residency.executor import Executor, Offload
from hotplate.residency.plan import Plan, plan, smallest_budget
from hotplate.sizes import Share, format_bytes
from hotplate.weights.group import WeightGroup

UNLIMITED = sys.maxsize
# Left over for the allocator's rounding, and for the scheduler's work between components.
_MARGIN = 32
_OTHERS = 16  # the share of a budget that is expected to hold latents, prompts and the like
_DRIVER_HEADROOM = 256 << 20
# The shortage may have come from another process, or from one large image.
_CEILING_SECONDS = 300


@dataclass(frozen=True)
class Activations:
    needed: int = 0  # a pass cannot run in less
    wanted: int = 0  # set aside if streaming weights can make that much room
    slots: int = 1  # that streaming keeps, even if less than `wanted` is left


_managers: dict[torch.device, "Manager"] = {}
_creation = forks.Lock()


def manager_for(device: torch.device) -> "Manager":
    with _creation:
        if device not in _managers:
            _managers[device] = Manager(DRIVERS.get(device.type, Device)(device))
        return _managers[device]


def _headroom(memory: Memory) -> int:
    return min(memory.total // _MARGIN, _DRIVER_HEADROOM)


def _is_tight(memory: Memory, coming: int) -> bool:
    """Whether little of the device is left once `coming` more bytes are allocated."""
    return memory.available - coming < memory.total // 4


class Manager:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.lock = forks.Lock(device.torch_device.type)
        self.budget: int | None = None
        self.executors: weakref.WeakSet[Executor] = weakref.WeakSet()
        self._clock = itertools.count(1)
        self._planned_room: weakref.WeakKeyDictionary[Executor, int] = weakref.WeakKeyDictionary()
        self._ceiling = UNLIMITED  # learned by running out, where a device reports no figures
        self._ceiling_expires = 0.0
        self._call_began = self._callers_bytes = 0

    def in_bytes(self, memory: int | Share | None) -> int | None:
        if not isinstance(memory, Share):
            return memory
        if (figures := self.device.memory()) is None:
            raise BudgetError(
                f"memory cannot be a share on {self.device.torch_device}, which does not report "
                'its size; give an amount such as "8GiB"'
            )
        return int(memory.fraction * figures.total)

    def set_budget(self, budget: int | None) -> None:
        with self.lock:
            self.budget, self._ceiling = budget, UNLIMITED
            for executor in self.executors:
                if executor.in_place != self.in_place:
                    executor.park()
            if not self.in_place:
                self._evict(self.held_bytes() - self._room(self.device.memory()))
            self.device.release()

    def begin_call(self, own_bytes: int) -> Memory | None:
        """Leave room for the caller's own tensors, whatever other processes have taken."""
        self._call_began = next(self._clock)
        if self.device.is_host:
            return None
        self._callers_bytes, memory = own_bytes, self.device.memory()
        if monotonic() > self._ceiling_expires:
            self._ceiling = UNLIMITED
        self._evict(own_bytes - self.spare_bytes(memory))
        return memory

    @property
    def in_place(self) -> bool:
        return self.device.is_host and self.budget is None

    def reading(self) -> Memory | None:
        """The allocator's figures. A CPU's budget counts only our own buffers."""
        return None if self.device.is_host else self.device.memory()

    def held_bytes(self) -> int:
        return sum(executor.held_bytes for executor in self.executors)

    def _room(self, memory: Memory | None, reusable: int = 0) -> int:
        """What all weights and a pass's activations may take up together.

        Of the allocator's fragments and the pools of graphs, only `reusable` bytes count.
        """
        if self.device.is_host:
            return self.budget or UNLIMITED
        room = UNLIMITED
        others = 0
        if memory:
            held = self.held_bytes()
            others = max(0, memory.allocated - held)
            reusable = min(reusable, memory.fragments + memory.in_graphs)
            room = held + memory.available + reusable - _headroom(memory)
        if self.budget is not None:
            room = min(room, self.budget - self.budget // _MARGIN - others)
        return room

    def fixed_limit(self) -> int | None:
        """The budget, or else the device's size: no other process can change either."""
        if self.device.is_host:
            return None
        if self.budget is None and (memory := self.device.memory()):
            return memory.total
        return self.budget

    def beyond_budget(self, nbytes: int) -> int:
        """By how much a pass of `nbytes` exceeds `fixed_limit`, whatever the device has free.

        It depends on no reading, so the pipeline's other tensors get a fixed allowance.
        """
        budget = self.fixed_limit() or UNLIMITED
        others = budget // _OTHERS + self._callers_bytes + self.device.workspace_bytes
        return max(0, nbytes + others + budget // _MARGIN - budget)

    def is_crowded(self, executor: Executor, memory: Memory | None) -> bool:
        """Whether activations must be estimated, because weights could leave too little room."""
        if self.device.is_host:
            return False
        if self.budget is not None or memory is None:
            return self.budget is not None
        return executor.has_run_out or _is_tight(memory, executor.missing_bytes(executor.groups))

    def harmless_reserve(self, executor: Executor, memory: Memory | None) -> int:
        """How much can be set aside for activations without moving many more weights."""
        spare = self.spare_bytes(memory) - executor.missing_bytes(executor.groups)
        return max(spare, self._room(memory) // 16) if memory or self.budget else 0

    def spare_bytes(self, memory: Memory | None) -> int:
        return self._room(memory) - self.held_bytes()

    def make_room(self, nbytes: int, but: Executor) -> int:
        """Evict others for some work between passes. Return how much of `nbytes` it may use."""
        if self.device.is_host:
            return nbytes
        self._evict(nbytes - self.spare_bytes(self.reading()), but)
        return min(nbytes, self.spare_bytes(self.reading()))

    def evict_idle(self) -> None:
        """Make all the room there is, for work whose needs are unknown."""
        if not self.device.is_host:
            self._evict(UNLIMITED)

    def prepare(
        self,
        executor: Executor,
        order: Sequence[WeightGroup],
        activations: Activations,
        memory: Memory | None,
    ) -> None:
        """Plan a pass over `order`, and make room for it. `memory` is a fresh reading."""
        partners = self._partners(executor)
        executor.last_used, executor.in_place = next(self._clock), self.in_place
        if executor.offload and self.park_offloaded(but=executor):
            memory = self.reading()
        used = [executor.rest, *order]
        # What an eviction frees, a graph's pool or only a fragment, shows in the next reading.
        while True:
            chosen, excess = self._choose(executor, order, activations, memory, partners)
            drops_graphs = chosen.streamed and chosen is not executor.plan and executor.plan
            if excess <= 0 and not drops_graphs:
                break
            held = self.held_bytes()
            if drops_graphs:
                executor.forget_plan()
            else:
                self._evict(executor.shrink(excess, spare=used), but=executor)
                if self.held_bytes() == held:
                    break
            memory = self.reading()
        if chosen is not executor.plan:
            if executor.plan is None or executor.plan.streamed:
                executor.forget_plan()
            for position in chosen.streamed:
                executor.evict(order[position])
            coming = executor.missing_bytes(used) - chosen.streamed_bytes + chosen.ring_bytes
            self._release_before(coming + executor.reserve)
            executor.follow(chosen, order)
        executor.begin()

    def _choose(
        self,
        executor: Executor,
        order: Sequence[WeightGroup],
        activations: Activations,
        memory: Memory | None,
        partners: list[Executor],
    ) -> tuple[Plan, int]:
        """Set `executor`'s reserve. Return its plan, and how many bytes must leave for that."""
        busy = sum(e.held_bytes for e in self.executors if e.running and e is not executor)
        sizes = [executor.cost_of(group) for group in order]
        fixed = busy + executor.cost_of(executor.rest)
        least = busy + self.least(executor, order)
        if self._room(memory, reusable=UNLIMITED) < least + activations.needed:
            raise self.too_small(least + activations.needed)
        # A pass that goes on with its plan fits in the gaps that it left the last time.
        room = self._room(memory, reusable=executor.reserve if executor.plan else 0)
        reused = room - self._room(memory)
        room = max(min(room, self._ceiling), least + activations.needed)
        wanted = max(activations.wanted, self._callers_bytes) + self.device.workspace_bytes
        wanted += executor.factor_bytes
        spare = room - least - (activations.slots - 1) * smallest_budget(sizes)
        executor.reserve = min(wanted, spare if spare >= activations.needed else room - least)
        for_blocks = room - fixed - executor.reserve
        if partners and (share := self._share(executor, order, partners, room - busy)):
            for_blocks = min(for_blocks, share - executor.cost_of(executor.rest))
        slots = 3 if self.device.streams else 1
        if executor.offload is Offload.BLOCKS:
            for_blocks = min(for_blocks, slots * smallest_budget(sizes))

        chosen = executor.plan
        if not chosen or executor.order != order or self._is_outdated(executor, for_blocks, reused):
            seldom = {position for position, group in enumerate(order) if group in executor.seldom}
            chosen = plan(sizes, for_blocks, slots, seldom)
            self._planned_room[executor] = for_blocks
        idle = sum(map(executor.held_by, set(executor.groups).difference([executor.rest, *order])))
        others = self.held_bytes() - executor.held_bytes - busy
        return chosen, fixed + chosen.device_bytes + executor.reserve + idle + others - room

    def _release_before(self, coming: int) -> None:
        """On a full device, empty the allocator's cache before weights are allocated.

        They would split its segments, of which the rest could then never be given back.
        """
        if (memory := self.reading()) and _is_tight(memory, coming):
            self.device.release()

    def free_for_others(self, nbytes: int, running: Executor | None) -> bool:
        """Evict until other processes can have `nbytes`. Return whether anything had to leave."""
        if not (memory := self.reading()):
            return False
        lacking = min(nbytes, memory.total // 2) - memory.available
        if lacking > 0:
            rest = self._evict(lacking)
            if running:
                running.shrink(rest)
        self.device.release()
        return lacking > 0

    def _partners(self, executor: Executor) -> list[Executor]:
        """Those that take turns with `executor` in every step, as a ControlNet does with a UNet."""
        if executor.last_used < self._call_began or executor.offload:
            return []
        return [e for e in self.executors if e.last_used > executor.last_used and not e.running]

    def _share(
        self, executor: Executor, order: Sequence[WeightGroup], partners: list[Executor], room: int
    ) -> int | None:
        """Each streams within a share. Evicting one another would copy twice as much."""
        turns = [(executor, order), *((partner, partner.order) for partner in partners)]
        leasts = [self.least(each, groups) for each, groups in turns]
        extras = [
            sum(map(e.cost_of, groups)) - smallest_budget(list(map(e.cost_of, groups)))
            for e, groups in turns
        ]
        spare = room - max(each.reserve for each, _ in turns) - sum(leasts)
        return leasts[0] + spare * extras[0] // sum(extras) if 0 <= spare < sum(extras) else None

    def least(self, executor: Executor, order: Sequence[WeightGroup]) -> int:
        """The weights that must be on the device at once."""
        return executor.cost_of(executor.rest) + smallest_budget(list(map(executor.cost_of, order)))

    def _is_outdated(self, executor: Executor, room: int, reused: int) -> bool:
        current = executor.plan
        assert current is not None
        # A new plan moves blocks, so a little more room is not worth one.
        grown = room - reused - self._planned_room[executor] > max(current.slot_bytes, room // 16)
        return current.device_bytes > room or (grown and bool(current.streamed))

    def _evict(self, nbytes: int, but: Executor | None = None) -> int:
        """Free `nbytes` from idle executors, and return how many are still wanted."""
        for executor in sorted(self.executors, key=lambda executor: executor.last_used):
            if nbytes > 0 and executor is not but and not executor.running:
                nbytes = executor.shrink(nbytes)
        return nbytes

    def too_small(self, wanted: int) -> BudgetError:
        """The error for a pass that wants this much for its weights and activations."""
        if self.device.is_host:
            return self.budget_error(wanted)
        memory = self.device.memory()
        needed = wanted + (max(0, memory.allocated - self.held_bytes()) if memory else 0)
        return self.budget_error(needed + needed // (_MARGIN - 1) + 1)

    def budget_error(self, needed: int, budget: int | None = None) -> BudgetError:
        budget = budget or self.budget
        what = "the largest block" + ("" if self.device.is_host else " and its activations")
        advice = "" if self.device.is_host else ", or use a smaller image or batch"
        if budget is not None and budget < needed:
            return BudgetError(
                f"memory={format_bytes(budget)} cannot hold {what}; "
                f"pass at least memory={format_bytes(needed)!r}{advice}",
                needed,
            )
        memory = self.device.memory()
        free = needed + (_headroom(memory) if memory else 0)
        advice += self.advice_on_tiles()
        return BudgetError(
            f"{self.device.torch_device} has too little free memory for {what}, which need "
            f"{format_bytes(free)} with headroom; stop other programs that use it{advice}",
            needed,
        )

    def advice_on_tiles(self) -> str:
        """For a shortage that `fixed_limit` did not cause, which never turns a VAE's tiles on."""
        if self.device.is_host:
            return ""
        memory = self.device.memory()
        size = memory and memory.allocated + memory.available - _headroom(memory)
        option = f"memory={format_bytes(size)!r}" if size and size > 0 else "a budget (memory=)"
        return f". Under {option} a VAE may work in tiles, which changes the image slightly"

    def preload(self, executor: Executor, groups: Sequence[WeightGroup]) -> None:
        """Start copying `units` if they fit without disturbing anything."""
        if self.in_place or executor.offload or not self.device.streams:
            return
        executor.in_place = False
        missing = executor.missing_bytes(groups)
        reserve = max(other.reserve for other in self.executors)
        if missing + reserve <= self.spare_bytes(self.device.memory()):
            # No later than the latest call's start, which would take it for a partner otherwise.
            executor.last_used = max(executor.last_used, self._call_began)
            if missing:
                self._release_before(missing + reserve)
            with contextlib.suppress(torch.OutOfMemoryError):  # the call itself will make room
                executor.preload(groups)

    def park_offloaded(self, but: Executor | None = None) -> bool:
        idle = [e for e in self.executors if e.offload and e is not but and not e.running]
        for executor in idle:
            executor.park()
        return bool(idle)

    def ran_out(self, executor: Executor) -> bool:
        """Give back what is easily rebuilt. Return whether a leaner plan exists."""
        held, lean = self.held_bytes(), executor.latest_plan
        executor.has_run_out = True
        can_shrink = held > executor.held_bytes or bool(
            lean and (lean.resident_bytes or lean.slots > 1)
        )
        if self.device.memory() is None:
            self._ceiling, self._ceiling_expires = held * 3 // 4, monotonic() + _CEILING_SECONDS
        for other in self.executors:
            if other is executor or not other.running:
                other.forget_plan()
        return can_shrink
