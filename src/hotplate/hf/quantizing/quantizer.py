"""Quantizing one component: which layers it has, its stored calibration, and applying a choice."""

import contextlib
import dataclasses
import functools
import tempfile
import time
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from hotplate.digests import digest
from hotplate.errors import CacheError
from hotplate.folders import write_text
from hotplate.hf import conventions
from hotplate.hf.quantizing import converting
from hotplate.plot import plot
from hotplate.quantize import calibration_file, formats, selection
from hotplate.quantize.formats import Scheme
from hotplate.quantize.layers import Layer, kind_of, quantized_bytes
from hotplate.quantize.measure import Bench, Sample, Subject
from hotplate.quantize.sources import Sources
from hotplate.quantize_options import Quantize
from hotplate.reports import Calibration, LayerChoice
from hotplate.runtime.partition import Structure
from hotplate.torch_private import PARAMETERS
from hotplate.weights.group import WeightGroup, memory_of
from hotplate.weights.tables import Slot

if TYPE_CHECKING:
    from hotplate.runtime.runner import ModelRunner

_BACKWARD_PASSES = 12
_FAMILIAR_CHOICES = 2  # each costs a pass over the samples


def is_cast_layerwise(weights: Iterable[torch.Tensor]) -> bool:
    """Such a model is stored in 8 bits already, and cannot run without its hooks."""
    return any(
        type(w) is nn.Parameter and w.is_floating_point() and w.itemsize == 1 for w in weights
    )


def quantizable(structure: Structure) -> Iterator[tuple[str, str, nn.Module]]:
    """Each block's name, and the name and module of each layer in it. Adapters are seen through."""
    slots = (slot for group in structure.slots.values() for slot in group)
    uses = Counter(memory_of(table[name]) for table, name in slots)
    for block in structure.blocks:
        for name, module in conventions.base_modules(structure.modules[block], block):
            if kind_of(module) and uses[memory_of(module.get_parameter("weight"))] == 1:
                yield block, name, module


class Quantizer:
    def __init__(self, component: "ModelRunner", settings: Quantize, name: str) -> None:
        self._component, self.settings, self.name = component, settings, name
        self.calibration: Calibration | None = None
        self._sources = Sources()
        self._schemes: dict[str, Scheme] = {}  # of the chosen layers
        self._ranges: dict[str, float] = {}
        self._by_table: dict[int, Layer] = {}
        self._settled: object = None
        self.survey()

    # Following the model

    def survey(self) -> None:
        """Call after each survey of the component, and before its units are made."""
        component, structure = self._component, self._component.structure
        self._layers: list[Layer] = []
        self._modules: dict[str, nn.Module] = {}
        kinds = {block: _kind(structure.modules[block]) for block in structure.blocks}
        is_cast = is_cast_layerwise(component.root.parameters())
        for block, name, module in () if is_cast else quantizable(structure):
            weight = module.get_parameter("weight")
            scheme = formats.scheme_for(self.settings.format, component.device, weight.shape)
            sizes = weight.nbytes, quantized_bytes(weight, scheme)
            self._layers.append(
                Layer(name, str(kind_of(module)), block, kinds[block], scheme, *sizes)
            )
            self._modules[name] = module
        self._covered = [
            each for each in self._layers if self.settings.covers(self.name, each.name)
        ]
        self._by_table = self._tables_of(self._schemes)

    def _tables_of(self, names: Container[str]) -> dict[int, Layer]:
        layers = (layer for layer in self._covered if layer.name in names)
        return {id(vars(self._modules[layer.name])[PARAMETERS]): layer for layer in layers}

    def _groups_with(self, tables: Container[int]) -> list[WeightGroup]:
        groups = self._component.groups.values()
        return [group for group in groups if any(id(table) in tables for table, _ in group.slots)]

    def added_bytes(self, names: Container[str] | None = None) -> int:
        """What quantizing these layers, or all that it may, adds to the host beside the floats."""
        tables = self._tables_of(self._modules if names is None else names)
        groups = [group for group in self._groups_with(tables) if not group.is_converted]
        places = {id(table) for group in groups for table, _ in group.slots} & tables.keys()
        return sum(group.nbytes for group in groups) - sum(tables[t].saved_bytes for t in places)

    def converts(self, slot: Slot) -> bool:
        return slot.name == "weight" and id(slot.table) in self._by_table

    def convert(self, slot: Slot, source: torch.Tensor) -> torch.Tensor:
        layer = self._by_table[id(slot.table)]
        typical = self._ranges.get(layer.name, 0.0)
        component = self._component
        make_room = functools.partial(component.manager.make_room, but=component.executor)
        return self._sources.quantized(source, layer.scheme, typical, component.device, make_room)

    def _state(self) -> object:
        return [(group, group.revision) for group in self._component.groups.values()]

    @property
    def is_due(self) -> bool:
        """Whether the weights may be others than those that the current choice was made for."""
        return bool(self._covered) and self._settled != self._state()

    # Stored calibration

    def recall(self, on_callers_input: bool) -> bool:
        """Apply the stored choice for these weights. If there is none, go back to float."""
        component, settings = self._component, self.settings
        weights = {
            f"{path}.{name}": weight
            for path, module in conventions.base_modules(component.root, "")
            for name, weight in (
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            )
        }
        # What was measured on one caller's input must not pass for the built-in prompts.
        inputs = "first call" if on_callers_input else settings.prompts
        schemes = [
            (layer.name, layer.scheme.format, layer.scheme.product) for layer in self._layers
        ]
        key = digest(self._sources.content(weights), inputs, schemes)
        self._file = settings.folder(component.options.cache_folder()) / f"{key}.json"
        self._record = calibration_file.read(self._file)
        self._sources.keep_only(
            {id(self._modules[name].weight) for name in self._schemes if name in self._modules}
        )
        if self._choice_key(self.settings.level) in self._record.choices:
            self._apply(seconds=None)
            return True
        self._sources.keep_only(set())
        self._use({}, {})
        self.calibration = None
        return False

    def _choice_key(self, level: int) -> str:
        """The same for every checkpoint of an architecture."""
        limits = [limit for kind in ("conv", "linear") for limit in self.settings.thresholds(kind)]
        layers = [(x.name, x.float_bytes, x.scheme.format, x.scheme.product) for x in self._covered]
        return digest(level, [None if limit is None else float(limit) for limit in limits], layers)

    def require_writable(self) -> None:
        with self._writing(self._file):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._file.parent).close()

    @contextlib.contextmanager
    def _writing(self, file: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CacheError(
                f"the calibration cannot be written to {file.parent} ({error.strerror}); choose "
                "another folder with cache_dir"
            ) from error

    # Calibrating

    def bench(
        self, subject: Subject, samples: Sequence[Sample], progress: Any = lambda: None
    ) -> Bench:
        return Bench(subject, {each.name: each.scheme for each in self._layers}, samples, progress)

    def calibrate(self, bench: Bench | None) -> None:
        """Measure and choose, after `recall` found nothing. None: the model was never called."""
        record = self._record
        if bench and not record.measured:
            record.measured = bench.estimate(_BACKWARD_PASSES)
            record.ranges = bench.ranges()
        ranked = selection.eligible(self._covered, record.measured, self.settings)
        error_of = bench.error if bench else lambda names: 0.0
        keys = {level: self._choice_key(level) for level in range(self.settings.level + 1)}
        decided = {
            level: record.choices[key] for level, key in keys.items() if key in record.choices
        }
        others = calibration_file.neighbours(self._file)

        def familiar(level: int) -> list[selection.Choice]:
            choices = (
                other.choices[keys[level]][0] for other in others if keys[level] in other.choices
            )
            return [choice for choice, _ in Counter(choices).most_common(_FAMILIAR_CHOICES)]

        levels = selection.choose(
            self._layers, ranked, record.measured, self.settings, error_of, decided, familiar
        )
        # Another process may have finished first. Its choice stands, so that both give one image.
        self._record = stored = calibration_file.read(self._file)
        if not stored.measured:
            stored.measured, stored.ranges = record.measured, record.ranges
        stored.choices = {keys[level]: choice for level, choice in levels.items()} | stored.choices
        with self._writing(self._file):
            calibration_file.write(self._file, stored)

    def finish(self, started: float) -> None:
        self._apply(time.perf_counter() - started)

    # Applying

    def _apply(self, seconds: float | None) -> None:
        names, error = self._record.choices[self._choice_key(self.settings.level)]
        chosen, measured, settings = set(names), self._record.measured, self.settings
        schemes = {layer.name: layer.scheme for layer in self._covered if layer.name in chosen}
        self._use(schemes, self._record.ranges)
        self._settled = self._state()
        maes = selection.scaled_errors(measured)
        layers = [
            LayerChoice(
                name=layer.name,
                kind=layer.kind,
                quantized=layer.name in chosen,
                product=layer.name in chosen and layer.scheme.product,
                saved_bytes=layer.saved_bytes,
                mae=maes.get(layer.name),
                **(dataclasses.asdict(measured[layer.name]) if layer.name in measured else {}),
            )
            for layer in self._layers
        ]
        self.calibration = Calibration(
            format=settings.format,
            quality_level=settings.level,
            bound=settings.bound(settings.level) if settings.level else None,
            error=error,
            thresholds={kind: settings.thresholds(kind) for kind in ("conv", "linear")},
            seconds=seconds,
            file=str(self._file),
            layers=layers,
        )
        if settings.plot_calibrate_info:
            with self._writing(page := self._file.with_suffix(".html")):
                write_text(page, plot({self.name or self._component.label: self.calibration}))

    def notes(self) -> list[str]:
        if self.calibration is None:
            if self._covered:
                return ["is not quantized until its first call has calibrated it"]
            is_meant = (
                not self._layers
                and not self.settings.include
                and self.settings.covers(self.name, "")
            )
            return (
                ["is not quantized: its blocks have no float layer, or are cast layer by layer"]
                if is_meant
                else []
            )
        stored = sum(layer.quantized and not layer.product for layer in self.calibration.layers)
        note = f"stores {stored} layers in {self.settings.format} but computes them in float"
        return [f"{note}, since no quantized kernel is faster on this device"] if stored else []

    def _use(self, schemes: dict[str, Scheme], ranges: dict[str, float]) -> None:
        if (schemes, ranges) == (self._schemes, self._ranges):
            return
        converting.require_room(self._component, self.added_bytes(schemes))
        with self._component.manager.lock:  # once more, so that a fork waits for the end
            try:
                self._switch(schemes, ranges)
            except BaseException:  # the next call starts again from the floats
                self._sources.keep_only(set())
                self._switch({}, {})
                raise

    def _switch(self, schemes: dict[str, Scheme], ranges: dict[str, float]) -> None:
        groups = self._groups_with(self._by_table | self._tables_of(schemes))
        self._schemes, self._ranges, self._by_table = schemes, ranges, self._tables_of(schemes)
        converting.convert(self._component, groups)


def _kind(block: nn.Module) -> str:
    modules = conventions.base_modules(block, "")
    shapes = [
        (n, type(m).__name__, [p.shape for p in m.parameters(recurse=False)]) for n, m in modules
    ]
    return digest(shapes)
