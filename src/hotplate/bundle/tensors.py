"""Flattening parameters and buffers into named plain tensors, and assigning them again."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from hotplate.bundle import classes, values, weight_file
from hotplate.bundle.modules import modules_of
from hotplate.bundle.refusals import join, naming
from hotplate.bundle.values import Record
from hotplate.bundle.weight_file import WeightFile
from hotplate.quantize.stored import StoredWeight
from hotplate.quantize.tensor import QuantizedWeight
from hotplate.torch_private import PARAMETERS, TRANSIENT_BUFFERS, WEIGHTS
from hotplate.weights.aliases import memory_of
from hotplate.weights.group import WeightGroup
from hotplate.weights.tables import Slot

Group = dict[str, torch.Tensor]
Address = tuple[str, str]  # a model's folder, and a weight's name in it


class Collector:
    """Sorts one model's weights into the groups of its file."""

    def __init__(
        self, folder: str, groups: list[WeightGroup], seen: dict[Hashable, Address]
    ) -> None:
        """`seen` is shared by the models of a bundle, which may share weights."""
        self._folder, self._groups, self._seen = folder, groups, seen
        self._payloads = {
            (id(slot.table), slot.name): payload
            for group in groups
            for slot, payload in zip(group.slots, group.payloads, strict=True)
        }
        self._leaves: dict[Hashable, Group] = {}

    def describe(self, module: nn.Module, path: str) -> dict[str, Record]:
        """Collect the module's own weights, and return their records by full name."""
        records = {}
        for slot, kind in _slots(module):
            name, source = join(path, slot.name), slot.table[slot.name]
            address = self._seen.setdefault(memory_of(source), (self._folder, name))
            if address != (self._folder, name):
                records[name] = {"kind": kind, "tied_to": address}
                continue
            leaves = self._leaves[memory_of(source)] = {}
            payload = self._payloads.get((id(slot.table), slot.name), source)
            with naming(join(self._folder, name)):
                records[name] = {"kind": kind, **_flatten(payload, name, leaves)}
        return records

    def add(self, name: str, tensor: torch.Tensor) -> None:
        """Collect a tensor that is no parameter or buffer."""
        self._leaves[name] = {name: tensor}

    def groups(self) -> Iterator[Group]:
        """Yield the tensors of each weight group in order, and then all that are left."""
        for group in self._groups:
            parts = (self._leaves.pop(memory_of(source), {}) for source in group.sources)
            yield {name: leaf for part in parts for name, leaf in part.items()}
        yield {name: leaf for part in self._leaves.values() for name, leaf in part.items()}


def _slots(module: nn.Module) -> Iterator[tuple[Slot, str]]:
    """Yield the slots of the module's own weights, each with its "kind" in the format."""
    attributes = vars(module)
    for table in WEIGHTS:
        for name, tensor in attributes[table].items():
            if tensor is None:
                continue
            if table == PARAMETERS:
                kind = "trainable" if tensor.requires_grad else "frozen"
            else:
                kind = "transient" if name in attributes[TRANSIENT_BUFFERS] else "buffer"
            yield Slot(attributes[table], name), kind


def shapes_of(model: nn.Module) -> dict[str, list[int]]:
    return {
        join(path, slot.name): list(slot.table[slot.name].shape)
        for path, module in modules_of(model)
        for slot, _ in _slots(module)
    }


def share(model: nn.Module, rebuilt: nn.Module, label: str) -> None:
    """Give `rebuilt` the weights of `model`. Raise for one that a bundle cannot hold."""
    for path, module in modules_of(model):
        for slot, kind in _slots(module):
            with naming(join(label, path, slot.name)):
                _flatten(weight := slot.table[slot.name], slot.name, {})
            _put(rebuilt.get_submodule(path), slot.name, kind, weight)


def mismatches(shapes: Mapping[str, list[int]], configured: Mapping[str, list[int]]) -> list[str]:
    """Return the weights whose shapes are not the configured ones."""
    return [name for name, shape in shapes.items() if shape != configured.get(name, shape)]


def _flatten(tensor: Any, name: str, group: Group) -> Record:
    """Add the plain tensors inside `tensor` to `group`, and return the record for `_rebuild`."""
    if type(tensor) in (torch.Tensor, nn.Parameter):
        weight_file.check(tensor)
        group[name] = tensor
        return {}
    if isinstance(tensor, QuantizedWeight):
        record = {"format": tensor.scheme.format, "dtype": values.encode(tensor.dtype)}
        parts, _ = tensor.__tensor_flatten__()
    else:
        record = {"torchao": classes.torchao_name(type(tensor)), "stride": tensor.stride()}
        parts, context = tensor.__tensor_flatten__()
        record["context"] = values.encode(context)
    flat = {part: _flatten(getattr(tensor, part), f"{name}.{part}", group) for part in parts}
    return record | {"shape": tensor.shape, "parts": flat}


def _rebuild(record: Record, name: str, file: WeightFile) -> torch.Tensor:
    if "parts" not in record:
        return file[name]
    parts = {
        part: _rebuild(inner, f"{name}.{part}", file) for part, inner in record["parts"].items()
    }
    shape = torch.Size(record["shape"])
    if "format" in record:
        return StoredWeight.load(record["format"], parts, values.decode(record["dtype"]), shape)
    cls, context = classes.torchao_named(record["torchao"]), values.decode(record["context"])
    return cls.__tensor_unflatten__(parts, context, shape, tuple(record["stride"]))


def assign(
    model: nn.Module,
    records: Mapping[str, Record],
    file: WeightFile,
    folder: str,
    made: dict[Address, torch.Tensor],
) -> None:
    """Give `model` the weights that `records` describe. `made` gains them, for those tied later."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, record in records.items():
        path, _, own = name.rpartition(".")
        if path not in modules:
            raise ValueError(f"it has a weight {folder}.{name}, for a layer that the model lacks")
        tie, kind = record.get("tied_to"), record["kind"]
        tensor = made[tie[0], tie[1]] if tie else _rebuild(record, name, file)
        made[folder, name] = _put(modules[path], own, kind, tensor)


def _put(module: nn.Module, name: str, kind: str, tensor: torch.Tensor) -> torch.Tensor:
    vars(module).pop(name, None)
    if kind in ("buffer", "transient"):
        module.register_buffer(name, tensor, persistent=kind == "buffer")
    else:
        if not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=kind == "trainable")
        vars(module)[PARAMETERS][name] = tensor
    return tensor
