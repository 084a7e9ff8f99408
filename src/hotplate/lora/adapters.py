"""A model's LoRAs. peft's layers hold them, so all of diffusers' methods keep their meaning.

A pass goes around those layers, with the LoRAs merged into the device's weights instead.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from hotplate import forks
from hotplate.lora import fusing
from hotplate.programs.state import has_own_forward
from hotplate.programs.watch import Watch
from hotplate.runtime import hooks
from hotplate.torch_private import CALL_SLOT, CHILDREN, FORWARD_HOOKS, PARAMETERS
from hotplate.weights.group import WeightGroup, identity_of, memory_of
from hotplate.weights.host import Host
from hotplate.weights.lora import Adaptation, Target, Term
from hotplate.weights.tables import Slot

if TYPE_CHECKING:
    from hotplate.runtime.runner import ModelRunner

_PRODUCTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_CONVOLVING = ("stride", "padding", "dilation", "padding_mode", "groups", "_conv_forward")
_PLAIN_LORA = ("peft.tuners.lora.layer", "peft.tuners.lora.torchao")
# Where peft keeps a term's down, up, bias and magnitude, and their positions in a unit.
_FACTORS = [("lora_A", "weight"), ("lora_B", "weight"), ("lora_B", "bias")]
_FACTORS += [("lora_magnitude_vector", "weight")]
_Factors = tuple[WeightGroup, tuple[Any, ...]]


def adapter_layers(root: nn.Module) -> Iterator[tuple[str, Any]]:
    return ((n, m) for n, m in root.named_modules() if "base_layer" in vars(m)[CHILDREN])


class Adapters:
    def __init__(self, component: "ModelRunner") -> None:
        self._component = component
        self.layers: dict[str, Any] = {}  # those that a pass goes around
        self.unmerged: dict[str, str] = {}  # the others, and why
        self.all_layers: list[Any] = []
        self.obstacle = ""  # why none can be merged
        # By adapter, with None for what a layer has for all of them.
        self._insides: dict[str | None, Watch] = {}
        self._groups: dict[tuple[Any, ...], WeightGroup] = {}
        self._factors: dict[tuple[str, str], _Factors] = {}
        self._forget()

    def _forget(self) -> None:
        self._settings: Watch | None = None
        self._active: set[str] = set()
        self._is_read = False
        self._scale = 1.0
        self._read: dict[WeightGroup, Adaptation] = {}
        self._revisions: dict[WeightGroup, int] = {}

    # Following the model

    def find(self, root: nn.Module, watch: Watch) -> None:
        """Call before a survey of the structure, which then sees no adapter that can be merged."""
        component = self._component
        self.release()
        found = {n: layer for n, layer in adapter_layers(root) if component.owns(layer.base_layer)}
        uses = (
            Counter(memory_of(p) for _, p in root.named_parameters(remove_duplicate=False))
            if found
            else Counter()
        )
        self.all_layers = list(found.values())
        insides: dict[str | None, Watch] = defaultdict(Watch)
        for name, layer in found.items():
            fusing.install(layer)
            if obstacle := _obstacle(layer, uses) or self.obstacle:
                self.unmerged[name] = obstacle
                continue
            self.layers[name] = layer
            hooks.install(layer, hooks.Bypass(component, name, layer))
            watch.table(vars(layer.lora_A)[CHILDREN])
            for table in (
                vars(each)[kind] for each in (layer, layer.base_layer) for kind in FORWARD_HOOKS
            ):
                watch.table(table)
            _watch_inside(layer, None, insides)
        self._insides = {adapter: each.start() for adapter, each in insides.items()}

    def insides_changed(self) -> bool:
        """Whether an active adapter may have got a hook, say. This is too slow for every step."""
        watches = (self._insides.get(adapter) for adapter in (None, *self._active))
        return any(watch.changed() for watch in watches if watch)

    def release(self) -> None:
        for layer in self.layers.values():
            vars(layer).pop(CALL_SLOT, None)
        self.layers, self.unmerged, self._insides, self.all_layers = {}, {}, {}, []
        self._forget()

    def group(self, host: Host) -> None:
        """Call after the units are made. Each adapter's factors for a unit travel together."""
        self._places = {
            (id(slot.table), slot.name): (group, position)
            for group in (self._component.groups.values() if self.layers else ())
            for position, slot in enumerate(group.slots)
        }
        slots: dict[tuple[WeightGroup, str], list[Slot]] = defaultdict(list)
        positions = {}
        for name, layer in self.layers.items():
            group, _ = self._place(layer.base_layer, "weight")
            for adapter in layer.lora_A:
                members, own = slots[group, adapter], []
                for slot in _factor_slots(layer, adapter):
                    own.append(slot and len(members))
                    members += [slot] if slot else []
                positions[name, adapter] = (group, adapter), tuple(own)
        earlier, self._groups, groups = self._groups, {}, {}
        for key, members in slots.items():
            identity = identity_of(members)
            groups[key] = self._groups[identity] = earlier.get(identity) or WeightGroup(
                key[1], members, host
            )
        self._factors = {key: (groups[group], own) for key, (group, own) in positions.items()}

    def _place(self, module: nn.Module, name: str) -> tuple[Any, Any]:
        return self._places.get((id(vars(module)[PARAMETERS]), name), (None, None))

    @property
    def groups(self) -> list[WeightGroup]:
        return list(self._groups.values())

    @property
    def active_groups(self) -> list[WeightGroup]:
        return list(self._revisions)

    # What is active

    def adaptations(self, scale: float = 1.0) -> dict[WeightGroup, Adaptation]:
        """The same object for as long as nothing has changed."""
        if not self.layers:
            return self._read
        if self._settings is None:
            self.follow_settings()
        for factors in self._revisions:
            factors.refresh()
        is_edited = any(group.revision != seen for group, seen in self._revisions.items())
        if is_edited or scale != self._scale or not self._is_read:
            self._read, self._scale, self._is_read = self._adaptations(scale), scale, True
            self._revisions = {u: r for each in self._read.values() for u, r in each.factors}
        return self._read

    def _watch_settings(self) -> Watch:
        watch = Watch()
        for attributes in map(vars, self.layers.values()):
            watch.table(attributes["scaling"])
            watch.collection(attributes["merged_adapters"])
            watch.entry(attributes, "_disable_adapters")
            watch.entry(attributes, "_active_adapter")
            if isinstance(active := attributes.get("_active_adapter"), list):
                watch.collection(active)
        return watch.start()

    def _adaptations(self, scale: float) -> dict[WeightGroup, Adaptation]:
        terms: dict[WeightGroup, dict[nn.Module, tuple[Term, ...]]] = defaultdict(dict)
        for name, layer in self.layers.items():
            if active := tuple(self._terms(name, layer, scale)):
                base = layer.base_layer
                terms[self._place(base, "weight")[0]][base] = active
        return {group: self._adaptation(group, layers) for group, layers in terms.items()}

    def _terms(self, name: str, layer: Any, scale: float) -> Iterator[Term]:
        # As in peft's own forward: a fused layer ignores the other adapters, and a disabled one
        # is unfused.
        if layer.disable_adapters or layer.merged:
            return
        for adapter in layer.active_adapters:
            if found := self._factors.get((name, adapter)):
                factors, positions = found
                # diffusers scales and unscales text encoders, which moves the last bit of a double.
                term = Term(factors, float(np.float32(layer.scaling[adapter] * scale)), *positions)
                if term.scale or term.magnitude is not None:
                    yield term

    def _adaptation(
        self, group: WeightGroup, layers: dict[nn.Module, tuple[Term, ...]]
    ) -> Adaptation:
        def target(module: nn.Module) -> Target:
            weight, bias = (self._place(module, name)[1] for name in ("weight", "bias"))
            is_quantized = hasattr(group.payloads[weight], "__tensor_flatten__")
            return Target(weight, bias, layers.get(module, ()), is_quantized)

        targets = list(map(target, layers))
        if group.name and any(each.is_quantized for each in targets):
            # With a branch on each of them, one program serves whichever layers a LoRA adapts.
            inside = self._component.structure.modules[group.name].modules()
            others = (m for m in inside if type(m) in _PRODUCTS and m not in layers)
            others = (m for m in others if self._place(m, "weight")[0] is group)
            targets += [each for each in map(target, others) if each.is_quantized]
        factors = dict.fromkeys(term.factors for each in targets for term in each.terms)
        for each in factors:
            each.refresh(thoroughly=True)
        return Adaptation(tuple(targets), tuple((each, each.revision) for each in factors))

    def follow_settings(self) -> bool:
        """Call before looking at the weights, which this may change. Return whether any is new."""
        if not self.layers or (self._settings and not self._settings.changed()):
            return False
        for layer in self.layers.values():
            if layer.disable_adapters and layer.merged:  # as peft's own forward does
                layer.unmerge()
        self._active = {name for layer in self.layers.values() for name in layer.active_adapters}
        self._settings, self._is_read = self._watch_settings(), False
        return True

    @forks.contextmanager
    def keeping_scales(self) -> Iterator[None]:
        """diffusers scales a text encoder's LoRAs for a prompt, and not back after an error."""
        tables = [layer.scaling for layer in self.layers.values()]
        saved = list(map(dict, tables))
        try:
            yield
        finally:
            for table, scales in zip(tables, saved, strict=True):
                table.update(scales)


def _watch_inside(module: nn.Module, adapter: str | None, watches: dict[str | None, Watch]) -> None:
    attributes, watch = vars(module), watches[adapter]
    watch.entry(attributes, "forward")
    watch.classes_of([module])
    for name in ("training", "p", *(_CONVOLVING if "stride" in attributes else ())):
        watch.entry(attributes, name)
    for kind in (CHILDREN, *FORWARD_HOOKS):
        watch.table(attributes[kind])
    is_by_adapter = adapter is None and isinstance(module, nn.ModuleDict)
    for name, child in module.named_children():
        _watch_inside(child, name if is_by_adapter else adapter, watches)


def _factor_slots(layer: Any, adapter: str) -> list[Slot | None]:
    def slot(kind: str, name: str) -> Slot | None:
        modules = vars(layer)[CHILDREN].get(kind)
        module = None if modules is None else vars(modules)[CHILDREN].get(adapter)
        table: Any = {} if module is None else vars(module)[PARAMETERS]
        return None if table.get(name) is None else Slot(table, name)

    return [slot(kind, name) for kind, name in _FACTORS]


def _composes(down: Any, up: Any, base: Any) -> bool:
    """Whether `up` after `down` is `base`'s operation with the product of their weights."""
    if {type(down), type(up)} != {type(base)}:
        return False
    if isinstance(base, nn.Linear):
        return True
    # Without padding its mode means nothing, and a convolution of 1x1 has none.
    names = [name for name in _CONVOLVING if name != "padding_mode" or any(base.padding)]
    is_pointwise = {*up.stride, *up.kernel_size} == {1} and not any(up.padding)
    is_replaced = any("_conv_forward" in vars(each) for each in (down, up, base))
    is_alike = all(vars(down).get(name) == vars(base).get(name) for name in names)
    return is_alike and is_pointwise and not is_replaced


def _obstacle(layer: Any, uses: Counter[Any]) -> str:
    """Why merging would not give what the layer computes, if it would not."""
    base = layer.base_layer
    is_product = type(base) in _PRODUCTS and getattr(base, "groups", 1) == 1
    if type(layer).__module__ not in _PLAIN_LORA or not is_product:
        return f"a {type(layer).__name__} adapter on a {type(base).__name__} cannot be merged"
    if any(not type(each).__name__.startswith("Dora") for each in layer.lora_variant.values()):
        return "its variant of LoRA cannot be merged"
    inside = list(layer.modules())
    if any(vars(m)[kind] for m in inside for kind in FORWARD_HOOKS) or not all(
        map(has_own_forward, inside)
    ):
        return "the layer has a hook"
    if any(isinstance(m, nn.Dropout) and m.training and m.p for m in inside):
        return "its dropout is on (it is off after .eval())"
    if not all(_composes(layer.lora_A[name], layer.lora_B[name], base) for name in layer.lora_A):
        return "its factors do not compute as its layer does, as with another padding mode"
    weight: torch.Tensor = base.weight
    if type(weight) is not nn.Parameter and not hasattr(weight, "__tensor_flatten__"):
        return f"its weight is a {type(weight).__name__}"
    if uses[memory_of(weight)] > 1:
        return "its weight is tied to another layer's"
    if base.bias is None and any(up.bias is not None for up in layer.lora_B.values()):
        return "it adds a bias to a layer that has none"
    return ""
