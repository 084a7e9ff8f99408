"""Carries out a plan for one component: hands over each unit's weights, and copies ahead."""

import contextlib
import enum
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from hotplate import forks
from hotplate.errors import HotplateError
from hotplate.residency import copies
from hotplate.residency.copies import Copy
from hotplate.residency.device import Device, Transfer
from hotplate.residency.plan import Plan
from hotplate.residency.ring import Ring
from hotplate.weights.lora import Adaptation
from hotplate.weights.recipe import Recipe
from hotplate.weights.unit import Unit

# Enough to keep the link busy, without making the first block wait until all are packed.
_LOOKAHEAD_BYTES, _LOOKAHEAD_UNITS = 1 << 30, 3


class Offload(enum.Enum):
    """What the user asked diffusers for, in terms of residency."""

    MODEL = "only the running component is on the device"
    BLOCKS = "only the running blocks are on the device"


class Executor:
    rest: Unit  # what lies between blocks, bound for a whole pass

    def __init__(self, device: Device) -> None:
        self.device = device
        self.recipe = Recipe()
        self.offload: Offload | None = None
        self.units: list[Unit] = []
        self.order: list[Unit] = []
        self.plan: Plan | None = None
        self.latest_plan: Plan | None = None  # outlives eviction, for the report
        self.reserve = 0
        self.has_run_out = False  # then its activations are too large to go without an estimate
        self.running = False
        self.runs_other_code = True  # than the libraries', which may write into what the user holds
        self.leaks_weights = False  # the libraries' layers may pass their weights to such code
        self.in_place = False  # a CPU with no budget computes with the sources themselves
        self.last_used = 0
        self.streamed_bytes = 0  # copied through the ring in the latest pass
        self.on_move: Callable[[], None] = lambda: None  # told when device addresses change
        self._kept: dict[Unit, Copy] = {}
        self._ring: Ring | None = None
        self._held_bytes: int | None = None
        self._missing: deque[Unit] = deque()
        self._loading: dict[Unit, int] = {}
        self._latest: Transfer | None = None
        self.seldom: set[Unit] = set()  # used in only some steps, and so the first to be streamed
        self._skipped: set[Unit] = set()
        self._adaptations: Mapping[Unit, Adaptation] | None = None
        self._outdated: set[Unit] = set()  # their buffers wait to be filled for other LoRAs

    def adopt(self, units: Sequence[Unit], rest: Unit, recipe: Recipe) -> None:
        """Follow a change in the component, keeping the copies that are still right."""
        self.forget_plan()
        keep = set(units) if recipe == self.recipe else set()
        self._kept = {unit: copy for unit, copy in self._kept.items() if unit in keep}
        self._adaptations = None
        self.units, self.rest, self.recipe, self.order = list(units), rest, recipe, []

    def _moving(self) -> None:
        """Call before a copy is made or dropped."""
        self._held_bytes = None
        self.on_move()

    def refresh(self, *, thoroughly: bool) -> None:
        self._held_bytes = None
        for unit in self.units:
            revision, nbytes = unit.revision, unit.nbytes
            unit.refresh(thoroughly=thoroughly)
            if unit.revision != revision:
                self._moving()
                self._kept.pop(unit, None)
                if unit.nbytes != nbytes or self._is_home(unit):
                    self.forget_plan()

    def adapt(self, adaptations: Mapping[Unit, Adaptation]) -> None:
        """Take up other LoRAs. Where it can, a copy keeps its address, and so graphs stay right."""
        if adaptations is self._adaptations:
            return
        self._adaptations = None
        for unit in self.units:
            if (adaptation := adaptations.get(unit)) == unit.adaptation:
                continue
            branch_bytes, copy = unit.branch_bytes, self._kept.get(unit)
            unit.adapt(adaptation)
            if self.device.is_host or self._is_home(unit) or branch_bytes != unit.branch_bytes:
                self.forget_plan()
            if (
                copy
                and copy.buffer is not None
                and not branch_bytes + unit.branch_bytes
                and not self.device.is_host
            ):
                self._outdated.add(unit)
            else:
                self.evict(unit)
                self._moving()
                self._kept.pop(unit, None)
        self._adaptations = adaptations

    def expect(self, seldom: set[Unit], skipped: set[Unit]) -> None:
        """Say which units only some passes use, and which of them the next pass does not."""
        if seldom != self.seldom and self._ring:
            self.forget_plan()
        self.seldom, self._skipped = seldom, skipped

    # Memory

    def _is_home(self, unit: Unit) -> bool:
        """Whether the sources themselves take up device memory."""
        return not self.device.is_host and self.device.torch_device in unit.devices

    def held_by(self, unit: Unit) -> int:
        copy = self._kept.get(unit)
        return (copy.nbytes if copy else 0) + (unit.nbytes if self._is_home(unit) else 0)

    def cost_of(self, unit: Unit) -> int:
        """The device memory that `unit` takes while it is resident."""
        if self._is_home(unit):
            return unit.nbytes + sum(unit.relaid_bytes(self.recipe))
        return unit.nbytes + unit.branch_bytes

    def missing_bytes(self, units: Sequence[Unit]) -> int:
        return sum(self.cost_of(unit) - self.held_by(unit) for unit in units)

    @property
    def factor_bytes(self) -> int:
        """Room for the LoRAs that are on their way to being merged."""
        adaptations = () if self.device.is_host else (self._adaptations or {}).values()
        sizes = sorted(sum(unit.nbytes for unit, _ in each.factors) for each in adaptations)
        is_loading = self._outdated or not self._ring
        return sum(sizes if is_loading else sizes[-_LOOKAHEAD_UNITS - 1 :])

    @property
    def held_bytes(self) -> int:
        # Kept, or each step would count the blocks of every other checkpoint.
        if self._held_bytes is None:
            ring = self._ring.nbytes if self._ring else 0
            self._held_bytes = sum(map(self.held_by, self.units)) + ring
        return self._held_bytes

    def evict(self, unit: Unit) -> None:
        if self.held_by(unit) and not unit.is_bound:
            self._moving()
            self._kept.pop(unit, None)
            if self._is_home(unit):
                unit.refresh()
                unit.packed()

    def shrink(self, nbytes: int, spare: Sequence[Unit] = ()) -> int:
        """Free `nbytes` if possible, and return how many are still wanted."""
        if not spare and nbytes > 0:
            nbytes -= self._ring.nbytes if self._ring else 0
            self.forget_plan()
        spared = set(spare)
        # The first blocks go last: while they run, the others have time to return.
        used = dict.fromkeys([self.rest, *self.order])
        for unit in [*(unit for unit in self.units if unit not in used), *reversed(used)]:
            if nbytes <= 0:
                break
            if unit not in spared:
                before = self.held_by(unit)
                self.evict(unit)
                nbytes -= before - self.held_by(unit)
        return nbytes

    def leave_home(self) -> None:
        """Move sources that are on the device to the host, from where they return in one piece."""
        for unit in filter(self._is_home, self.units):
            self.forget_plan()
            self.evict(unit)

    def park(self) -> None:
        self.forget_plan()
        for unit in self.units:
            self.evict(unit)

    def forget_copies(self) -> None:
        self.forget_plan()
        self._kept.clear()

    def forget_plan(self) -> None:
        self._moving()
        self.plan, self._ring = None, None
        self._missing.clear()
        self._loading.clear()

    # Running

    def follow(self, plan: Plan, order: Sequence[Unit]) -> None:
        """Take up `plan`, for which the manager has made room."""
        self.plan, self.latest_plan, self.order = plan, plan, list(order)
        self._held_bytes = None
        streamed = [order[position] for position in plan.streamed]
        if streamed:
            self._ring = Ring(self.device, self.recipe, streamed, plan.slots, plan.slot_bytes)

    def begin(self) -> None:
        streamed = self._ring.positions if self._ring else {}
        self._missing = deque(u for u in self.order if self._lacks(u) and u not in streamed)
        if self._ring:
            self._ring.skipped = self._skipped
        self.streamed_bytes = 0

    def preload(self, units: Sequence[Unit]) -> None:
        for unit in units:
            if self._lacks(unit):
                self._keep(unit)

    def _lacks(self, unit: Unit) -> bool:
        return unit not in self._kept or not self._kept[unit].is_current

    def keeps_mapped(self, unit: Unit) -> bool:
        """Whether `unit` stays, in pages that can be dropped once a program has its own form."""
        return isinstance(self._kept.get(unit), copies.Mapped)

    @property
    def has_current_copies(self) -> bool:
        return not self._outdated

    @property
    def is_settled(self) -> bool:
        """Whether a pass would copy nothing."""
        return self.plan is not None and not self._ring and not self._missing and not self._loading

    def acquire(self, unit: Unit) -> None:
        """Bind `unit`'s device weights."""
        forks.checkpoint()
        self._held_bytes = None
        unit.refresh()
        if self._ring and unit in self._ring.positions:
            copy = self._ring.take(unit)
            self.streamed_bytes += unit.nbytes
        else:
            copy = self._keep(unit) if self._lacks(unit) else self._kept[unit]
        if self._missing or self._loading:
            self._loading.pop(unit, None)
            self._load_ahead()
        if self._ring:
            self._ring.fill()
        self._latest = copy.transfer or self._latest
        unit.bind(copy.weights(), self.runs_other_code, self.leaks_weights)
        self._outdated.discard(unit)

    def release(self, unit: Unit) -> None:
        unit.unbind()
        if self._ring and unit in self._ring.positions:
            self._held_bytes = None
            self._ring.give_back(unit)

    @forks.contextmanager
    def running_a_pass(self) -> Iterator[None]:
        try:
            self.running = True
            yield
        except BaseException:
            self._recover()
            raise
        finally:
            self.running = False
            self._finish()

    def _recover(self) -> None:
        """An interrupt can strike between any two lines, so no bookkeeping is trusted."""
        self.running = False
        for unit in self.units:
            with contextlib.suppress(HotplateError):  # the error that ended the pass comes first
                unit.unbind()
        self.device.synchronize()
        self.forget_plan()

    def _finish(self) -> None:
        """Wait until the copies that this pass used have read the host, where users may write."""
        latest, self._latest = self._latest, None
        if latest:
            latest.synchronize()
        self._loading.clear()
        if self._outdated:  # this pass did not use them, but one that a graph holds might
            self._moving()
            self._outdated.clear()

    def _load_ahead(self) -> None:
        while self._missing and (
            len(self._loading) < _LOOKAHEAD_UNITS or sum(self._loading.values()) < _LOOKAHEAD_BYTES
        ):
            unit = self._missing.popleft()
            if self._lacks(unit) and self.device.streams and not self.in_place:
                self._keep(unit)
                self._loading[unit] = unit.nbytes

    def _keep(self, unit: Unit) -> Copy:
        earlier = self._kept.pop(unit, None)
        if earlier and unit in self._outdated and earlier.revision == unit.revision:
            earlier.settle()
            self._kept[unit] = copies.uploaded(unit, self.recipe, self.device, earlier.buffer)
            return self._kept[unit]
        del earlier  # before its successor is allocated
        self._moving()
        here = unit.devices <= {self.device.torch_device}
        if self.in_place or (here and not self.device.is_host and not unit.adaptation):
            if self.in_place and not (here and unit.is_usable_in_place()):
                unit.packed()
            copy = copies.in_place(unit, self.recipe, self.device)
        elif self.device.is_host and not unit.adaptation:
            copy = copies.Mapped(unit, self.device)
        elif self.device.streams:
            copy = copies.uploaded(unit, self.recipe, self.device, None)
        else:
            if unit.devices != {torch.device("cpu")}:
                unit.packed()
            copy = copies.copied(unit, self.recipe, self.device)
        self._kept[unit] = copy
        return copy
