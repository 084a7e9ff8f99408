"""`save`."""

import contextlib
import dataclasses
import os
import shutil
import warnings
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hotplate.api import checked_models
from hotplate.bundle import atomic, files, manifest, models, parts, signatures, values
from hotplate.bundle.tensors import Address
from hotplate.errors import BundleError, HotplateError, HotplateWarning, summary
from hotplate.hf import calibration
from hotplate.hf.pipeline_state import pipeline_state_of
from hotplate.options import Options, require_bool
from hotplate.programs.disk_cache import DiskCache
from hotplate.quantize.quantizer import Quantizer
from hotplate.runtime import bundled
from hotplate.runtime.calls import boundary
from hotplate.runtime.runner import ModelRunner, runner_of
from hotplate.torch_private import uncompiled

# These describe the machine, and not the model.
_LOCAL_OPTIONS = ("device", "memory", "cache_dir")


def save(target: Any, folder: str | os.PathLike[str], *, programs_only: bool = False) -> Path:
    """Write an accelerated pipeline or model as a bundle, and return its folder.

    It holds the programs that the calls so far have needed. `folder` must be new, empty or a
    bundle, and is replaced in one step. If an error is raised, it is as it was.

    Args:
        programs_only: Leave the models out. The folder then serves as a read-only `cache_dir`.
    """
    target = uncompiled(target)
    checked_models(target, "save")
    require_bool(programs_only, "programs_only")
    folder = atomic.destination(folder, "folder")
    with _held(target) as (options, components):
        for component in components.values():
            bundled.verify(component.root)
            component.follow_changes()
            component.executor.refresh(thoroughly=True)
        description = None if programs_only else _described(target, folder)
        calibration.before_saving(components)
        with atomic.replacing(folder) as draft:
            _write_programs(components, draft)
            if description is None:
                _write_calibrations(components, draft)
                content: dict[str, Any] = {"parts": None}
            else:
                _write_parts(description, draft)
                content = description.content | {"options": _describe(options)} | _signature(draft)
            for component in components.values():
                bundled.verify(component.root)  # its file may have been overwritten meanwhile
            manifest.write(draft, content | {"files": files.listing(draft)})
    return folder


@contextlib.contextmanager
def _held(target: Any) -> Iterator[tuple[Options, dict[str, ModelRunner]]]:
    """No other thread may call or change it meanwhile."""
    holder = None if isinstance(target, nn.Module) else pipeline_state_of(target)
    found = {name: runner_of(model) for name, model in checked_models(target, "save").items()}
    components = {name: component for name, component in found.items() if component}
    if holder is None and (not found or len(components) < len(found)):
        raise HotplateError(
            f"this {type(target).__name__} has not been accelerated; call hotplate.accelerate first"
        )
    with torch.inference_mode(False), torch.no_grad():
        if holder:
            is_parked = holder.is_parked
            with holder.calling() as (_, components):
                holder.is_parked = is_parked
                yield holder.options, components
        else:
            first = next(iter(components.values()))
            with boundary(first.manager):
                yield first.options.updated(cache_interval=1), components


def _write_programs(components: dict[str, ModelRunner], draft: Path) -> None:
    for component in components.values():
        for entry in component.library.entries_for(component.ledger) if component.library else ():
            DiskCache(draft).copy_in(entry)


def _signature(draft: Path) -> dict[str, Any]:
    paths = [path for path in draft.glob("programs/**/*") if path.is_file()]
    programs = ((path.relative_to(draft).as_posix(), path.read_bytes()) for path in paths)
    try:
        return {"signature": signatures.sign(programs)} if paths else {}
    except BundleError as error:
        text = f"the bundle's programs will need trust_programs=True, since {error}"
        warnings.warn(text, HotplateWarning, stacklevel=3)
        return {}


def _write_calibrations(components: dict[str, ModelRunner], draft: Path) -> None:
    """A read-only cache could not take them later."""
    for component in components.values():
        quantizer = component.quantizer
        if isinstance(quantizer, Quantizer) and quantizer.calibration:
            folder = bundled.portable(quantizer.settings).folder(draft)
            folder.mkdir(exist_ok=True)
            shutil.copy(quantizer.calibration.file, folder)


def _write_parts(description: parts.Description, draft: Path) -> None:
    for name, data in description.files.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).write_bytes(data)
    seen: dict[Hashable, Address] = {}
    for model, outline in description.outlines.items():
        component = runner_of(model)
        assert component is not None
        models.write(component, outline, draft, seen)


def _described(target: Any, folder: Path) -> parts.Description:
    try:
        # Making a model to compare with may draw random numbers.
        with torch.random.fork_rng(devices=[]), atomic.scratch(folder) as scratch:
            return parts.describe(target, scratch)
    except HotplateError:
        raise
    except Exception as error:  # each library has errors of its own, for a full disk too
        raise BundleError(
            f"this {type(target).__name__} cannot be saved: {summary(error)}; check the space on "
            "the disk, and that save_pretrained and from_pretrained work for it"
        ) from error


def _describe(options: Options) -> dict[str, Any]:
    kept = {name: value for name, value in vars(options).items() if name not in _LOCAL_OPTIONS}
    if options.quantize:
        kept["quantize"] = dataclasses.asdict(bundled.portable(options.quantize))
    return values.encode_all(kept)
