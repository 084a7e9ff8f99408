"""One model's folder: its configuration, what was changed since, and its weights."""

import dataclasses
import json
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hotplate.bundle import attributes, changes, loras, skeletons, tensors, values, weight_file
from hotplate.bundle.files import Files
from hotplate.bundle.manifest import WEIGHTS
from hotplate.bundle.tensors import Address, Collector
from hotplate.reports import Calibration, LayerChoice
from hotplate.runtime.partition import REST
from hotplate.runtime.runner import ModelRunner

CONFIG, DESCRIPTION, CALIBRATION = "config.json", "model.json", "calibration.json"


@dataclasses.dataclass(frozen=True)
class Outline:
    """A model's folder but for its weights, and the model that is rebuilt from that."""

    folder: str
    config: dict[str, Any]
    record: dict[str, Any]
    twin: nn.Module


def outline(model: nn.Module, folder: str) -> Outline:
    with attributes.naming(folder):
        record = skeletons.describe(model)
    config = skeletons.config_of(model)
    twin = skeletons.build(record, config)
    record["changes"] = changes.reshape(model, twin, folder)
    # People widen a layer or a table by hand, and leave the configuration as it was.
    record["reshaped"] = tensors.mismatches(tensors.shapes_of(model), tensors.shapes_of(twin))
    tensors.share(model, twin, folder)
    record["loras"] = loras.describe(model, folder)
    if record["loras"]:
        loras.inject(twin, record["loras"], loras.norms_of(model))
    return Outline(folder, config, record, twin)


def write(
    component: ModelRunner, outline: Outline, bundle: Path, seen: dict[Hashable, Address]
) -> None:
    model, record, folder = component.root, dict(outline.record), bundle / outline.folder
    own = dict.fromkeys(component.groups.values())
    used = [group for group in component.executor.order if group in own]
    groups = dict.fromkeys([component.groups[REST], *used, *own, *component.adapters.groups])
    collector = Collector(folder.name, list(groups), seen)
    record["weights"] = {}
    for path, module in changes.modules_of(model):
        record["weights"] |= collector.describe(module, path)
    if record["loras"]:
        record["loras"] = record["loras"] | {"weights": loras.collect(model, collector)}

    folder.mkdir()
    (folder / CONFIG).write_text(json.dumps(outline.config, indent=1), encoding="utf-8")
    (folder / DESCRIPTION).write_text(json.dumps(record), encoding="utf-8")
    if component.quantizer and (calibration := component.quantizer.calibration):
        portable = dataclasses.replace(calibration, seconds=None, file="")
        text = json.dumps(values.encode_all(dataclasses.asdict(portable)))
        (folder / CALIBRATION).write_text(text, encoding="utf-8")
    weight_file.write(folder / WEIGHTS, collector.groups())


def read(
    files: Files, folder: str, file: weight_file.WeightFile, made: dict[Address, torch.Tensor]
) -> nn.Module:
    record = files.json(f"{folder}/{DESCRIPTION}")
    model = skeletons.build(record, files.json(f"{folder}/{CONFIG}"))
    changes.apply(model, record["changes"])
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
    name = f"{folder}/{CALIBRATION}"
    if name not in files.records:
        return None
    fields: dict[str, Any] = values.decode_all(files.json(name))
    fields["layers"] = [LayerChoice(**layer) for layer in fields["layers"]]
    fields["file"] = str(files.folder / name)
    return Calibration(**fields)
