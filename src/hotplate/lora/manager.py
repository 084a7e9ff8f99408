"""Tracking a model's LoRAs, and turning the active ones into merges for its weight groups.

The LoRAs stay in peft's layers, so all of diffusers' methods keep their meaning. A forward pass
bypasses those layers, and computes with device weights that have the LoRAs merged in.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import nn

from hotplate import forks, hf_private
from hotplate.lora.layers import (
    CONV_SETTINGS,
    MATMUL_LAYERS,
    adapter_layers,
    factor_slots,
    merge_obstacle,
)
from hotplate.lora.merging import LayerMerge, LoraMerge, LoraTerm
from hotplate.programs.watch import Watch
from hotplate.torch_private import CALL_SLOT, CHILDREN, FORWARD_HOOKS, PARAMETERS
from hotplate.weights.aliases import memory_of
from hotplate.weights.group import WeightGroup, identity_of
from hotplate.weights.host import HostAllocator
from hotplate.weights.tables import Slot


class LoraManager:
    """The LoRAs of one model.

    `find` and `group` follow the model's structure. `follow_settings` and `adaptations` run before
    each forward pass, and only compare identities unless something has changed.
    """

    def __init__(self) -> None:
        self.all_layers: list[Any] = []  # peft's layers in the model
        self.layers: dict[str, Any] = {}  # those that are merged, which a forward pass bypasses
        self.unmerged: dict[str, str] = {}  # the others, each with the reason
        self.obstacle = ""  # set by the caller if the model's code rules merging out altogether
        # What is inside the merged layers, by adapter. None stands for what all adapters share.
        self._insides: dict[str | None, Watch] = {}
        self._modules: Mapping[str, nn.Module] = {}
        # The group and position of each of the model's weights, by its table's id and its name.
        self._places: dict[tuple[int, str], tuple[WeightGroup, int]] = {}
        self._groups: dict[Hashable, WeightGroup] = {}  # of factors, by `identity_of`
        # By layer and adapter: the group with its factors, and their positions in it.
        self._factors: dict[tuple[str, str], tuple[WeightGroup, tuple[Any, ...]]] = {}
        self._forget_settings()

    def _forget_settings(self) -> None:
        self._settings: Watch | None = None
        self._active: set[str] = set()
        self._merges: dict[WeightGroup, LoraMerge] = {}
        self._scale: float | None = None  # that `_merges` were made for, or None if they are stale
        self._revisions: dict[WeightGroup, int] = {}  # of the factors that they were made from

    # The model's structure

    def find(self, root: nn.Module, owns: Callable[[nn.Module], bool], watch: Watch) -> None:
        """Sort peft's layers into `layers` and `unmerged`. `watch` gains what invalidates that.

        The caller then puts a bypass hook on each of `layers`, before it partitions the model.
        """
        self.release()
        found = {name: layer for name, layer in adapter_layers(root) if owns(layer.base_layer)}
        if not found:
            return
        self.all_layers = list(found.values())
        uses = Counter(memory_of(p) for _, p in root.named_parameters(remove_duplicate=False))
        insides: dict[str | None, Watch] = defaultdict(Watch)
        for name, layer in found.items():
            if obstacle := merge_obstacle(layer, uses) or self.obstacle:
                self.unmerged[name] = obstacle
                continue
            self.layers[name] = layer
            watch.table(vars(layer.lora_A)[CHILDREN])
            for kind in FORWARD_HOOKS:
                watch.table(vars(layer)[kind])
                watch.table(vars(layer.base_layer)[kind])
            _watch_inside(layer, None, insides)
        self._insides = {adapter: each.start() for adapter, each in insides.items()}

    def release(self) -> None:
        """Remove the bypass hooks and forget all layers, so that peft's own code runs them."""
        for layer in self.layers.values():
            vars(layer).pop(CALL_SLOT, None)
        self.layers, self.unmerged, self._insides, self.all_layers = {}, {}, {}, []
        self._forget_settings()

    def group(
        self,
        groups: Mapping[str, WeightGroup],
        modules: Mapping[str, nn.Module],
        host: HostAllocator,
    ) -> None:
        """Make one weight group of each adapter's factors for each of the model's `groups`.

        A block's factors then reach the device in one copy. Both mappings go by module name.
        """
        self._modules = modules
        self._places = {
            (id(slot.table), slot.name): (group, position)
            for group in (groups.values() if self.layers else ())
            for position, slot in enumerate(group.slots)
        }
        slots: dict[tuple[WeightGroup, str], list[Slot]] = defaultdict(list)
        positions = {}
        for name, layer in self.layers.items():
            group, _ = self._place(layer.base_layer, "weight")
            for adapter in layer.lora_A:
                members, own = slots[group, adapter], []
                for slot in factor_slots(layer, adapter):
                    own.append(len(members) if slot else None)
                    members += [slot] if slot else []
                positions[name, adapter] = (group, adapter), tuple(own)
        earlier, self._groups, made = self._groups, {}, {}
        for (group, adapter), members in slots.items():
            identity = identity_of(members)
            factors = earlier.get(identity) or WeightGroup(adapter, members, host)
            made[group, adapter] = self._groups[identity] = factors
        self._factors = {key: (made[owner], own) for key, (owner, own) in positions.items()}

    def _place(self, module: nn.Module, name: str) -> tuple[Any, Any]:
        """Return the group that holds a parameter, and its position there."""
        return self._places.get((id(vars(module)[PARAMETERS]), name), (None, None))

    def insides_changed(self) -> bool:
        """Whether `find` must run again, as after a hook was put inside an active adapter.

        This is too slow to ask at every step.
        """
        watches = (self._insides.get(adapter) for adapter in (None, *self._active))
        return any(watch.changed() for watch in watches if watch)

    @property
    def groups(self) -> list[WeightGroup]:
        """The weight groups of all factors."""
        return list(self._groups.values())

    @property
    def active_groups(self) -> list[WeightGroup]:
        """The weight groups of the factors that the latest `adaptations` use."""
        return list(self._revisions)

    # Which adapters are active, and how strongly

    def follow_settings(self) -> bool:
        """Catch up with `set_adapters`, `disable_lora` and the like. Return whether any was used.

        This may unfuse layers, so call it before checking the weights for edits.
        """
        if not self.layers or (self._settings and not self._settings.changed()):
            return False
        watch = Watch()
        for layer in self.layers.values():
            if layer.disable_adapters and layer.merged:  # as peft's own forward does
                layer.unmerge()
            _watch_settings(layer, watch)
        self._active = {name for layer in self.layers.values() for name in layer.active_adapters}
        self._settings, self._scale = watch.start(), None
        return True

    def adaptations(self, scale: float = 1.0) -> Mapping[WeightGroup, LoraMerge]:
        """Return what to merge into each weight group, with all LoRAs multiplied by `scale`.

        The result is the same object for as long as nothing has changed.
        """
        if not self.layers:
            return self._merges
        if self._settings is None:
            self.follow_settings()
        for factors in self._revisions:
            factors.refresh()
        is_edited = any(group.revision != seen for group, seen in self._revisions.items())
        if is_edited or scale != self._scale:
            terms: dict[WeightGroup, dict[nn.Module, tuple[LoraTerm, ...]]] = defaultdict(dict)
            for name, layer in self.layers.items():
                if active := tuple(self._terms(name, layer, scale)):
                    terms[self._place(layer.base_layer, "weight")[0]][layer.base_layer] = active
            self._merges = {group: self._merge(group, each) for group, each in terms.items()}
            self._revisions = dict(f for merge in self._merges.values() for f in merge.factors)
            self._scale = scale
        return self._merges

    def _terms(self, name: str, layer: Any, scale: float) -> Iterator[LoraTerm]:
        # As in peft's own forward, a fused layer ignores all other adapters.
        if layer.disable_adapters or layer.merged:
            return
        for adapter in layer.active_adapters:
            if found := self._factors.get((name, adapter)):
                factors, positions = found
                # diffusers scales and unscales text encoders, which moves the last bit of a double.
                strength = float(np.float32(layer.scaling[adapter] * scale))
                term = LoraTerm(factors, strength, *positions)
                if term.scale or term.magnitude is not None:
                    yield term

    def _merge(self, group: WeightGroup, terms: dict[nn.Module, tuple[LoraTerm, ...]]) -> LoraMerge:
        def of(module: nn.Module) -> LayerMerge:
            weight, bias = (self._place(module, name)[1] for name in ("weight", "bias"))
            is_quantized = hasattr(group.payloads[weight], "__tensor_flatten__")
            return LayerMerge(weight, bias, terms.get(module, ()), is_quantized)

        layers = list(map(of, terms))
        if group.name and any(layer.is_quantized for layer in layers):
            # Every quantized layer of the block gets a low-rank branch, if only an empty one.
            # One program then serves whichever layers a LoRA adapts.
            inside = self._modules[group.name].modules()
            others = (m for m in inside if type(m) in MATMUL_LAYERS and m not in terms)
            others = (m for m in others if self._place(m, "weight")[0] is group)
            layers += [layer for layer in map(of, others) if layer.is_quantized]
        factors = dict.fromkeys(term.factors for layer in layers for term in layer.terms)
        for each in factors:
            each.refresh(thoroughly=True)
        return LoraMerge(tuple(layers), tuple((each, each.revision) for each in factors))

    @forks.contextmanager
    def keeping_scales(self) -> Iterator[None]:
        """Restore the LoRAs' scales on exit.

        diffusers scales a text encoder's LoRAs for a prompt, and does not undo that after an error.
        """
        tables = [layer.scaling for layer in self.layers.values()]
        saved = list(map(dict, tables))
        try:
            yield
        finally:
            for table, scales in zip(tables, saved, strict=True):
                table.update(scales)


def _watch_settings(layer: Any, watch: Watch) -> None:
    attributes = vars(layer)
    watch.table(attributes["scaling"])
    watch.collection(attributes["merged_adapters"])
    watch.entry(attributes, hf_private.DISABLE_ADAPTERS)
    watch.entry(attributes, hf_private.ACTIVE_ADAPTER)
    if isinstance(active := attributes.get(hf_private.ACTIVE_ADAPTER), list):
        watch.collection(active)


def _watch_inside(module: nn.Module, adapter: str | None, watches: dict[str | None, Watch]) -> None:
    """Watch what `merge_obstacle` reads in `module`, under the adapter that it belongs to."""
    attributes, watch = vars(module), watches[adapter]
    watch.entry(attributes, "forward")
    watch.classes_of([module])
    for name in ("training", "p", *(CONV_SETTINGS if "stride" in attributes else ())):
        watch.entry(attributes, name)
    for kind in (CHILDREN, *FORWARD_HOOKS):
        watch.table(attributes[kind])
    is_by_adapter = adapter is None and isinstance(module, nn.ModuleDict)
    for name, child in module.named_children():
        _watch_inside(child, name if is_by_adapter else adapter, watches)
