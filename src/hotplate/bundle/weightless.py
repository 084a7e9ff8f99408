"""Saving and loading components without weights: schedulers, tokenizers and processors.

They have `save_pretrained` and `from_pretrained`, so only paths and classes need checking.
"""

import json
from pathlib import Path
from typing import Any

import transformers
from diffusers import ConfigMixin, DiffusionPipeline, SchedulerMixin
from diffusers.guiders.guider_utils import BaseGuidance
from torch import nn

from hotplate.bundle import classes, skeletons
from hotplate.bundle.attributes import NAMES_FILES
from hotplate.bundle.files import Files
from hotplate.bundle.refusals import Unsavable
from hotplate.bundle.values import Record

_SETTINGS = "*_config.json"


def _kinds() -> tuple[type, ...]:
    """Return the base classes that are allowed."""
    from transformers.image_processing_base import ImageProcessingMixin

    own = transformers.PreTrainedTokenizerBase, transformers.FeatureExtractionMixin
    # Not every ConfigMixin: AutoModel and the auto pipelines are ones, and they open pickles.
    return SchedulerMixin, BaseGuidance, *own, ImageProcessingMixin, transformers.ProcessorMixin


def _paths_in(settings: Record) -> list[str]:
    """Return the keys in `settings` that would make transformers open a file."""
    return [
        name
        for name, value in settings.items()
        if (value and NAMES_FILES.fullmatch(name))
        or (name in ("vocab", "merges") and isinstance(value, str))
    ]


def write(component: Any, folder: Path) -> Any:
    """Save `component`, and return what is read back from `folder`."""
    if not isinstance(component, _kinds()) or not hasattr(component, "save_pretrained"):
        raise Unsavable(f"a {type(component).__name__}, which cannot save itself")
    component.save_pretrained(folder)
    # Paths are the saving machine's. A part finds its own files by their usual names.
    for file in () if isinstance(component, ConfigMixin) else folder.rglob(_SETTINGS):
        settings = json.loads(file.read_bytes())
        if paths := _paths_in(settings):
            kept = {name: value for name, value in settings.items() if name not in paths}
            file.write_text(json.dumps(kept, indent=2), encoding="utf-8")
    return _open(type(component), folder)


def read(record: Record, files: Files) -> Any:
    """Load a component from its folder, after checking that it can open nothing outside."""
    cls = classes.named(record["class"], _kinds())
    if issubclass(cls, nn.Module | DiffusionPipeline):  # these would open pickles
        raise ValueError(f"it names {record['class']}, which is not a class that belongs there")
    folder = files.checked_folder(record["folder"])
    for name in () if issubclass(cls, ConfigMixin) else files.records:
        is_settings = name.startswith(f"{record['folder']}/") and Path(name).match(_SETTINGS)
        if is_settings and (paths := _paths_in(files.json(name))):
            raise ValueError(f"{name} sets {paths[0]}, which could lead out of the bundle")
    component = _open(cls, folder)
    for name in files.records:  # the bundle may have been overwritten since they were checked
        if name.startswith(f"{record['folder']}/"):
            files.open(name).verify()
    if isinstance(component, ConfigMixin):
        skeletons.edit(component.config, record)
    return component


def _open(cls: Any, folder: Path) -> Any:
    if issubclass(cls, ConfigMixin):
        return cls.from_pretrained(folder, local_files_only=True)
    return cls.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
