"""Describing a pipeline and its components for the manifest, and assembling them again.

Saving rebuilds everything as loading will, and compares each object with its rebuilt copy. The
manifest calls the components "parts".
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from diffusers import DiffusionPipeline, ModelMixin
from torch import nn

from hotplate.bundle import attributes, classes, models, modules, values, weightless
from hotplate.bundle.attributes import Change
from hotplate.bundle.files import Files
from hotplate.bundle.refusals import Unsavable, join, naming
from hotplate.bundle.values import Record
from hotplate.hf.pipeline_state import models_of

LONE = "model"


@dataclass
class BundleOutline:
    """All of a bundle but its weights and programs."""

    content: Record = field(default_factory=dict)  # for the manifest
    outlines: dict[nn.Module, models.ModelOutline] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)  # of the parts that save themselves


def describe(target: Any, scratch: Path) -> BundleOutline:
    """Return the outline of `target`, or raise if it would not load as it is now.

    `scratch` is a folder to work in.
    """
    outline = BundleOutline()
    is_lone = isinstance(target, nn.Module)
    parts = {LONE: target} if is_lone else target.components
    records: dict[str, Any] = dict.fromkeys(parts)
    rebuilt_parts: dict[str, Any] = dict.fromkeys(parts)
    for name, part in parts.items():
        if part is not None:
            with naming(name):
                records[name], rebuilt_parts[name] = _part(part, name, scratch, outline.outlines)
    record = None if is_lone else _pipeline(target)
    rebuilt = record and _construct(record, rebuilt_parts)

    # A pipeline's constructor may change its parts, so they are compared only now.
    for name, path, other, change in _differences(target, rebuilt, parts, rebuilt_parts):
        attributes.apply(other, change)
        if record and other is rebuilt:
            record |= change
        else:
            records[name].setdefault("changes", {})[path] = change
    for name, path, _, change in _differences(target, rebuilt, parts, rebuilt_parts):
        with naming(attributes.first_place(join(name, path), change)):
            raise Unsavable("a value that does not come back as it was saved")

    outline.content = {"pipeline": record, "parts": records}
    for file in filter(Path.is_file, scratch.rglob("*")):
        outline.files[file.relative_to(scratch).as_posix()] = file.read_bytes()
    return outline


def _part(
    part: Any, name: str, scratch: Path, outlines: dict[nn.Module, models.ModelOutline]
) -> tuple[Record, Any]:
    """Return a component's record in the manifest, and its rebuilt copy."""
    record: Record = {"class": classes.name_of(type(part))}
    if not isinstance(part, nn.Module):
        return record | {"folder": name}, weightless.write(part, scratch / name)
    members = list(models_of(part).values())
    for index, model in enumerate(members):
        if model not in outlines:
            outlines[model] = models.outline(model, name if model is part else f"{name}.{index}")
    own = [outlines[model] for model in members]
    if members == [part]:
        return record | {"model": own[0].folder}, own[0].rebuilt
    cls: Any = type(part)
    return record | {"models": [each.folder for each in own]}, cls([each.rebuilt for each in own])


def _pipeline(pipe: Any) -> Record:
    """Return the pipeline's class, and its constructor's arguments other than components."""
    cls, components = vars(type(pipe)).get("_plain_class", type(pipe)), pipe.components
    accepted = inspect.signature(cls.__init__).parameters.keys()
    arguments = {k: v for k, v in pipe.config.items() if k in accepted and k not in components}
    if "add_watermarker" in accepted:  # its default depends on what a machine has installed
        arguments["add_watermarker"] = getattr(pipe, "watermark", None) is not None
    with naming("the pipeline"):
        return {"class": classes.name_of(cls), "arguments": values.encode_all(arguments)}


def _construct(record: Record, parts: dict[str, Any]) -> Any:
    cls = classes.named(record["class"], DiffusionPipeline)
    return cls(**parts, **values.decode_all(record["arguments"]))


def _differences(
    pipe: Any, rebuilt: Any, parts: dict[str, Any], rebuilt_parts: dict[str, Any]
) -> Iterator[tuple[str, str, Any, Change]]:
    """Yield for each object that differs: its component, its path, its copy and the change."""
    walk: list[tuple[str, str, Any, Any]] = [("pipe", "", pipe, rebuilt)] if rebuilt else []
    for name, part in parts.items():
        if isinstance(part, nn.Module):
            walk += [
                (name, *each) for each in modules.side_by_side(part, rebuilt_parts[name], name)
            ]
        elif part is not None:
            walk.append((name, "", part, rebuilt_parts[name]))
    pairs = {(id(live), id(other)) for *_, live, other in walk}
    for name, path, live, other in walk:
        place, skip = join(name, path), parts if other is rebuilt else ()
        if isinstance(live, nn.Module):
            with naming(place):
                modules.refuse_hooks(live, other, pairs)
        if change := attributes.differences(live, other, place, pairs, skip):
            yield name, path, other, change


def model_folders(content: Record) -> list[str]:
    """Return the models' folders in the order of writing, in which ties point backwards."""
    folders = (
        folder
        for part in filter(None, content["parts"].values())
        for folder in ([part["model"]] if "model" in part else part.get("models", ()))
    )
    return list(dict.fromkeys(folders))


def assemble(content: Record, files: Files, loaded: dict[str, nn.Module]) -> Any:
    """Return the pipeline, or the lone model, given the `loaded` models by folder."""

    def part(record: Record) -> Any:
        if "model" in record:
            classes.named(record["class"], type(loaded[record["model"]]))
            return loaded[record["model"]]
        if "models" in record:
            members = [loaded[folder] for folder in record["models"]]
            return classes.named(record["class"], ModelMixin)(members)
        return weightless.read(record, files)

    parts = {name: record and part(record) for name, record in content["parts"].items()}
    if record := content["pipeline"]:
        attributes.apply(pipe := _construct(record, parts), record)
    for name, each in parts.items():
        for path, change in (content["parts"][name] or {}).get("changes", {}).items():
            attributes.apply(each.get_submodule(path) if path else each, change)
    return pipe if record else parts[LONE]
