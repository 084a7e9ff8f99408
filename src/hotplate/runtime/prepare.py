"""Preparing a model to run: its resources, weight groups, blocks and hooks.

The runner calls these again whenever the options or the model's structure have changed. What is
still valid is carried over, so that a change costs no copy and no build that it need not.
"""

import functools
from collections.abc import Mapping

import torch
from torch import nn

from hotplate import garbage
from hotplate.lora.manager import LoraManager
from hotplate.options import Options, records_folder
from hotplate.programs.cpu_graph import Recorder
from hotplate.programs.graphs import Graphs
from hotplate.programs.matmul import speeds
from hotplate.programs.program_cache import ProgramCache, program_cache_for
from hotplate.programs.state import Swept
from hotplate.programs.watch import Watch
from hotplate.quantize.convert import room_maker
from hotplate.quantize.quantizer import BaseQuantizer, Quantizer, StoredQuantizer
from hotplate.quantize.stored import stored_weights
from hotplate.residency.backends import Backend, GraphKind
from hotplate.residency.executor import Executor
from hotplate.residency.manager import manager_for
from hotplate.runtime import hooks, origins
from hotplate.runtime.background import builds_for
from hotplate.runtime.blocks import conditioning
from hotplate.runtime.blocks.between import BetweenBlocks, StackHolder
from hotplate.runtime.blocks.block import Block, BlockSettings, ScaledBlock
from hotplate.runtime.context import ContextSlot
from hotplate.runtime.execution_order import ExecutionOrder
from hotplate.runtime.fallbacks import Fallback, Fallbacks
from hotplate.runtime.fingerprint import Fingerprint
from hotplate.runtime.hooks import BlockHook, BypassHook, EntryHook, WeightHook
from hotplate.runtime.inspection import Inspector
from hotplate.runtime.library import ModelLibrary, Role
from hotplate.runtime.notices import Notices
from hotplate.runtime.partition import REST, Structure, find_structure, unsupported_weight
from hotplate.runtime.state import PreparedModel, Resources
from hotplate.runtime.stats import Stats
from hotplate.torch_private import CALL_SLOT, CHILDREN, WEIGHTS, uncompiled
from hotplate.weights.group import WeightGroup, identity_of
from hotplate.weights.host import HostAllocator
from hotplate.weights.mapped import checkpoints_of
from hotplate.weights.tables import install_tables

_ENTRIES = ("__call__", "forward", "encode", "decode")  # pipelines never call a VAE's `forward`


def resources_for(
    model: nn.Module, options: Options, library: ModelLibrary, earlier: Resources | None
) -> Resources:
    """Return what `model` runs with under `options`, whose device is resolved."""
    inspector = earlier.inspector if earlier else Inspector(model, library.captures_outputs)
    notices = earlier.notices if earlier else Notices(type(model).__name__)
    device, role, cache = options.device, library.role_of(model), options.cache_folder()
    assert isinstance(device, torch.device)
    speeds.store_in(records_folder(cache))
    manager = manager_for(device)
    backend = manager.backend
    programs = background = graphs = None
    if options.compile and backend.compiles:
        origin = origins.origin_of(model)
        programs = program_cache_for(
            cache,
            device,
            bundled_cache=origin.bundled_cache if origin else None,
            autotune=options.compile == "max",
            graph_backend=backend if backend.graph_kind is GraphKind.DEVICE else None,
        )
        if options.compile == "background":
            background = builds_for(programs, cache, manager, library)
        if role is not Role.ENCODER:
            graphs = _graphs(backend, programs, inspector, notices)
    return Resources(
        library=library,
        inspector=inspector,
        fallbacks=earlier.fallbacks if earlier else Fallbacks(),
        notices=notices,
        stats=earlier.stats if earlier else Stats(),
        options=options,
        role=role,
        device=device,
        backend=backend,
        manager=manager,
        executor=Executor(backend) if graphs is None else Executor(backend, graphs.clear),
        host=HostAllocator(cache, role.runs_in_every_step),
        programs=programs,
        background=background,
        graphs=graphs,
        fingerprint=Fingerprint(library),
        estimates_folder=records_folder(cache),
    )


def _graphs(
    backend: Backend, programs: ProgramCache, inspector: Inspector, notices: Notices
) -> Graphs | None:
    def warn(cause: str) -> None:
        notices.warn(f"runs without graphs: {cause}")

    if backend.graph_kind is GraphKind.NONE:
        return None
    if backend.graph_kind is GraphKind.OPS:
        return Graphs(Recorder(backend.torch_device), lambda: inspector.current().state, warn)
    capturer = programs.capturer(backend, notices.label, warn)
    return Graphs(capturer, lambda: inspector.current().state, warn)


def quantizer_for(model: nn.Module, name: str, resources: Resources) -> BaseQuantizer | None:
    """Return what quantizes `model`'s weight groups, if anything does."""
    settings, device = resources.options.quantize, resources.device
    if origins.is_calibrated_for(settings, model) or stored_weights(model):
        origin = origins.origin_of(model)
        return StoredQuantizer(origin.calibration if origin else None, device)
    if not settings or not resources.library.can_calibrate(name, model):
        return None
    make_room = room_maker(resources.manager, resources.executor)
    cache = resources.options.cache_folder()
    return Quantizer(settings, name, type(model).__name__, device, cache, make_room)


@garbage.paused()  # it makes many objects and no garbage, which would be searched repeatedly
def prepare_model(
    slot: ContextSlot,
    resources: Resources,
    adapters: LoraManager,
    quantizer: BaseQuantizer | None,
    earlier_groups: Mapping[str, WeightGroup],
    earlier: PreparedModel | None,
) -> PreparedModel:
    """Partition the model of `slot`, hand its weight groups to the executor, and hook it."""
    model, watch = slot.model(), Watch()
    assert model is not None
    owns, fallbacks = functools.partial(hooks.owns, slot), resources.fallbacks.taken
    _unwrap_compiled(model)
    adapters.find(model, owns, watch)
    for name, layer in adapters.layers.items():  # first, so that the partition sees through them
        hooks.install(BypassHook(slot, name, layer), resources.library)
    patched = resources.library.patch_model(model, resources.device, adapters.all_layers)

    if unsupported := unsupported_weight(model):
        adapters.release()
        type(model).to(model, resources.device)
        structure = find_structure(model, owns, whole=True)
        structure.slots, structure.blocks = {REST: []}, []
    else:
        structure = find_structure(model, owns, whole=Fallback.WHOLE in fallbacks)
    note = f"runs eagerly and stays on the device: it has {unsupported} weights"
    resources.notices.note("weights", note if unsupported else "")

    channels_last = bool(resources.programs) and not (unsupported or Fallback.LAYOUT in fallbacks)
    groups = _weight_groups(model, structure, resources, quantizer, earlier_groups)
    layout = resources.backend.weight_layout(channels_last)
    resources.executor.adopt(list(groups.values()), groups[REST], layout)
    resources.executor.refresh(thoroughly=False)
    adapters.group(groups, structure.modules, resources.host)
    # On a GPU we go on reading a checkpoint's mapped files, where diffusers would not.
    weights = (each for group in (*groups.values(), *adapters.groups) for each in group.sources)
    origins.depend_on(model, checkpoints_of(weights, resources.options.cache_folder()))

    settings = BlockSettings(
        device=resources.device,
        channels_last=channels_last,
        library=resources.library,
        graphs=resources.graphs,
        notices=resources.notices,
        warns=bool(resources.options.compile),
        background=resources.background,
    )
    blocks = _blocks(structure, resources, settings, earlier.blocks if earlier else {})
    _install_hooks(slot, model, structure, blocks, resources.library)
    borrowed = [module for module in model.modules() if not owns(module)]
    _watch_structure(watch, model, structure, patched, borrowed)

    scaled_blocks = [block for block in blocks.values() if isinstance(block, ScaledBlock)]
    resources.inspector.reset(_swept_attributes(scaled_blocks))
    resources.fallbacks.forget_proofs()

    group_of = {
        name: groups[group]
        for name, group in structure.group_of.items()
        if group != REST and group in groups
    }
    return PreparedModel(
        structure=structure,
        groups=groups,
        group_of=group_of,
        blocks=blocks,
        scaled_blocks=scaled_blocks,
        order=ExecutionOrder(groups, group_of),
        is_convolutional=channels_last and _blocks_convolve(structure),
        channels_last=channels_last,
        borrows=bool(borrowed),
        possible_fallbacks=_possible_fallbacks(model, resources, channels_last, len(groups)),
        watch=watch.start(),
        fallbacks=fallbacks,
        quantizer_revision=quantizer.revision if quantizer else 0,
    )


def _swept_attributes(blocks: list[ScaledBlock]) -> Swept:
    """Return the attributes that reach programs as tensors, and so need no guard."""
    swept: Swept = {}
    for block in blocks:
        swept |= conditioning.swept_in(block.module, block.name)
    return swept


def _unwrap_compiled(model: nn.Module) -> None:
    """Undo `torch.compile` on the model's parts, and have their weight tables count fetches."""
    for module in list(model.modules()):
        install_tables(module)
        children = vars(module)[CHILDREN]
        children.update({name: uncompiled(child) for name, child in children.items()})


def _weight_groups(
    model: nn.Module,
    structure: Structure,
    resources: Resources,
    quantizer: BaseQuantizer | None,
    earlier: Mapping[str, WeightGroup],
) -> dict[str, WeightGroup]:
    if quantizer:
        blocks = {name: structure.modules[name] for name in structure.blocks}
        quantizer.find_layers(model, blocks, structure.slots)
    kept = {identity_of(group.slots): group for group in earlier.values()}
    return {
        name: kept.get(identity_of(slots)) or WeightGroup(name, slots, resources.host, quantizer)
        for name, slots in structure.slots.items()
    }


def _blocks(
    structure: Structure, resources: Resources, settings: BlockSettings, earlier: dict[str, Block]
) -> dict[str, Block]:
    """Return the modules that run as programs. Unchanged ones keep the programs that they chose."""
    modules = structure.modules
    kinds: dict[str, type[Block]] = {
        name: ScaledBlock if conditioning.image_prompters(modules[name]) else Block
        for name in structure.blocks
    }
    if kinds and resources.programs and resources.role is not Role.ENCODER:
        eager = resources.backend.eager_layers
        kinds |= {n: BetweenBlocks for n in structure.between if not isinstance(modules[n], eager)}
        kinds |= dict.fromkeys(structure.stack_holders, StackHolder)
    blocks = {}
    for name, kind in kinds.items():
        old = earlier.get(name)
        if old is None or type(old) is not kind or old.module is not modules[name]:
            blocks[name] = kind(name, modules[name], settings)
        else:
            blocks[name] = old.under(settings)
    return blocks


def _install_hooks(
    slot: ContextSlot,
    model: nn.Module,
    structure: Structure,
    blocks: Mapping[str, Block],
    library: ModelLibrary,
) -> None:
    for method in _ENTRIES:
        if callable(getattr(type(model), method, None)):
            hooks.install(EntryHook(slot, model, method), library)
    for name, module in structure.modules.items():
        if name in structure.weighted:
            hooks.install(WeightHook(slot, name, module), library)
        else:
            vars(module).pop(CALL_SLOT, None)
        if name in blocks:
            hooks.install(BlockHook(slot, name, module), library)


def _watch_structure(
    watch: Watch,
    model: nn.Module,
    structure: Structure,
    patched: list[str],
    borrowed: list[nn.Module],
) -> None:
    """Add to `watch` all that would make the partition or the hooks out of date."""
    for attributes in map(vars, (model, *structure.modules.values())):
        watch.entry(attributes, "forward")
        watch.entry(attributes, CALL_SLOT)
        for kind in (CHILDREN, *WEIGHTS):
            watch.table(attributes[kind])
    for name in (*_ENTRIES[1:], *patched):
        watch.entry(vars(model), name)
    for module in borrowed:  # ours as soon as its owner is gone
        watch.entry(vars(module), CALL_SLOT)


def _blocks_convolve(structure: Structure) -> bool:
    return any(
        isinstance(module, nn.Conv2d) and structure.group_of[name] != REST
        for name, module in structure.modules.items()
    )


def _possible_fallbacks(
    model: nn.Module, resources: Resources, channels_last: bool, group_count: int
) -> frozenset[Fallback]:
    possible = set()
    mapping = nn.Conv2d | nn.Conv3d | nn.GroupNorm
    if channels_last and any(isinstance(module, mapping) for module in model.modules()):
        possible.add(Fallback.LAYOUT)
    if group_count > 1 and not resources.backend.can_read(torch.device("cpu")):
        possible.add(Fallback.WHOLE)
    return frozenset(possible)
