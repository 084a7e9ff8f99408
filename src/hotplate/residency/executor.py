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
from hotplate.weights.group import Adaptation, WeightGroup
from hotplate.weights.layout import WeightLayout

# Enough to keep the link busy, without making the first block wait until all are packed.
_LOOKAHEAD_BYTES, _LOOKAHEAD_GROUPS = 1 << 30, 3


class Offload(enum.Enum):
    """What the user asked diffusers for, in terms of residency."""

    MODEL = "only the running component is on the device"
    BLOCKS = "only the running blocks are on the device"


class Executor:
    rest: WeightGroup  # what lies between blocks, bound for a whole pass

    def __init__(self, device: Device) -> None:
        self.device = device
        self.layout = WeightLayout()
        self.offload: Offload | None = None
        self.groups: list[WeightGroup] = []
        self.order: list[WeightGroup] = []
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
        self._kept: dict[WeightGroup, Copy] = {}
        self._ring: Ring | None = None
        self._held_bytes: int | None = None
        self._missing: deque[WeightGroup] = deque()
        self._loading: dict[WeightGroup, int] = {}
        self._latest: Transfer | None = None
        self.seldom: set[WeightGroup] = (
            set()
        )  # used in only some steps, and so the first to be streamed
        self._skipped: set[WeightGroup] = set()
        self._adaptations: Mapping[WeightGroup, Adaptation] | None = None
        self._outdated: set[WeightGroup] = set()  # their buffers wait to be filled for other LoRAs

    def adopt(self, groups: Sequence[WeightGroup], rest: WeightGroup, layout: WeightLayout) -> None:
        """Follow a change in the component, keeping the copies that are still right."""
        self.forget_plan()
        keep = set(groups) if layout == self.layout else set()
        self._kept = {group: copy for group, copy in self._kept.items() if group in keep}
        self._adaptations = None
        self.groups, self.rest, self.layout, self.order = list(groups), rest, layout, []

    def _moving(self) -> None:
        """Call before a copy is made or dropped."""
        self._held_bytes = None
        self.on_move()

    def refresh(self, *, thoroughly: bool) -> None:
        self._held_bytes = None
        for group in self.groups:
            revision, nbytes = group.revision, group.nbytes
            group.refresh(thoroughly=thoroughly)
            if group.revision != revision:
                self._moving()
                self._kept.pop(group, None)
                if group.nbytes != nbytes or self._is_home(group):
                    self.forget_plan()

    def adapt(self, adaptations: Mapping[WeightGroup, Adaptation]) -> None:
        """Take up other LoRAs. Where it can, a copy keeps its address, and so graphs stay right."""
        if adaptations is self._adaptations:
            return
        self._adaptations = None
        for group in self.groups:
            if (adaptation := adaptations.get(group)) == group.adaptation:
                continue
            branch_bytes, copy = group.branch_bytes, self._kept.get(group)
            group.adapt(adaptation)
            if self.device.is_host or self._is_home(group) or branch_bytes != group.branch_bytes:
                self.forget_plan()
            if (
                copy
                and copy.buffer is not None
                and not branch_bytes + group.branch_bytes
                and not self.device.is_host
            ):
                self._outdated.add(group)
            else:
                self.evict(group)
                self._moving()
                self._kept.pop(group, None)
        self._adaptations = adaptations

    def expect(self, seldom: set[WeightGroup], skipped: set[WeightGroup]) -> None:
        """Say which units only some passes use, and which of them the next pass does not."""
        if seldom != self.seldom and self._ring:
            self.forget_plan()
        self.seldom, self._skipped = seldom, skipped

    # Memory

    def _is_home(self, group: WeightGroup) -> bool:
        """Whether the sources themselves take up device memory."""
        return not self.device.is_host and self.device.torch_device in group.devices

    def held_by(self, group: WeightGroup) -> int:
        copy = self._kept.get(group)
        return (copy.nbytes if copy else 0) + (group.nbytes if self._is_home(group) else 0)

    def cost_of(self, group: WeightGroup) -> int:
        """The device memory that `unit` takes while it is resident."""
        if self._is_home(group):
            return group.nbytes + sum(group.relaid_bytes(self.layout))
        return group.nbytes + group.branch_bytes

    def missing_bytes(self, groups: Sequence[WeightGroup]) -> int:
        return sum(self.cost_of(group) - self.held_by(group) for group in groups)

    @property
    def factor_bytes(self) -> int:
        """Room for the LoRAs that are on their way to being merged."""
        adaptations = () if self.device.is_host else (self._adaptations or {}).values()
        sizes = sorted(sum(group.nbytes for group, _ in each.factors) for each in adaptations)
        is_loading = self._outdated or not self._ring
        return sum(sizes if is_loading else sizes[-_LOOKAHEAD_GROUPS - 1 :])

    @property
    def held_bytes(self) -> int:
        # Kept, or each step would count the blocks of every other checkpoint.
        if self._held_bytes is None:
            ring = self._ring.nbytes if self._ring else 0
            self._held_bytes = sum(map(self.held_by, self.groups)) + ring
        return self._held_bytes

    def evict(self, group: WeightGroup) -> None:
        if self.held_by(group) and not group.is_bound:
            self._moving()
            self._kept.pop(group, None)
            if self._is_home(group):
                group.refresh()
                group.ensure_flat_buffer()

    def shrink(self, nbytes: int, spare: Sequence[WeightGroup] = ()) -> int:
        """Free `nbytes` if possible, and return how many are still wanted."""
        if not spare and nbytes > 0:
            nbytes -= self._ring.nbytes if self._ring else 0
            self.forget_plan()
        spared = set(spare)
        # The first blocks go last: while they run, the others have time to return.
        used = dict.fromkeys([self.rest, *self.order])
        for group in [*(group for group in self.groups if group not in used), *reversed(used)]:
            if nbytes <= 0:
                break
            if group not in spared:
                before = self.held_by(group)
                self.evict(group)
                nbytes -= before - self.held_by(group)
        return nbytes

    def leave_home(self) -> None:
        """Move sources that are on the device to the host, from where they return in one piece."""
        for group in filter(self._is_home, self.groups):
            self.forget_plan()
            self.evict(group)

    def park(self) -> None:
        self.forget_plan()
        for group in self.groups:
            self.evict(group)

    def forget_copies(self) -> None:
        self.forget_plan()
        self._kept.clear()

    def forget_plan(self) -> None:
        self._moving()
        self.plan, self._ring = None, None
        self._missing.clear()
        self._loading.clear()

    # Running

    def follow(self, plan: Plan, order: Sequence[WeightGroup]) -> None:
        """Take up `plan`, for which the manager has made room."""
        self.plan, self.latest_plan, self.order = plan, plan, list(order)
        self._held_bytes = None
        streamed = [order[position] for position in plan.streamed]
        if streamed:
            self._ring = Ring(self.device, self.layout, streamed, plan.slots, plan.slot_bytes)

    def begin(self) -> None:
        streamed = self._ring.positions if self._ring else {}
        self._missing = deque(u for u in self.order if self._lacks(u) and u not in streamed)
        if self._ring:
            self._ring.skipped = self._skipped
        self.streamed_bytes = 0

    def preload(self, groups: Sequence[WeightGroup]) -> None:
        for group in groups:
            if self._lacks(group):
                self._keep(group)

    def _lacks(self, group: WeightGroup) -> bool:
        return group not in self._kept or not self._kept[group].is_current

    def keeps_mapped(self, group: WeightGroup) -> bool:
        """Whether `unit` stays, in pages that can be dropped once a program has its own form."""
        return isinstance(self._kept.get(group), copies.Mapped)

    @property
    def has_current_copies(self) -> bool:
        return not self._outdated

    @property
    def is_settled(self) -> bool:
        """Whether a pass would copy nothing."""
        return self.plan is not None and not self._ring and not self._missing and not self._loading

    def acquire(self, group: WeightGroup) -> None:
        """Bind `unit`'s device weights."""
        forks.checkpoint()
        self._held_bytes = None
        group.refresh()
        if self._ring and group in self._ring.positions:
            copy = self._ring.take(group)
            self.streamed_bytes += group.nbytes
        else:
            copy = self._keep(group) if self._lacks(group) else self._kept[group]
        if self._missing or self._loading:
            self._loading.pop(group, None)
            self._load_ahead()
        if self._ring:
            self._ring.fill()
        self._latest = copy.transfer or self._latest
        group.bind(copy.weights(), self.runs_other_code, self.leaks_weights)
        self._outdated.discard(group)

    def release(self, group: WeightGroup) -> None:
        group.unbind()
        if self._ring and group in self._ring.positions:
            self._held_bytes = None
            self._ring.give_back(group)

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
        for group in self.groups:
            with contextlib.suppress(HotplateError):  # the error that ended the pass comes first
                group.unbind()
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
            len(self._loading) < _LOOKAHEAD_GROUPS or sum(self._loading.values()) < _LOOKAHEAD_BYTES
        ):
            group = self._missing.popleft()
            if self._lacks(group) and self.device.streams and not self.in_place:
                self._keep(group)
                self._loading[group] = group.nbytes

    def _keep(self, group: WeightGroup) -> Copy:
        earlier = self._kept.pop(group, None)
        if earlier and group in self._outdated and earlier.revision == group.revision:
            earlier.settle()
            self._kept[group] = copies.uploaded(group, self.layout, self.device, earlier.buffer)
            return self._kept[group]
        del earlier  # before its successor is allocated
        self._moving()
        here = group.devices <= {self.device.torch_device}
        if self.in_place or (here and not self.device.is_host and not group.adaptation):
            if self.in_place and not (here and group.is_usable_in_place()):
                group.ensure_flat_buffer()
            copy = copies.in_place(group, self.layout, self.device)
        elif self.device.is_host and not group.adaptation:
            copy = copies.Mapped(group, self.device)
        elif self.device.streams:
            copy = copies.uploaded(group, self.layout, self.device, None)
        else:
            if group.devices != {torch.device("cpu")}:
                group.ensure_flat_buffer()
            copy = copies.copied(group, self.layout, self.device)
        self._kept[group] = copy
        return copy
