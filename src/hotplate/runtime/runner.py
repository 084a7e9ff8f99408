"""One accelerated model. All state lives here, so any pipeline that holds the model is right."""

import functools
import threading
import weakref
from typing import Any

import torch
from torch import nn

from hotplate import forks, garbage
from hotplate.hf import calibration, conventions, fuse_lora, methods
from hotplate.hf.casts import Casts
from hotplate.hf.offload_hooks import offloading_of, remove_offloading
from hotplate.lora.manager import LoraManager
from hotplate.options import Options, records_folder
from hotplate.programs.cpu_graph import Recorder
from hotplate.programs.graphs import Capturer, Graphs
from hotplate.programs.program_cache import BuildStats, ProgramCache
from hotplate.programs.watch import Watch
from hotplate.quantize.quantizer import BaseQuantizer, Quantizer
from hotplate.residency.device import resolve_device
from hotplate.residency.executor import Executor
from hotplate.residency.manager import manager_for
from hotplate.runtime import bundled, entry, hooks, patches
from hotplate.runtime.activations.keys import Fingerprint
from hotplate.runtime.blocks import conditioning
from hotplate.runtime.blocks.blocks import Block, ScaledBlock
from hotplate.runtime.blocks.coverage import blocks_of
from hotplate.runtime.calls import Call, Stats
from hotplate.runtime.context import Pass
from hotplate.runtime.execution_order import Orders
from hotplate.runtime.fallbacks import Concession
from hotplate.runtime.hooks import Gate
from hotplate.runtime.inspection import Inspector
from hotplate.runtime.notices import Notices
from hotplate.runtime.partition import REST, Structure, survey, unsupported_weight
from hotplate.step_cache.session import StepCacheSession
from hotplate.torch_private import CALL_SLOT, CHILDREN, WEIGHTS, uncompiled
from hotplate.weights.group import WeightGroup, identity_of
from hotplate.weights.host import HostAllocator
from hotplate.weights.layout import WeightLayout
from hotplate.weights.tables import install_tables


def runner_of(module: nn.Module) -> "ModelRunner | None":
    return vars(module).get("_hotplate")


class ModelRunner(patches.Attachment):
    def __init__(self, root: nn.Module, options: Options, name: str) -> None:
        self.name = name  # in the pipeline that adopted it, or "" for a lone module
        self.quantizer: BaseQuantizer | None = None
        self._quantizer_revision = 0
        self._root = weakref.ref(root, self._dissolve)
        self.label = type(root).__name__
        self.ledger = Stats()
        self.holders: weakref.WeakSet[Any] = weakref.WeakSet()  # the pipelines that have it
        self.casts = Casts()
        self.adapters = LoraManager()
        self.inspector, self.fingerprint = Inspector(root), Fingerprint()
        self.reuse: StepCacheSession | None = None  # during a pipeline's call
        self.notices = Notices(self.label)
        self.thread: int | None = None  # the one that is inside
        self.current: Pass | None = None
        self.structure = Structure()
        self.groups: dict[str, WeightGroup] = {}
        self.blocks: dict[str, Block] = {}
        self._lender = hooks.owner_of(root)  # a larger model that this one is a part of
        self.concessions: set[Concession] = set()
        self.survived: set[Any] = set()  # the kinds of pass that needed no further concession
        self.checked_in: Call | None = None  # the latest call that looked for changes thoroughly
        self.plain_reason = ""  # why the call that is inside runs without a pass
        self.channels_last = False
        self.options = options
        self._join(options)
        forks.in_child(self, ModelRunner._leave)

    @property
    def root(self) -> nn.Module:
        root = self._root()
        assert root is not None
        return root

    # Settings

    def configure(self, options: Options) -> None:
        """Apply `options`, whose device is resolved, and read the weights afresh."""
        with self.manager.lock:
            if options.device != self.device:
                self.executor.park()
            self.executor.forget_copies()
            self.manager.executors.discard(self.executor)
            offload, self.options = self.executor.offload, options
        self._join(options)
        self.executor.offload = offload

    def _join(self, options: Options) -> None:
        assert isinstance(options.device, torch.device)
        self.device = options.device
        self.manager = manager_for(self.device)
        driver = self.manager.device
        cache = options.cache_folder()
        self.records = records_folder(cache)
        self.library: ProgramCache | None = None
        if options.compile and driver.compiles:
            tunes = options.compile == "max"
            self.library = bundled.library(self.root, cache, driver, tunes)
        self.host = HostAllocator(cache, conventions.runs_in_every_step(self.root))
        inspector, notices = self.inspector, self.notices

        def warn(cause: str) -> None:
            notices.warn(f"runs without graphs: {cause}")

        capturer: Capturer = Recorder(self.device)
        if self.library and driver.captures:
            capturer = self.library.capturer(driver, self.label, warn)
        self.graphs = Graphs(capturer, lambda: inspector.current().state, warn)
        with self.manager.lock:
            self.executor = Executor(driver)
            self.executor.on_move = self.graphs.clear
            self.blocks = {}
            if self.quantizer or options.quantize:
                self.quantizer, self.groups = None, {}
            self.quantizer = bundled.quantizer_for(self.root, options.quantize, self.device)
            is_reachable = calibration.is_reachable(self.name, self.root)
            if options.quantize and is_reachable and not self.quantizer:
                make_room = functools.partial(self.manager.make_room, but=self.executor)
                self.quantizer = Quantizer(
                    options.quantize, self.name, self.label, self.device, cache, make_room
                )
            self._survey()
            self.manager.executors.add(self.executor)

    def move_to(self, device: torch.device) -> None:
        if device != self.device:
            self.configure(self.options.updated(device=device))

    @property
    def eager_reason(self) -> str:
        if self.library:
            return self.plain_reason
        return (
            "compile=False" if not self.options.compile else f"{self.device.type} has no compiler"
        )

    # Structure

    def owns(self, module: nn.Module) -> bool:
        return hooks.owner_of(module) in (None, self, self._lender)

    @garbage.paused()  # it makes many objects and no garbage, which would be searched repeatedly
    def _survey(self) -> None:
        root = self.root
        for module in list(root.modules()):
            install_tables(module)
            children = vars(module)[CHILDREN]
            children.update({name: uncompiled(child) for name, child in children.items()})
        watch = Watch()
        self.adapters.find(root, self.owns, watch)
        for layer in self.adapters.all_layers:
            fuse_lora.install(layer)
        for name, layer in self.adapters.layers.items():
            hooks.install(layer, hooks.Bypass(self, name, layer))
        self.structure = survey(root, self.owns, whole=Concession.WHOLE in self.concessions)
        self.notices.note("weights", "")
        if unsupported := unsupported_weight(root):
            self.notices.note(
                "weights", f"runs eagerly and stays on the device: it has {unsupported} weights"
            )
            type(root).to(root, self.device)
            self.adapters.release()
            self.structure = survey(root, self.owns, whole=True)
            self.structure.slots, self.structure.blocks = {REST: []}, []

        if self.quantizer:
            modules = {name: self.structure.modules[name] for name in self.structure.blocks}
            self.quantizer.find_layers(root, modules, self.structure.slots)
            self._quantizer_revision = self.quantizer.revision
        earlier = {identity_of(group.slots): group for group in self.groups.values()}
        self.groups = {
            name: earlier.get(identity_of(slots))
            or WeightGroup(name, slots, self.host, self.quantizer)
            for name, slots in self.structure.slots.items()
        }
        keeps_layout = Concession.LAYOUT in self.concessions or unsupported
        channels_last = bool(self.library) and not keeps_layout
        kept = self.blocks if channels_last == self.channels_last else {}
        self.channels_last = channels_last
        # On a CPU the library that convolves has a layout of its own for weights.
        layout = WeightLayout(channels_last and not self.manager.device.is_host)
        self.executor.adopt(list(self.groups.values()), self.groups[REST], layout)
        self.executor.refresh(thoroughly=False)
        self.adapters.group(self.groups, self.structure.modules, self.host)
        self.blocks = blocks_of(self, kept)
        self.scaled_blocks = [b for b in self.blocks.values() if isinstance(b, ScaledBlock)]
        swept = (conditioning.swept_in(block.module, block.name) for block in self.scaled_blocks)
        self.inspector.reset({name: each[name] for each in swept for name in each})
        self.survived.clear()
        is_convolutional = any(
            isinstance(m, nn.Conv2d) and self.structure.group_of[name] != REST
            for name, m in self.structure.modules.items()
        )
        has_maps = any(isinstance(m, nn.Conv2d | nn.Conv3d | nn.GroupNorm) for m in root.modules())
        self.possible_concessions = {Concession.LAYOUT} if channels_last and has_maps else set()
        if not self.manager.device.is_host and len(self.groups) > 1:
            self.possible_concessions.add(Concession.WHOLE)
        self.convolves_on_host = channels_last and is_convolutional and self.manager.device.is_host
        # Gates go by name, since a wrapper may hold on to one from an earlier survey.
        inside = ((name, group) for name, group in self.structure.group_of.items() if group != REST)
        self.group_of = {name: self.groups[group] for name, group in inside if group in self.groups}
        self.orders = Orders(self.groups, self.group_of)
        bundled.mind_checkpoints(self)
        self._patch(root, watch)

    def _patch(self, root: nn.Module, watch: Watch) -> None:
        for name, module in {"": root, **self.structure.modules}.items():
            attributes = vars(module)
            if not name or name in self.structure.weighted:
                hooks.install(module, Gate(self, name, module, "__call__"))
            else:
                attributes.pop(CALL_SLOT, None)
            if name in self.blocks:
                hooks.install(module, Gate(self, name, module, "forward"))
            watch.entry(attributes, "forward")
            watch.entry(attributes, CALL_SLOT)
            for kind in (CHILDREN, *WEIGHTS):
                watch.table(attributes[kind])
        for name in methods.patch_root(self, root):
            watch.entry(vars(root), name)
        borrowed = [module for module in root.modules() if not self.owns(module)]
        for module in borrowed:  # ours as soon as its owner is gone
            watch.entry(vars(module), CALL_SLOT)
        self._borrows = bool(borrowed)
        self._watch = watch.start()

    def follow_changes(self) -> None:
        """Catch up with modules or weights that were replaced, compiled or given offload hooks."""
        if self._watch.changed():
            root = self.root
            if offloading := offloading_of(root):
                remove_offloading(root)
                self.move_to(resolve_device(offloading[0]))
                self.executor.offload = offloading[1]
            self._survey()
        elif self.quantizer and self.quantizer.revision != self._quantizer_revision:
            self._survey()

    def follow_weights(self, thoroughly: bool, hashes_held: bool = False) -> None:
        """Catch up with edits and with the LoRAs' settings. `thoroughly` is for once in a call."""
        if self.adapters.follow_settings() and self.adapters.insides_changed():
            self._survey()
        self.executor.refresh(thoroughly=thoroughly or hashes_held)
        for factors in self.adapters.active_groups if thoroughly or hashes_held else ():
            factors.refresh(thoroughly=True)

    def follow_code(self, thoroughly: bool) -> None:
        """Merge LoRAs only while no code in a pass could tell. `thoroughly` is as above."""
        self.inspector.expire()
        if thoroughly and self.adapters.insides_changed():
            self._survey()
        if not thoroughly and not self.adapters.layers:
            return
        inspection, layers = self.inspector.current(), self.adapters.all_layers
        obstacle = inspection.obstacle_to_merging(layers) if layers else ""
        if inspection.depends_on_layout and Concession.LAYOUT in self.possible_concessions:
            self.concede(self.concessions | {Concession.LAYOUT})
        if obstacle != self.adapters.obstacle:
            self.adapters.obstacle = obstacle
            self._survey()

    def _dissolve(self, _: object) -> None:
        """Break the cycles through our patches, so that memory is freed without a collection."""
        for module in (*self.structure.modules.values(), *self.adapters.layers.values()):
            if hooks.owner_of(module) is self:
                patches.remove(module)
        self.inspector.reset({})
        vars(self).clear()

    def _leave(self) -> None:
        """After a fork, leave on behalf of a thread that the child lacks."""
        if self.is_alive and self.thread not in (None, threading.get_ident()):
            self.thread, self.current, self.plain_reason = None, None, ""
            for group in (*self.groups.values(), *self.adapters.groups):
                if self.manager.lock.survives:
                    group.unbind()

    @property
    def is_alive(self) -> bool:
        return bool(vars(self))

    def concede(self, concessions: set[Concession]) -> None:
        self.concessions, earlier = concessions, self.blocks
        self._survey()
        for name in earlier.keys() & self.blocks.keys():  # the report tells of their latest call
            self.blocks[name].reason = earlier[name].reason

    # Running

    enter = entry.enter

    def least_bytes(self) -> int:
        """The weights that must be on the device at once, as they are quantized and adapted now."""
        self.follow_changes()
        self.follow_weights(thoroughly=False)
        self.executor.adapt(self.adapters.adaptations())
        return self.manager.least(
            self.executor, [u for u in self.groups.values() if u.name != REST]
        )

    def graphs_for(self, gate: Gate) -> Graphs | None:
        moves = self.executor.offload or self._borrows
        driver = self.manager.device
        can = self.library and (driver.captures or driver.is_host) and not moves
        return (
            self.graphs
            if gate.is_step and can and not conventions.is_encoder(gate.module)
            else None
        )

    @property
    def graph_count(self) -> int:
        return self.graphs.device_graphs

    # Counting

    def _ledgers(self, call: Call) -> list[Stats]:
        return [self.ledger, *([call.ledger] if call.ledger else (h.ledger for h in self.holders))]

    def credit(self, call: Call, tally: BuildStats) -> None:
        for ledger in self._ledgers(call):
            ledger.credit(tally)

    def record_peak(self, call: Call, nbytes: int) -> None:
        for ledger in self._ledgers(call):
            ledger.note_peak(nbytes)
