"""`hotplate.save`: writing a bundle. This is the only file of the package that reads a runner."""

import contextlib
import dataclasses
import os
import shutil
import warnings
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import torch

from hotplate.api import checked_models
from hotplate.bundle import atomic, components, files, manifest, models, signatures, values
from hotplate.bundle.tensors import Address
from hotplate.errors import BundleError, HotplateError, HotplateWarning, summary
from hotplate.hf import calibration
from hotplate.hf.pipeline_state import models_of, pipeline_state_of
from hotplate.options import SAVED_OPTIONS, Options, require_bool
from hotplate.programs.disk_cache import DiskCache
from hotplate.quantize.quantizer import Quantizer
from hotplate.runtime import origins
from hotplate.runtime.calls import call_scope
from hotplate.runtime.partition import REST
from hotplate.runtime.runner import ModelRunner, runner_of
from hotplate.step_cache import registry as step_caches
from hotplate.torch_private import uncompiled
from hotplate.weights.group import WeightGroup


def save(target: Any, folder: str | os.PathLike[str], *, programs_only: bool = False) -> Path:
    """Write an accelerated pipeline or model as a bundle, and return its folder.

    It holds the programs that the calls so far have needed, and waits for any that are building
    in the background. `folder` must be new, empty or a bundle, and is replaced in one step. If an
    error is raised, it is as it was.

    Args:
        programs_only: Leave the models out. The folder then serves as a read-only `cache_dir`.
    """
    target = uncompiled(target)
    checked_models(target, "save")
    require_bool(programs_only, "programs_only")
    folder = atomic.destination(folder, "folder")
    with _locked(target) as (options, runners):
        for runner in runners.values():
            origins.verify(runner.model)
            runner.sync_structure()
            runner.executor.refresh(thoroughly=True)
        outline = None if programs_only else _outline(target, folder)
        calibration.before_saving(runners)
        _finish_builds(runners)
        with atomic.replacing(folder) as draft:
            _write_programs(runners, draft)
            if outline is None:
                _write_calibrations(runners, draft)
                content: dict[str, Any] = {"parts": None}
            else:
                _write_components(outline, draft)
                content = outline.content | {"options": _saved_options(options)} | _signature(draft)
            for runner in runners.values():
                origins.verify(runner.model)  # its file may have been overwritten meanwhile
            manifest.write(draft, content | {"files": files.listing(draft)})
    return folder


@contextlib.contextmanager
def _locked(target: Any) -> Iterator[tuple[Options, dict[str, ModelRunner]]]:
    """Yield the target's options and runners, while no other thread can call or change it."""
    state = pipeline_state_of(target)
    found = {name: runner_of(model) for name, model in models_of(target).items()}
    runners = {name: runner for name, runner in found.items() if runner}
    if state is None and (not found or len(runners) < len(found)):
        raise HotplateError(
            f"this {type(target).__name__} has not been accelerated; call hotplate.accelerate first"
        )
    with torch.inference_mode(False), torch.no_grad():
        if state:
            is_parked = state.is_parked
            with state.calling() as (_, runners):
                state.is_parked = is_parked
                yield state.options, runners
        else:
            first = next(iter(runners.values()))
            with call_scope(first.manager):
                yield step_caches.switched_off(first.options), runners


def _finish_builds(runners: dict[str, ModelRunner]) -> None:
    for resources in (runner.resources for runner in runners.values()):
        if resources.background:
            resources.background.finish()
            if resources.background.queue.awaits_a_call(resources.stats):
                resources.notices.warn(
                    "is saved without some programs, whose builds only another call can start; "
                    "call it once more, and save again"
                )


def _write_programs(runners: dict[str, ModelRunner], draft: Path) -> None:
    for runner in runners.values():
        programs = runner.resources.programs
        for entry in programs.entries_for(runner.resources.stats) if programs else ():
            DiskCache(draft).copy_in(entry)


def _signature(draft: Path) -> dict[str, Any]:
    """Return the manifest's entry that signs the programs, or warn if no key can be kept."""
    paths = [path for path in draft.glob("programs/**/*") if path.is_file()]
    programs = ((path.relative_to(draft).as_posix(), path.read_bytes()) for path in paths)
    try:
        return {"signature": signatures.sign(programs)} if paths else {}
    except BundleError as error:
        text = f"the bundle's programs will need trust_programs=True, since {error}"
        warnings.warn(text, HotplateWarning, stacklevel=3)
        return {}


def _write_calibrations(runners: dict[str, ModelRunner], draft: Path) -> None:
    """Copy calibration files into a folder of programs, which will serve as a read-only cache."""
    for runner in runners.values():
        quantizer = runner.quantizer
        if isinstance(quantizer, Quantizer) and quantizer.calibration:
            folder = origins.portable(quantizer.settings).folder(draft)
            folder.mkdir(exist_ok=True)
            shutil.copy(quantizer.calibration.file, folder)


def _write_components(outline: components.BundleOutline, draft: Path) -> None:
    for name, data in outline.files.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).write_bytes(data)
    seen: dict[Hashable, Address] = {}
    for model, own in outline.outlines.items():
        runner = runner_of(model)
        assert runner is not None
        measured = runner.quantizer.calibration if runner.quantizer else None
        models.write(model, own, _groups_in_order(runner), measured, draft, seen)


def _groups_in_order(runner: ModelRunner) -> list[WeightGroup]:
    """Return the weight groups as a first call needs them, so that loading reads sequentially."""
    own = dict.fromkeys(runner.groups.values())
    used = [group for group in runner.executor.order if group in own]
    return list(dict.fromkeys([runner.groups[REST], *used, *own, *runner.adapters.groups]))


def _outline(target: Any, folder: Path) -> components.BundleOutline:
    try:
        with atomic.scratch(folder) as scratch:
            return components.describe(target, scratch)
    except HotplateError:
        raise
    except Exception as error:  # each library has errors of its own, for a full disk too
        raise BundleError(
            f"this {type(target).__name__} cannot be saved: {summary(error)}; check the space on "
            "the disk, and that save_pretrained and from_pretrained work for it"
        ) from error


def _saved_options(options: Options) -> dict[str, Any]:
    kept = {name: getattr(options, name) for name in SAVED_OPTIONS}
    if options.quantize:
        kept["quantize"] = dataclasses.asdict(origins.portable(options.quantize))
    return values.encode_all(kept)
