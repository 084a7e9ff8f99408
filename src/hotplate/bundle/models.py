"""Writing and reading one model's folder: its configuration, later changes, and weights."""

import dataclasses
import json
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hotplate.bundle import loras, modules, skeletons, tensors, values, weight_file
from hotplate.bundle.files import Files
from hotplate.bundle.manifest import WEIGHTS
from hotplate.bundle.refusals import naming
from hotplate.bundle.tensors import Address, Collector
from hotplate.reports import Calibration, LayerChoice
from hotplate.weights.group import WeightGroup

CONFIG, DESCRIPTION, CALIBRATION = "config.json", "model.json", "calibration.json"


@dataclasses.dataclass(frozen=True)
class ModelOutline:
    """All of a model's folder but its weights, and the model that is rebuilt from that."""

    folder: str
    config: dict[str, Any]
    record: dict[str, Any]
    rebuilt: nn.Module


def outline(model: nn.Module, folder: str) -> ModelOutline:
    """Describe `model`, and rebuild it from the description, sharing its weights."""
    with naming(folder):
        record = skeletons.describe(model)
    config = skeletons.config_of(model)
    rebuilt = skeletons.build(record, config)
    record["changes"] = modules.make_alike(model, rebuilt, folder)
    # Users widen a layer or a table by hand, and leave the configuration as it was.
    record["reshaped"] = tensors.mismatches(tensors.shapes_of(model), tensors.shapes_of(rebuilt))
    tensors.share(model, rebuilt, folder)
    record["loras"] = loras.describe(model, folder)
    if record["loras"]:
        loras.inject(rebuilt, record["loras"], loras.norms_of(model))
    return ModelOutline(folder, config, record, rebuilt)


def write(
    model: nn.Module,
    outline: ModelOutline,
    groups: list[WeightGroup],
    calibration: Calibration | None,
    bundle: Path,
    seen: dict[Hashable, Address],
) -> None:
    """Write the model's folder in `bundle`, with its weights in the order of `groups`.

    `seen` is shared by the models of a bundle, so that a weight they share is written once.
    """
    record, folder = dict(outline.record), bundle / outline.folder
    collector = Collector(folder.name, groups, seen)
    record["weights"] = {}
    for path, module in modules.modules_of(model):
        record["weights"] |= collector.describe(module, path)
    if record["loras"]:
        record["loras"] = record["loras"] | {"weights": loras.collect(model, collector)}

    folder.mkdir()
    (folder / CONFIG).write_text(json.dumps(outline.config, indent=1), encoding="utf-8")
    (folder / DESCRIPTION).write_text(json.dumps(record), encoding="utf-8")
    if calibration:
        portable = dataclasses.replace(calibration, seconds=None, file="")
        text = json.dumps(values.encode_all(dataclasses.asdict(portable)))
        (folder / CALIBRATION).write_text(text, encoding="utf-8")
    weight_file.write(folder / WEIGHTS, collector.groups())


def read(
    files: Files, folder: str, file: weight_file.WeightFile, made: dict[Address, torch.Tensor]
) -> nn.Module:
    """Construct the model in `folder`, with weights that are views of `file`.

    `made` gains its tensors, which later models may be tied to.
    """
    record = files.json(f"{folder}/{DESCRIPTION}")
    model = skeletons.build(record, files.json(f"{folder}/{CONFIG}"))
    modules.apply(model, record["changes"])
    configured = tensors.shapes_of(model)
    tensors.assign(model, record["weights"], file, folder, made)
    if "reshaped" in record:  # without it, as from 0.1.0, any other shape may be meant
        shapes = {name: list(made[folder, name].shape) for name in record["weights"]}
        if unfit := {*tensors.mismatches(shapes, configured)} - {*record["reshaped"]}:
            name = min(unfit)
            raise ValueError(
                f"{folder}.{name} has the shape {shapes[name]}, "
                f"where {folder}/{CONFIG} makes it {configured[name]}"
            )
    if record["loras"]:
        loras.inject(model, record["loras"], file)
        tensors.assign(model, record["loras"]["weights"], file, folder, made)
    for other in {w["tied_to"][0] for w in record["weights"].values() if "tied_to" in w} - {folder}:
        files.open(f"{other}/{WEIGHTS}").verify()  # this model's passes wait only for its own file
    if empty := [name for name, weight in model.named_parameters() if weight.is_meta]:
        raise ValueError(f"it has no weight for {folder}.{empty[0]}")
    return model


def read_calibration(files: Files, folder: str) -> Calibration | None:
    """Return the calibration that a quantized model was saved with."""
    name = f"{folder}/{CALIBRATION}"
    if name not in files.records:
        return None
    fields: dict[str, Any] = values.decode_all(files.json(name))
    fields["layers"] = [LayerChoice(**layer) for layer in fields["layers"]]
    fields["file"] = str(files.folder / name)
    return Calibration(**fields)
