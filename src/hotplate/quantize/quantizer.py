"""Holds which layers of one model are quantized, and converts their weights for the device.

A quantizer is the `Converter` of its model's weight groups. calibration/run.py drives it.
"""

import dataclasses
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from hotplate.digests import digest
from hotplate.folders import write_text
from hotplate.plot import plot
from hotplate.quantize import formats, layers
from hotplate.quantize.calibration import selection, store
from hotplate.quantize.calibration.measure import ErrorMeter
from hotplate.quantize.formats import Scheme
from hotplate.quantize.layers import QuantizableLayer
from hotplate.quantize.sources import Sources
from hotplate.quantize.stored import StoredWeight
from hotplate.quantize_options import Quantize
from hotplate.reports import Calibration, LayerChoice
from hotplate.torch_private import PARAMETERS
from hotplate.weights.base_layers import base_modules
from hotplate.weights.group import WeightGroup
from hotplate.weights.tables import Slot

_BACKWARD_PASSES = 12
_FAMILIAR_CHOICES = 2  # each costs a forward pass over the samples
_KINDS = ("conv", "linear")


class BaseQuantizer(ABC):
    """What a model's runner needs of its quantizer."""

    calibration: Calibration | None = None
    revision = 0  # rises when weights change their form, after which blocks need other programs

    @abstractmethod
    def find_layers(
        self, root: nn.Module, blocks: Mapping[str, nn.Module], slots: Mapping[str, Sequence[Slot]]
    ) -> None:
        """Follow the model's structure. Call it after partitioning, before groups are made."""

    @abstractmethod
    def converts(self, slot: Slot) -> bool: ...

    @abstractmethod
    def convert(self, slot: Slot, source: torch.Tensor) -> torch.Tensor: ...

    def is_due(self, groups: Iterable[WeightGroup]) -> bool:
        """Whether the weights may differ from those that the layers were chosen for."""
        return False

    def notes(self) -> list[str]:
        """What the report says about this model."""
        if self.calibration is None:
            return []
        count = sum(layer.quantized and not layer.product for layer in self.calibration.layers)
        note = f"stores {count} layers in {self.calibration.format} but computes them in float"
        note += ", since no quantized kernel is faster on this device"
        return [f"{note}; they save memory, and may take longer than float layers"] if count else []


class StoredQuantizer(BaseQuantizer):
    """Serves a model that a bundle brought quantized. It only picks each layer's matmul."""

    def __init__(self, calibration: Calibration | None, device: torch.device) -> None:
        self.calibration, self._device = calibration, device

    def find_layers(
        self, root: nn.Module, blocks: Mapping[str, nn.Module], slots: Mapping[str, Sequence[Slot]]
    ) -> None:
        if (stored := self.calibration) is None:
            return
        with_matmul = {
            name
            for name, module in base_modules(root, "")
            if isinstance(weight := getattr(module, "weight", None), StoredWeight)
            and formats.scheme_for(stored.format, self._device, weight.shape).matmul
        }
        choices = [dataclasses.replace(x, product=x.name in with_matmul) for x in stored.layers]
        self.calibration = dataclasses.replace(stored, layers=choices)

    def converts(self, slot: Slot) -> bool:
        return isinstance(slot.table[slot.name], StoredWeight)

    def convert(self, slot: Slot, source: torch.Tensor) -> torch.Tensor:
        assert isinstance(source, StoredWeight)
        return source.for_device(self._device)


@dataclass(frozen=True)
class Selection:
    """The layers to quantize, by name. The empty selection leaves a model in float."""

    schemes: Mapping[str, Scheme] = field(default_factory=dict)
    input_ranges: Mapping[str, float] = field(default_factory=dict)


class Quantizer(BaseQuantizer):
    """Quantizes a float model as its calibration says. The float weights stay as they are."""

    def __init__(
        self,
        settings: Quantize,
        name: str,
        label: str,
        device: torch.device,
        cache: Path,
        make_room: Callable[[int], int],
    ) -> None:
        """`name` is the model's in its pipeline, or "".

        `make_room` frees device memory for rounding, and returns how many of the bytes it got.
        """
        self.settings, self._name, self._label = settings, name, label
        self._device, self._folder, self._make_room = device, settings.folder(cache), make_room
        self.selection = Selection()
        self._sources = Sources()
        self._layers: list[QuantizableLayer] = []
        self._covered: list[QuantizableLayer] = []  # those that `include` and `exclude` allow
        self._modules: dict[str, nn.Module] = {}
        self._selected: dict[int, QuantizableLayer] = {}  # by the id of its table of parameters
        self._chosen_for: object = None  # the `_revisions` of the groups

    # Following the model

    def find_layers(
        self, root: nn.Module, blocks: Mapping[str, nn.Module], slots: Mapping[str, Sequence[Slot]]
    ) -> None:
        self._layers, self._modules = [], {}
        kinds = {name: layers.block_kind(block) for name, block in blocks.items()}
        is_cast = layers.is_cast_layerwise(root.parameters())
        for block, name, module in () if is_cast else layers.quantizable(blocks, slots):
            weight, kind = module.get_parameter("weight"), str(layers.kind_of(module))
            scheme = formats.scheme_for(self.settings.format, self._device, weight.shape)
            sizes = weight.nbytes, layers.quantized_bytes(weight, scheme.format)
            self._layers.append(QuantizableLayer(name, kind, block, kinds[block], scheme, *sizes))
            self._modules[name] = module
        self._covered = [x for x in self._layers if self.settings.covers(self._name, x.name)]
        self._selected = self._by_table(self.selection.schemes)

    @property
    def schemes(self) -> dict[str, Scheme]:
        """The scheme that each layer would get. All are measured, so one file serves any option."""
        return {layer.name: layer.scheme for layer in self._layers}

    def is_due(self, groups: Iterable[WeightGroup]) -> bool:
        return bool(self._covered) and self._chosen_for != _revisions(groups)

    def notes(self) -> list[str]:
        if self.calibration is not None:
            return super().notes()
        if self._covered:
            return ["is not quantized until its first call has calibrated it"]
        if not self._layers and not self.settings.include and self.settings.covers(self._name, ""):
            return ["is not quantized: its blocks have no float layer, or are cast layer by layer"]
        return []

    # Converting weights

    def converts(self, slot: Slot) -> bool:
        return slot.name == "weight" and id(slot.table) in self._selected

    def convert(self, slot: Slot, source: torch.Tensor) -> torch.Tensor:
        layer = self._selected[id(slot.table)]
        input_range = self.selection.input_ranges.get(layer.name, 0.0)
        return self._sources.quantized(
            source, layer.scheme, input_range, self._device, self._make_room
        )

    def select(self, selection: Selection, groups: Iterable[WeightGroup]) -> list[WeightGroup]:
        """Switch to `selection`, and return the groups that must convert their weights again."""
        selected = self._by_table(selection.schemes)
        affected = _groups_with(self._selected | selected, groups)
        self.selection, self._selected = selection, selected
        self.revision += 1
        if not selected:
            self._sources.keep_only(set())
        return affected

    def added_bytes(self, groups: Iterable[WeightGroup], selection: Selection | None = None) -> int:
        """The host memory that `selection`, or all covered layers, would take beside the floats."""
        tables = self._by_table(self._modules if selection is None else selection.schemes)
        new = [group for group in _groups_with(tables, groups) if not group.is_converted]
        inside = {id(table) for group in new for table, _ in group.slots} & tables.keys()
        return sum(group.nbytes for group in new) - sum(tables[t].saved_bytes for t in inside)

    def _by_table(self, names: Container[str]) -> dict[int, QuantizableLayer]:
        named = (layer for layer in self._covered if layer.name in names)
        return {id(vars(self._modules[layer.name])[PARAMETERS]): layer for layer in named}

    # Choosing layers

    def look_up(self, root: nn.Module, on_callers_input: bool) -> Selection | None:
        """Read the calibration file of these weights, and return its choice for the settings."""
        weights = {
            f"{path}.{name}": weight
            for path, module in base_modules(root, "")
            for name, weight in (
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            )
        }
        # What was measured on one caller's input must not pass for the built-in prompts.
        inputs = "first call" if on_callers_input else self.settings.prompts
        schemes = [(x.name, *x.scheme.key) for x in self._layers]
        key = digest(self._sources.content(weights), inputs, schemes)
        self.file = self._folder / f"{key}.json"
        self._record = store.read(self.file)
        if self._choice_key(self.settings.level) not in self._record.choices:
            self._sources.keep_only(set())
            self.calibration = None
            return None
        in_use = self.selection.schemes.keys() & self._modules.keys()
        self._sources.keep_only({id(self._modules[name].weight) for name in in_use})
        return self._stored_selection()

    def calibrate(self, meter: ErrorMeter | None) -> Selection:
        """Measure and choose layers after `look_up` found no choice, and store the result.

        `meter` is None for a model that the pipeline never called.
        """
        record = self._record
        if meter and not record.measured:
            record.measured = meter.estimate(_BACKWARD_PASSES)
            record.ranges = meter.input_ranges()
        ranked = selection.eligible(self._covered, record.measured, self.settings)
        error_of = meter.error if meter else lambda names: 0.0
        keys = {level: self._choice_key(level) for level in range(self.settings.level + 1)}
        decided = {lvl: record.choices[key] for lvl, key in keys.items() if key in record.choices}
        others = [other.choices for other in store.neighbours(self.file)]

        def familiar(level: int) -> list[selection.Choice]:
            counts = Counter(other[keys[level]][0] for other in others if keys[level] in other)
            return [choice for choice, _ in counts.most_common(_FAMILIAR_CHOICES)]

        levels = selection.choose(
            self._layers, ranked, record.measured, self.settings, error_of, decided, familiar
        )
        record.choices = {keys[level]: choice for level, choice in levels.items()}
        self._record = store.update(self.file, record)
        return self._stored_selection()

    def mark_applied(self, groups: Iterable[WeightGroup], seconds: float | None) -> None:
        """Note that `groups` now hold the stored choice, and describe it for the report."""
        self._chosen_for = _revisions(groups)
        settings, measured = self.settings, self._record.measured
        chosen, error = self._record.choices[self._choice_key(settings.level)]
        maes = selection.scaled_errors(measured)
        self.calibration = Calibration(
            format=settings.format,
            quality_level=settings.level,
            bound=selection.error_bound(settings.format, settings.level)
            if settings.level
            else None,
            error=error,
            thresholds={kind: settings.thresholds(kind) for kind in _KINDS},
            seconds=seconds,
            file=str(self.file),
            layers=[
                LayerChoice(
                    name=layer.name,
                    kind=layer.kind,
                    quantized=layer.name in chosen,
                    product=layer.name in chosen and layer.scheme.matmul,
                    saved_bytes=layer.saved_bytes,
                    mae=maes.get(layer.name),
                    **(dataclasses.asdict(measured[layer.name]) if layer.name in measured else {}),
                )
                for layer in self._layers
            ],
        )
        if settings.plot_calibrate_info:
            with store.writing(page := self.file.with_suffix(".html")):
                write_text(page, plot({self._name or self._label: self.calibration}))

    def _stored_selection(self) -> Selection:
        chosen, _ = self._record.choices[self._choice_key(self.settings.level)]
        schemes = {layer.name: layer.scheme for layer in self._covered if layer.name in chosen}
        return Selection(schemes, self._record.ranges)

    def _choice_key(self, level: int) -> str:
        """A choice's key in the file, which is the same for every checkpoint of an architecture."""
        limits = [limit for kind in _KINDS for limit in self.settings.thresholds(kind)]
        covered = [(x.name, x.float_bytes, *x.scheme.key) for x in self._covered]
        return digest(level, [None if limit is None else float(limit) for limit in limits], covered)


def _revisions(groups: Iterable[WeightGroup]) -> list[tuple[weakref.ref[WeightGroup], int]]:
    """The references are weak, since each group holds its quantizer."""
    return [(weakref.ref(group), group.revision) for group in groups]


def _groups_with(tables: Container[int], groups: Iterable[WeightGroup]) -> list[WeightGroup]:
    return [group for group in groups if any(id(table) in tables for table, _ in group.slots)]
