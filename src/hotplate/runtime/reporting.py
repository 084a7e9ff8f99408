"""Making a `Report`: a summary of each model, and then their sum."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from hotplate.programs.interface import Rewrites
from hotplate.programs.matmul import choices
from hotplate.programs.state import has_own_forward
from hotplate.quantize.quantizer import BaseQuantizer
from hotplate.reports import Calibration, Placement, Report, grouped
from hotplate.residency.manager import Manager
from hotplate.runtime import origins
from hotplate.runtime.state import PreparedModel, Resources
from hotplate.runtime.stats import Stats


@dataclass(frozen=True, eq=False)
class ModelSummary:
    """One model's part of a report."""

    label: str
    runs_in_every_step: bool
    block_reasons: dict[str, str | None]  # why eager; "" if compiled, None if never called
    pending: frozenset[str]  # the keys of the programs that are being built for it
    rewrites: list[str]  # once for each block that has it
    device_graphs: int
    streamed_bytes: int  # in the latest forward
    placement: Placement
    calibration: Calibration | None
    notes: list[str]


def summarize(
    model: nn.Module,
    prepared: PreparedModel,
    resources: Resources,
    unmerged_loras: dict[str, str],
    quantizer: BaseQuantizer | None,
) -> ModelSummary:
    """Return what a report says about `model`."""
    blocks, graphs, notices = prepared.blocks, resources.graphs, resources.notices
    background = resources.background
    rewrites = {
        name: found
        for name, block in blocks.items()
        if not block.reason and (found := block.runner.rewrites)
    }
    notes = [*notices.notes.values(), *sorted(each.note for each in resources.fallbacks.taken)]
    if resources.programs and not blocks and "weights" not in notices.notes:
        notes.append("runs eagerly: it has no list of blocks")
    between = {name: b.reason for name, b in blocks.items() if b.is_between_blocks and b.reason}
    notes += [f"runs layers between its blocks eagerly: {line}" for line in grouped(between)]
    notes += [f"runs adapters unmerged: {line}" for line in grouped(unmerged_loras)]
    notes += [f"runs without rewrites: {line}" for line in grouped(_lost(rewrites))]
    if resources.programs and (origin := origins.origin_of(model)):
        notes += origin.notes
    notes += quantizer.notes() if quantizer else []
    notes += resources.executor.notes()
    if graphs is not None and graphs.failure:
        notes.append(f"runs without {resources.backend.graph_kind.value}: {graphs.failure}")
    dtypes = (weight.dtype for group in prepared.groups.values() for weight in group.sources)
    notes += choices.notes_on(resources.device, dtypes, compiles=bool(resources.programs))
    return ModelSummary(
        label=notices.label,
        runs_in_every_step=resources.role.runs_in_every_step,
        block_reasons=_block_reasons(prepared, resources),
        pending=background.queue.pending_for(resources.stats) if background else frozenset(),
        rewrites=[name for each in rewrites.values() for name in each.kept],
        device_graphs=0 if graphs is None else graphs.device_graphs,
        streamed_bytes=resources.executor.streamed_bytes,
        placement=resources.executor.placement(),
        calibration=quantizer.calibration if quantizer else None,
        notes=notes,
    )


def _block_reasons(prepared: PreparedModel, resources: Resources) -> dict[str, str | None]:
    reasons = {}
    for name, block in prepared.blocks.items():
        if block.is_between_blocks:
            continue
        reasons[name] = resources.eager_reason or block.reason
        module = block.module
        # A wrapper that goes on to our forward runs the program, and one that does not hides it.
        is_hidden = not has_own_forward(module) and block.wrapper is not vars(module)["forward"]
        if is_hidden and not resources.library.wraps_forward(module):
            reasons[name] = "its forward has been replaced"
    return reasons


def _lost(rewrites: Mapping[str, Rewrites]) -> dict[str, str]:
    return {
        name: ", ".join(f"{rewrite} ({reason})" for rewrite, reason in each.lost.items())
        for name, each in rewrites.items()
        if each.lost
    }


def report_on(models: Mapping[str, ModelSummary], stats: Stats, manager: Manager) -> Report:
    """Sum up `models`, by their names in a pipeline. One that has two names counts once."""
    distinct = list(dict.fromkeys(models.values()))
    stepping = [model for model in distinct if model.runs_in_every_step]
    labelled = {name or model.label: model for name, model in models.items()}
    reasons = {
        f"{name}.{block}".lstrip("."): reason
        for name, model in models.items()
        for block, reason in model.block_reasons.items()
    }
    return Report(
        quantized={
            f"{name}.{layer.name}".lstrip("."): model.calibration.format
            for name, model in models.items()
            if model.calibration
            for layer in model.calibration.layers
            if layer.quantized
        },
        calibration={name: m.calibration for name, m in labelled.items() if m.calibration},
        device=str(manager.backend.torch_device),
        memory=manager.budget,
        programs_built=stats.built,
        programs_loaded=stats.loaded,
        programs_pending=len({key for model in distinct for key in model.pending}),
        build_seconds=stats.build_seconds,
        compiled_blocks=sum(reason == "" for reason in reasons.values()),
        eager_blocks={name: reason for name, reason in reasons.items() if reason},
        rewrites=dict(Counter(name for model in distinct for name in model.rewrites)),
        cuda_graphs=sum(model.device_graphs for model in distinct),
        weight_bytes=sum(model.placement.weight_bytes for model in distinct),
        peak_device_bytes=stats.peak_device_bytes,
        streamed_bytes_per_step=sum(model.streamed_bytes for model in stepping or distinct),
        plan={name: model.placement for name, model in labelled.items()},
        notes=[
            *manager.backend.notes,
            *(f"{name} {note}" for name, model in labelled.items() for note in model.notes),
        ],
    )
