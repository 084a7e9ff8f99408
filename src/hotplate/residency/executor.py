"""Carries out a plan for one model: binds each weight group's device copy when it is needed."""

import contextlib
import enum
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

import torch

from hotplate import forks
from hotplate.errors import HotplateError
from hotplate.reports import Placement
from hotplate.residency.backends.base import Backend, Loader
from hotplate.residency.copies import DeviceCopy, Transfer
from hotplate.residency.derived_notes import derived_notes
from hotplate.residency.plan import Plan
from hotplate.residency.planner import WeightSizes
from hotplate.residency.prefetch import PREFETCH_GROUPS, PrefetchQueue
from hotplate.residency.ring import Ring
from hotplate.weights import derived_ram
from hotplate.weights.derived import DerivedWeights
from hotplate.weights.group import Adaptation, WeightGroup
from hotplate.weights.layout import WeightLayout


class Offload(enum.Enum):
    """What the user asked diffusers for, in terms of residency."""

    MODEL = "only the running component is on the device"
    BLOCKS = "only the running blocks are on the device"


@dataclass
class History:
    """What the manager remembers of a model's earlier passes. Only the manager writes it."""

    last_used: int = 0
    reserve: int = 0  # bytes set aside for activations
    block_room: int = 0  # bytes that the current plan was made for
    seldom: Set[WeightGroup] = frozenset()  # groups that only some steps use
    has_run_out: bool = False  # then its activations are too large to go without an estimate


class Executor:
    """Holds one model's device copies. Other packages read its attributes and never write them.

    A pass is `Manager.prepare`, and then `acquire` and `release` for each group inside
    `running_a_pass`. `on_move` is called whenever device addresses change, which outdates graphs.
    """

    rest: WeightGroup  # the weights outside all blocks, bound for a whole pass

    def __init__(self, backend: Backend, on_move: Callable[[], None] = lambda: None) -> None:
        self.groups: list[WeightGroup] = []
        self.layout = WeightLayout()
        self.offload: Offload | None = None
        self.history = History()
        self.order: list[WeightGroup] = []
        self.plan: Plan | None = None
        self.latest_plan: Plan | None = None  # outlives eviction, for the report
        self.running = False
        self.streamed_bytes = 0  # copied through the ring in the latest pass
        self._backend, self._on_move = backend, on_move
        self._loader = backend.loader(has_budget=False)
        self._resident: dict[WeightGroup, DeviceCopy] = {}
        self._ring: Ring | None = None
        self._prefetch = PrefetchQueue()
        self._latest_transfer: Transfer | None = None
        self._held_bytes: int | None = None
        self._exposure = (True, False)  # see `running_a_pass`
        self._adaptations: Mapping[WeightGroup, Adaptation] | None = None
        self._to_refill: set[WeightGroup] = set()  # their buffers still hold the previous LoRAs
        self._revisions: list[int] = []  # of the groups, as of the latest `refresh`
        self._budget: int | None = None
        self._make_room: Callable[[int], None] = lambda nbytes: None
        self._derives: bool | None = None  # None until the groups have their allowances
        self._pass = self._planned_growth = 0

    # Following changes

    def adopt(self, groups: Sequence[WeightGroup], rest: WeightGroup, layout: WeightLayout) -> None:
        """Take over the model's weight groups, keeping the copies that are still right."""
        self.forget_plan()
        self._on_change()
        self._revisions = [group.revision for group in groups]
        keep = set(groups) if layout == self.layout else set()
        self._resident = {group: copy for group, copy in self._resident.items() if group in keep}
        self._adaptations = None
        self.groups, self.rest, self.layout, self.order = list(groups), rest, layout, []

    def set_offload(self, offload: Offload | None) -> None:
        """Follow one of diffusers' offloading modes from the next pass on."""
        self.offload = offload

    def use(self, loader: Loader, budget: int | None, make_room: Callable[[int], None]) -> None:
        """Make copies with `loader` from now on. Those made in another way are dropped.

        `make_room` evicts other models for derived weights, whose size a plan cannot foresee.
        """
        if type(loader) is not type(self._loader):
            self.park()
            self.forget_copies()
        self._loader, self._budget, self._make_room = loader, budget, make_room
        self._derives = None
        self.allow_derived()

    def allow_derived(self) -> None:
        """Tell the groups how large their derived weights may be, unless they know."""
        if self._derives is None:
            allowances = self._loader.derived_allowances(self.groups, self._budget)
            if allowances is not None:
                for group in self.groups:
                    group.derived.allow(allowances, self._make_room)
                self._follow_growth()
            self._derives = allowances is not None

    def refresh(self, *, thoroughly: bool) -> None:
        """Drop the copies of weights that were edited. `thoroughly` also hashes aliased ones."""
        self._held_bytes = None
        for position, group in enumerate(self.groups):
            nbytes = group.nbytes
            group.refresh(thoroughly=thoroughly)
            if group.revision != self._revisions[position]:
                self._on_change()
                if self._lacks(group):
                    self._drop(group)
                if group.nbytes != nbytes or self._loader.holds_sources(group):
                    self.forget_plan()
                self._revisions[position] = group.revision

    def _on_change(self) -> None:
        """Follow weights that are other tensors now, and may have other sizes."""
        self._derives = None
        self._on_move()

    def adapt(self, adaptations: Mapping[WeightGroup, Adaptation]) -> None:
        """Switch to other LoRAs. Where it can, a copy keeps its address, so graphs stay valid."""
        if adaptations is self._adaptations:
            return
        self._adaptations = None
        refills = self._loader.refills
        for group in self.groups:
            if (adaptation := adaptations.get(group)) == group.adaptation:
                continue
            branch_bytes, copy = group.branch_bytes, self._resident.get(group)
            group.adapt(adaptation)
            is_resized = branch_bytes != group.branch_bytes
            if not refills or is_resized or self._loader.holds_sources(group):
                self.forget_plan()
            has_branches = branch_bytes or group.branch_bytes
            if refills and copy and copy.buffer is not None and not has_branches:
                self._to_refill.add(group)
            else:
                self._on_move()
                self.evict(group)
                self._drop(group)
        self._adaptations = adaptations

    # Counting bytes

    @property
    def held_bytes(self) -> int:
        """The device memory that this model's weights and ring take now."""
        # Cached, or each step would count the blocks of every other checkpoint.
        if self._held_bytes is None or self.running:
            ring = self._ring.nbytes if self._ring else 0
            self._held_bytes = sum(map(self._held_by, self.groups)) + ring
        return self._held_bytes

    def _held_by(self, group: WeightGroup) -> int:
        copy = self._resident.get(group)
        sources = group.nbytes if self._loader.holds_sources(group) else 0
        return copy.nbytes + group.derived.growth + sources if copy else sources

    def _cost_of(self, group: WeightGroup) -> int:
        """Return the device memory that `group` needs while it is resident."""
        if self._loader.holds_sources(group):
            return group.nbytes + sum(group.relaid_bytes(self.layout))
        return group.nbytes + group.branch_bytes

    def _grown_cost_of(self, group: WeightGroup) -> int:
        return self._cost_of(group) + group.derived.growth

    def weight_sizes(self, order: Sequence[WeightGroup], with_derived: bool = False) -> WeightSizes:
        """Describe a pass over `order` to the planner."""
        cost = self._grown_cost_of if with_derived else self._cost_of
        return WeightSizes(cost(self.rest), list(map(cost, order)), self.history.reserve)

    def missing_bytes(self, groups: Sequence[WeightGroup]) -> int:
        """Return what making all `groups` resident would allocate."""
        return sum(map(self._grown_cost_of, groups)) - sum(map(self._held_by, groups))

    def _growth(self) -> int:
        return sum([group.derived.growth for group in self.groups])

    def _follow_growth(self) -> None:
        """Have the next pass planned afresh if derived weights have changed the groups' sizes."""
        if (growth := self._growth()) != self._planned_growth:
            self._planned_growth = growth
            self.forget_plan()

    def stop_counting_derived(self) -> bool:
        """Let larger derived weights have pages only while they run. Return whether any had."""
        growth = self._growth()
        for group in self.groups:
            group.derived.stop_counting()
        self._held_bytes = None
        if not self.running:
            self._follow_growth()
        return growth > 0

    def unused_bytes(self, order: Iterable[WeightGroup]) -> int:
        """Return what the groups hold that a pass over `order` leaves out."""
        return sum(map(self._held_by, set(self.groups).difference([self.rest], order)))

    def lora_bytes(self) -> int:
        """Return the size of the LoRA factors that may be on the device at once, to be merged."""
        adaptations = (self._adaptations or {}).values()
        sizes = sorted(sum(group.nbytes for group, _ in each.factors) for each in adaptations)
        is_loading = self._to_refill or not self._ring
        return sum(sizes if is_loading else sizes[-PREFETCH_GROUPS - 1 :])

    # Evicting

    def _before_moving(self) -> None:
        self._held_bytes = None
        if not self._loader.keeps_addresses:
            self._on_move()

    def _drop(self, group: WeightGroup) -> None:
        self._before_moving()
        self._resident.pop(group, None)

    def evict(self, group: WeightGroup) -> None:
        """Free the device memory of `group`, unless it is in use."""
        if self._held_by(group) and not group.is_bound:
            self._drop(group)
            if self._loader.holds_sources(group):
                group.refresh()
                group.ensure_flat_buffer()

    def shrink(self, nbytes: int, keep: Sequence[WeightGroup] = ()) -> int:
        """Free `nbytes` if possible, and return what is still owed. `keep` also spares the plan."""
        if not keep and nbytes > 0:
            nbytes -= self._ring.nbytes if self._ring else 0
            self.forget_plan()
        kept = set(keep)
        # The first blocks go last: while they run, the others have time to return.
        used = dict.fromkeys([self.rest, *self.order])
        for group in [*(group for group in self.groups if group not in used), *reversed(used)]:
            if nbytes <= 0:
                break
            if group not in kept:
                before = self._held_by(group)
                self.evict(group)
                nbytes -= before - self._held_by(group)
        return nbytes

    def evict_sources(self) -> None:
        """Move the user's own tensors off the device. They return as one buffer for each group."""
        for group in filter(self._loader.holds_sources, self.groups):
            self.forget_plan()
            self.evict(group)

    def park(self) -> None:
        """Evict every group."""
        self.forget_plan()
        for group in self.groups:
            self.evict(group)

    def forget_copies(self) -> None:
        """Drop every copy, but leave the user's own tensors where they are."""
        self.forget_plan()
        self._on_move()
        self._resident.clear()
        for group in self.groups:
            group.forget_mapping()

    def forget_plan(self) -> None:
        """Drop the ring, and the graphs that need it, so that the next pass is planned afresh."""
        self._before_moving()
        self.plan, self._ring = None, None
        self._prefetch.clear()

    # Running

    def follow(self, plan: Plan, order: Sequence[WeightGroup]) -> None:
        """Take up `plan`, for which the manager has made room."""
        self.plan, self.latest_plan, self.order = plan, plan, list(order)
        self._held_bytes = None
        if streamed := [order[position] for position in plan.streamed]:
            for group in streamed:  # a borrowed copy, which takes no memory, is not evicted
                if not group.is_bound:
                    self._resident.pop(group, None)
            self._ring = Ring(self._loader, self.layout, streamed, plan.slots, plan.slot_bytes)

    def begin(self, skipped: Set[WeightGroup] = frozenset()) -> None:
        """Queue the resident groups that the next pass lacks. The ring passes over `skipped`."""
        streamed = self._ring.positions if self._ring else {}
        self._prefetch.expect(g for g in self.order if g not in streamed and self._lacks(g))
        if self._ring:
            self._ring.skip(skipped)
        self.streamed_bytes = 0
        if self._derives and not self.running:
            previous, self._pass = self._pass, derived_ram.next_pass()
            derived_ram.relieve(idle_before=previous)
            for group in self.groups:
                group.derived.begin_pass(self._pass, previous)

    def preload(self, groups: Sequence[WeightGroup]) -> None:
        """Start copying `groups`, to stay."""
        for group in filter(self._lacks, groups):
            self._load(group)

    @property
    def has_current_copies(self) -> bool:
        """Whether a graph would read the right LoRAs, with no `acquire` to refill the buffers."""
        return not self._to_refill

    @property
    def is_replayable(self) -> bool:
        """Whether a graph may stand for a pass: it would copy nothing, or only move pages."""
        is_settled = not self._ring and not self._prefetch.is_active
        return self.plan is not None and (is_settled or self.moves_pages)

    @property
    def moves_pages(self) -> bool:
        """Whether graphs outlive eviction. A replay must then call `fetch` and `put_back`."""
        return self._loader.keeps_addresses

    def derived(self, group: WeightGroup) -> DerivedWeights | None:
        """Return what keeps the derived forms of `group`'s weights, if this device has any."""
        return group.derived if self._derives else None

    @forks.contextmanager
    def running_a_pass(
        self, runs_other_code: bool = True, leaks_weights: bool = False
    ) -> Iterator[None]:
        """Mark the model as running, so that it is not evicted, and clean up however that ends.

        `runs_other_code`: code that is not the libraries' may write into what the user holds.
        `leaks_weights`: the libraries' layers may pass their weights to such code.
        """
        try:
            self.running, self._exposure = True, (runs_other_code, leaks_weights)
            yield
        except BaseException:
            self._recover()
            raise
        finally:
            self.running = False
            self._finish()

    def acquire(self, group: WeightGroup) -> None:
        """Put the device copy of `group` into its modules, and prefetch the groups after it."""
        forks.checkpoint()
        group.refresh()
        group.bind(self.fetch(group), *self._exposure)
        self._to_refill.discard(group)

    def fetch(self, group: WeightGroup) -> list[torch.Tensor]:
        """Return the device copy of `group`, and prefetch the groups after it."""
        self._held_bytes = None
        if group is self.rest:  # a pass that checks a graph runs the model twice
            self.streamed_bytes = 0
        ring = self._ring
        if ring and group in ring.positions:
            copy = ring.take(group)
            self.streamed_bytes += group.nbytes
        else:
            copy = self._load(group) if self._lacks(group) else self._resident[group]
        if self._prefetch.is_active:
            self._prefetch.advance(group, self._load_ahead)
        if ring:
            ring.fill()
        self._latest_transfer = copy.transfer or self._latest_transfer
        return copy.weights()

    def release(self, group: WeightGroup) -> None:
        """Put the user's tensors back, and reuse the ring slot of `group` if it has one."""
        group.unbind()
        self.put_back(group)

    def put_back(self, group: WeightGroup) -> None:
        """Undo `fetch`."""
        group.derived.end_block()
        if self._ring and group in self._ring.positions:
            self._held_bytes = None
            self._ring.give_back(group)

    def _lacks(self, group: WeightGroup) -> bool:
        return group not in self._resident or not self._resident[group].is_current

    def _load_ahead(self, group: WeightGroup) -> bool:
        if is_worth_it := self._loader.prefetches and self._lacks(group):
            self._load(group)
        return is_worth_it

    def _load(self, group: WeightGroup) -> DeviceCopy:
        earlier = self._resident.pop(group, None)
        if earlier and group in self._to_refill and earlier.revision == group.revision:
            earlier.settle()
            copy = self._loader.copy(group, self.layout, earlier.buffer)
        else:
            del earlier  # before its successor is allocated
            self._before_moving()
            copy = self._loader.load(group, self.layout)
        self._resident[group] = copy
        return copy

    def _recover(self) -> None:
        """Unbind every group and drop the plan, since an interrupt can strike between any lines."""
        self.running = False
        for group in self.groups:
            with contextlib.suppress(HotplateError):  # the error that ended the pass comes first
                group.unbind()
        self._backend.synchronize()
        self.forget_plan()
        self._on_move()

    def _finish(self) -> None:
        """Wait until the copies that this pass used have read the host, where users may write."""
        latest, self._latest_transfer = self._latest_transfer, None
        if latest:
            latest.synchronize()
        self._prefetch.end_pass()
        if self._derives:
            self.rest.derived.end_pass()
        if self.moves_pages:
            self._held_bytes = None
            self._follow_growth()
        if self._to_refill:  # this pass did not use them, but one that a graph holds might
            self._before_moving()
            self._to_refill.clear()

    # Reporting

    def placement(self) -> Placement:
        """Say where the weights are, and how the latest pass was planned."""
        plan = self.latest_plan
        streamed = len(plan.streamed) if plan else 0
        return Placement(
            weight_bytes=sum(group.nbytes for group in self.groups),
            device_bytes=self._loader.device_bytes(self.groups, self.held_bytes),
            resident_blocks=len(self.order) - streamed if plan else 0,
            streamed_blocks=streamed,
            streamed_bytes=plan.streamed_bytes if plan else 0,
            activation_bytes=self.history.reserve,
            host=self._loader.host_location(self.groups),
            derived_bytes=self._loader.derived_bytes(self._resident),
        )

    def notes(self) -> list[str]:
        """Return the report's remarks on how this model's weights move."""
        setbacks = sum((group.derived.setbacks() for group in self.groups), Counter())
        notes = self._loader.notes(self.groups) + derived_notes(setbacks, self._budget is not None)
        if self.offload and self._loader.can_evict:
            return [f"is offloaded: {self.offload.value}", *notes]
        return notes
