"""A pipeline and its parts, as the manifest lists them."""

import inspect
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from diffusers import ConfigMixin, DiffusionPipeline, ModelMixin, SchedulerMixin
from diffusers.guiders.guider_utils import BaseGuidance
from torch import nn

from hotplate.bundle import changes, classes, skeletons, values
from hotplate.bundle.files import Files
from hotplate.pipeline.holder import models_of

Record = dict[str, Any]
LONE = "model"
_SETTINGS = "*_config.json"
# transformers opens whatever these settings of a tokenizer or a processor name, wherever it is.
_NAMES_FILES = re.compile(r".*_files?|.*name_or_path|init_inputs|audio_tokenizer")


def _helpers() -> tuple[type, ...]:
    """The kinds of part that have no weights, and save themselves."""
    from transformers.image_processing_base import ImageProcessingMixin

    own = transformers.PreTrainedTokenizerBase, transformers.FeatureExtractionMixin
    # Not every ConfigMixin: AutoModel and the auto pipelines are ones, and they open pickles.
    return SchedulerMixin, BaseGuidance, *own, ImageProcessingMixin, transformers.ProcessorMixin


def _paths_in(settings: Record) -> list[str]:
    return [
        name
        for name, value in settings.items()
        if (value and _NAMES_FILES.fullmatch(name))
        or (name in ("vocab", "merges") and isinstance(value, str))
    ]


def _drop_paths(folder: Path) -> None:
    """They are the saving machine's. A part finds its own files by their usual names."""
    for file in folder.rglob(_SETTINGS):
        settings = json.loads(file.read_bytes())
        if paths := _paths_in(settings):
            kept = {name: value for name, value in settings.items() if name not in paths}
            file.write_text(json.dumps(kept, indent=2), encoding="utf-8")


def _refuse_paths(files: Files, folder: str) -> None:
    for name in files.records:
        is_settings = name.startswith(f"{folder}/") and Path(name).match(_SETTINGS)
        if is_settings and (paths := _paths_in(files.json(name))):
            raise ValueError(f"{name} sets {paths[0]}, which could lead out of the bundle")


def describe(target: Any, draft: Path, write_model: Callable[[nn.Module, str], str]) -> Record:
    """`write_model` is given a model and a name for its folder, and returns the folder's name."""

    def part(name: str, value: Any) -> Record | None:
        if value is None:
            return None
        with changes.naming(name):
            record: Record = {"class": classes.name_of(type(value))}
            if isinstance(value, nn.Module):
                members = list(models_of(value).values())
                if members == [value]:
                    return record | {"model": write_model(value, name)}
                changes.refuse_hooks(value)
                folders = [write_model(each, f"{name}.{i}") for i, each in enumerate(members)]
                return record | {"models": folders}
            if not isinstance(value, _helpers()) or not hasattr(value, "save_pretrained"):
                raise classes.Unsavable(f"a {type(value).__name__}, which cannot save itself")
            if methods := [
                each for each in vars(value) if inspect.isfunction(getattr(type(value), each, None))
            ]:
                raise classes.Unsavable(f"a replaced {methods[0]}")
            if isinstance(value, ConfigMixin) and (edits := skeletons.edits_of(value.config)):
                record["edited"] = edits
        value.save_pretrained(draft / name)
        if not isinstance(value, ConfigMixin):
            _drop_paths(draft / name)
        return record | {"folder": name}

    if isinstance(target, nn.Module):
        return {"pipeline": None, "parts": {LONE: part(LONE, target)}}
    return {
        "pipeline": _describe_pipeline(target),
        "parts": {name: part(name, value) for name, value in target.components.items()},
    }


def _describe_pipeline(pipe: Any) -> Record:
    cls, components = getattr(type(pipe), "_plain_class", type(pipe)), pipe.components
    accepted = inspect.signature(cls.__init__).parameters.keys()
    arguments = {k: v for k, v in pipe.config.items() if k in accepted and k not in components}
    if "add_watermarker" in accepted:  # its default depends on what a machine has installed
        arguments["add_watermarker"] = getattr(pipe, "watermark", None) is not None
    with changes.naming("the pipeline"):
        record = {"class": classes.name_of(cls), "arguments": values.encode_all(arguments)}
    fresh = cls(**components, **arguments)
    return record | {"attributes": changes.of_attributes(pipe, fresh, "pipe", skip=components)}


def model_folders(content: Record) -> list[str]:
    """In the order in which they were written, so a tied weight comes after its twin."""
    folders = (
        folder
        for part in filter(None, content["parts"].values())
        for folder in ([part["model"]] if "model" in part else part.get("models", ()))
    )
    return list(dict.fromkeys(folders))


def assemble(content: Record, files: Files, models: dict[str, nn.Module]) -> Any:
    def part(record: Record | None) -> Any:
        if record is None:
            return None
        if "model" in record:
            classes.named(record["class"], type(models[record["model"]]))
            return models[record["model"]]
        if "models" in record:
            members = [models[folder] for folder in record["models"]]
            return classes.named(record["class"], ModelMixin)(members)
        cls = classes.named(record["class"], _helpers())
        if issubclass(cls, nn.Module | DiffusionPipeline):  # these would open pickles
            raise ValueError(f"it names {record['class']}, which is not a class that belongs there")
        folder = files.checked_folder(record["folder"])
        if not issubclass(cls, ConfigMixin):
            _refuse_paths(files, record["folder"])
            return cls.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        helper = cls.from_pretrained(folder, local_files_only=True)
        skeletons.edit(helper.config, record.get("edited", {}))
        return helper

    parts = {name: part(record) for name, record in content["parts"].items()}
    if (record := content["pipeline"]) is None:
        return parts[LONE]
    cls = classes.named(record["class"], DiffusionPipeline)
    pipe = cls(**parts, **values.decode_all(record["arguments"]))
    changes.set_attributes(pipe, record["attributes"])
    return pipe
