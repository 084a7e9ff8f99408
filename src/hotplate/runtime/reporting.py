"""Gathering a report from components."""

from collections import Counter

from hotplate.hf import conventions
from hotplate.programs.state import has_own_forward
from hotplate.programs.verdicts import Rewrites
from hotplate.reports import Placement, Report, grouped
from hotplate.residency.manager import Manager
from hotplate.runtime import bundled
from hotplate.runtime.calls import Stats
from hotplate.runtime.runner import ModelRunner


def report_on(components: dict[str, ModelRunner], ledger: Stats, manager: Manager) -> Report:
    reasons = {
        f"{name}.{block}".lstrip("."): reason
        for name, component in components.items()
        for block, reason in _reasons(component).items()
    }
    distinct = set(components.values())
    steps = [
        c for c in distinct if not conventions.is_encoder(c.root) and not hasattr(c.root, "decode")
    ]
    labelled = {name or component.label: component for name, component in components.items()}
    calibrations = {
        name: component.quantizer.calibration
        for name, component in components.items()
        if component.quantizer and component.quantizer.calibration
    }
    return Report(
        quantized={
            f"{name}.{layer.name}".lstrip("."): calibration.format
            for name, calibration in calibrations.items()
            for layer in calibration.layers
            if layer.quantized
        },
        calibration={name or components[name].label: each for name, each in calibrations.items()},
        device=str(manager.device.torch_device),
        memory=manager.budget,
        programs_built=ledger.built,
        programs_loaded=ledger.loaded,
        build_seconds=ledger.build_seconds,
        compiled_blocks=sum(reason == "" for reason in reasons.values()),
        eager_blocks={name: reason for name, reason in reasons.items() if reason},
        rewrites=dict(
            Counter(n for c in distinct for each in _rewrites(c).values() for n in each.kept)
        ),
        cuda_graphs=sum(component.graph_count for component in distinct),
        weight_bytes=sum(
            group.nbytes for component in distinct for group in component.groups.values()
        ),
        peak_device_bytes=ledger.peak_device_bytes,
        streamed_bytes_per_step=sum(c.executor.streamed_bytes for c in steps or distinct),
        plan={name: _placement(component) for name, component in labelled.items()},
        notes=_device_notes(manager)
        + [f"{name} {note}" for name, component in labelled.items() for note in _notes(component)],
    )


def _reasons(component: ModelRunner) -> dict[str, str | None]:
    reasons = {}
    for name, block in component.blocks.items():
        if block.is_joint:
            continue
        reasons[name] = component.eager_reason or block.reason
        module = block.module
        # A wrapper that goes on to our forward runs the program, and one that does not hides it.
        is_hidden = not has_own_forward(module) and block.wrapper is not vars(module)["forward"]
        if is_hidden and "_diffusers_hook" not in vars(module):
            reasons[name] = "its forward has been replaced"
    return reasons


def _rewrites(component: ModelRunner) -> dict[str, Rewrites]:
    blocks = component.blocks.items()
    return {name: found for name, b in blocks if not b.reason and (found := b.runner.rewrites)}


def _device_notes(manager: Manager) -> list[str]:
    if manager.device.streams:
        return []
    return [f"{manager.device.torch_device.type} has no streams, so weights move by plain copies"]


def _notes(component: ModelRunner) -> list[str]:
    notes = [*component.notices.notes.values(), *sorted(c.note for c in component.concessions)]
    if component.library and not component.blocks and "weights" not in component.notices.notes:
        notes.append("runs eagerly: it has no list of blocks")
    joints = {name: b.reason for name, b in component.blocks.items() if b.is_joint and b.reason}
    notes += [f"runs layers between its blocks eagerly: {line}" for line in grouped(joints)]
    notes += [f"runs adapters unmerged: {line}" for line in grouped(component.adapters.unmerged)]
    lost = {
        name: ", ".join(f"{rewrite} ({reason})" for rewrite, reason in each.lost.items())
        for name, each in _rewrites(component).items()
        if each.lost
    }
    notes += [f"runs without rewrites: {line}" for line in grouped(lost)]
    notes += bundled.notes(component)
    if component.quantizer:
        notes += component.quantizer.notes()
    if component.executor.offload and not component.manager.in_place:
        notes.append(f"is offloaded: {component.executor.offload.value}")
    if component.graphs.failure:
        lacks = "a recorded pass" if component.manager.device.is_host else "a CUDA graph"
        notes.append(f"runs without {lacks}: {component.graphs.failure}")
    packs = [group.flat_buffer for group in component.groups.values() if group.flat_buffer]
    if not component.manager.device.is_host and any(pack.pinned is False for pack in packs):
        notes.append("could not be page-locked, so its copies are slower")
    return notes


def _placement(component: ModelRunner) -> Placement:
    executor, groups = component.executor, component.groups.values()
    packs = [group.flat_buffer for group in groups if group.flat_buffer]
    host = "memory" if packs or all(u.devices != {component.device} for u in groups) else "device"
    host = "pinned memory" if any(pack.pinned for pack in packs) else host
    host = "file" if any(pack.in_file for pack in packs) else host
    weight_bytes = sum(group.nbytes for group in groups)
    plan, in_place = executor.latest_plan, component.manager.in_place
    streamed = len(plan.streamed) if plan else 0
    return Placement(
        weight_bytes=weight_bytes,
        device_bytes=weight_bytes if in_place else executor.held_bytes,
        resident_blocks=len(executor.order) - streamed if plan else 0,
        streamed_blocks=streamed,
        streamed_bytes=plan.streamed_bytes if plan else 0,
        activation_bytes=executor.reserve,
        host="device" if in_place and host != "file" else host,
    )
