"""Checking a LoRA file against the pipeline, and restoring what diffusers drops from it."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from diffusers.utils import state_dict_utils as layouts
from torch import nn
from transformers import PreTrainedModel

from hotplate import hf_private
from hotplate.errors import HotplateError
from hotplate.lora.layers import adapter_layers
from hotplate.weights.base_layers import without_adapters

_FACTOR = re.compile(r"(.*?)\.(lora_A|lora_B|lora_magnitude_vector|lokr_\w+)(\..*)?")
_DOWN = re.compile(r"(.*)\.(lora_down|lora_A)\.weight")
_DORA = ".dora_scale"
_REMEDY = "use a LoRA that was trained for this architecture"

LayerName = tuple[str, str]  # a component's name, and a layer's name in it


def loaded_adapters(models: Mapping[str, nn.Module]) -> dict[LayerName, tuple[Any, set[str]]]:
    """Return each of peft's layers in the models, with the names of its adapters."""
    return {
        (component, name): (layer, set(getattr(layer, "r", ())))
        for component, model in models.items()
        for name, layer in adapter_layers(model)
    }


class LoraFile:
    """One LoRA file while it is being loaded: `parse` runs before injection, `finish` after."""

    def __init__(self, models: Mapping[str, nn.Module], parse: Callable[..., Any]) -> None:
        self._models, self._parse = models, parse
        self._keys: dict[LayerName, str] = {}
        self._ranks: dict[LayerName, int] = {}
        self._alphas: dict[LayerName, float] = {}
        self._magnitudes: dict[LayerName, torch.Tensor] = {}

    def parse(self, source: Any, **kwargs: Any) -> Any:
        """Stand in for the pipeline's `lora_state_dict`: call it, and check what it returns."""
        tensors = hf_private.fetch_lora_state_dict(source, kwargs)
        if isinstance(source, dict):  # some converters scale in place
            tensors.update({k: v.clone() for k, v in tensors.items() if torch.is_tensor(v)})
        scales = {key: tensors.pop(key) for key in list(tensors) if key.endswith(_DORA)}
        if scales:
            self._magnitudes = self._convert_magnitudes(tensors, scales, kwargs)
        parsed = self._parse(tensors, **kwargs)
        converted = parsed[0] if isinstance(parsed, tuple) else parsed
        if not converted:
            raise HotplateError(f"it has no weights for this pipeline; {_REMEDY}")
        places = self._places(converted)
        if unmatched := [key for key, place in places.items() if self._is_unmatched(*place)]:
            raise _matches_nothing(unmatched)
        for key, (layer, role) in places.items():
            self._check_shape(key, layer, role, converted[key])
            if role:
                self._keys.setdefault(layer, key)
        self._read_ranks(places, converted)
        # Only the pipelines that return three things return alphas.
        alphas = parsed[1] if isinstance(parsed, tuple) and len(parsed) == 3 else None
        for key, alpha in (alphas or {}).items():
            stem = key.removesuffix(".alpha")
            layer = places[stem][0] if stem in places else self._places({stem: None})[stem][0]
            self._alphas[layer] = float(alpha)
        return parsed

    def _places(self, tensors: Mapping[str, Any]) -> dict[str, tuple[LayerName, str]]:
        """Return each key's layer, and which of its factors the key holds, if any."""
        places = {}
        for component in dict.fromkeys(key.partition(".")[0] for key in tensors):
            keys = {k.partition(".")[2]: k for k in tensors if k.partition(".")[0] == component}
            model = self._models.get(component)
            if not isinstance(model, PreTrainedModel):
                keys = layouts.convert_unet_state_dict_to_peft(keys)
            else:
                with contextlib.suppress(ValueError):  # in no layout that it knows
                    keys = layouts.convert_state_dict_to_diffusers(keys)
                    keys = layouts.convert_state_dict_to_peft(keys)
                if not hasattr(model, "text_model"):
                    keys = {name.removeprefix("text_model."): key for name, key in keys.items()}
            for name, key in keys.items():
                found = _FACTOR.fullmatch(name)
                places[key] = (component, found[1] if found else name), found[2] if found else ""
        return places

    def _base(self, layer: LayerName) -> Any:
        """Return the layer without peft's wrapper, or None if the pipeline lacks it."""
        with contextlib.suppress(AttributeError, KeyError):
            return without_adapters(self._models[layer[0]].get_submodule(layer[1]))
        return None

    def _is_unmatched(self, layer: LayerName, role: str) -> bool:
        if not role:  # such as a norm's weight
            owner, _, name = layer[1].rpartition(".")
            return not hasattr(self._base((layer[0], owner)), name)
        # A LoKr may be for fused projections, and Wan's keys for its second transformer.
        return role.startswith("lora") and layer[0] in self._models and self._base(layer) is None

    def _read_ranks(
        self, places: dict[str, tuple[LayerName, str]], tensors: Mapping[str, Any]
    ) -> None:
        """Note each layer's rank. Refuse a lone factor, whose partner would be left random."""
        ranks: dict[LayerName, dict[str, int]] = defaultdict(dict)
        for key, (layer, role) in places.items():
            if role in ("lora_A", "lora_B") and tensors[key].ndim > 1:
                ranks[layer][role] = tensors[key].shape[role == "lora_B"]
        for layer, found in ranks.items():
            if found.get("lora_A") != found.get("lora_B"):
                fault = "has no other factor" if len(found) == 1 else "has factors of unlike ranks"
                raise HotplateError(f"{self._keys[layer]} {fault}; download it again")
            self._ranks[layer] = found["lora_A"]

    def _check_shape(self, key: str, layer: LayerName, role: str, tensor: torch.Tensor) -> None:
        weight = getattr(self._base(layer), "weight", None)
        # FLUX pads or widens what does not fit, which is meant only for its input layer.
        if weight is None or tensor.ndim < 2 or layer[1] == "x_embedder":
            return
        is_packed = not weight.is_floating_point()  # as bitsandbytes' and GGUF's are
        fits = {"lora_A": tensor.shape[1] == weight.shape[1], "lora_B": len(tensor) == len(weight)}
        if not is_packed and not fits.get(role, True):
            raise HotplateError(
                f"{key} has the shape {tuple(tensor.shape)}, which does not fit a weight of "
                f"{tuple(weight.shape)}; {_REMEDY}"
            )

    def _convert_magnitudes(
        self, tensors: Mapping[str, Any], scales: Mapping[str, Any], kwargs: dict[str, Any]
    ) -> dict[LayerName, torch.Tensor]:
        """Return kohya's DoRA scales, which diffusers drops, by layer.

        Disguised as LoRAs of rank 1, they are renamed and split by diffusers' own converter.
        """
        disguised: dict[str, torch.Tensor] = {}
        for key, down in tensors.items():
            if found := _DOWN.fullmatch(key):
                up = key.replace("lora_down", "lora_up").replace("lora_A", "lora_B")
                rows = len(tensors[up])
                scale = scales.get(found[1] + _DORA, torch.full((rows,), torch.nan))
                if len(scale) != rows or scale.numel() != rows:
                    raise HotplateError(
                        f"{found[1]}{_DORA} scales the layer's inputs, which peft cannot express; "
                        "train it with the decomposition on the outputs (wd_on_output)"
                    )
                disguised |= {key: torch.ones_like(down[:1]), up: scale.float().view(rows, 1)}
                if f"{found[1]}.alpha" in tensors:
                    disguised[f"{found[1]}.alpha"] = torch.tensor(1.0)
        stems = {found[1] for key in tensors if (found := _DOWN.fullmatch(key))}
        if unmatched := [key for key in scales if key.removesuffix(_DORA) not in stems]:
            raise _matches_nothing(unmatched)
        parsed = self._parse(disguised, **kwargs)
        converted = parsed[0] if isinstance(parsed, tuple) else parsed
        ups = (
            (layer, converted[key])
            for key, (layer, role) in self._places(converted).items()
            if role == "lora_B"
        )
        return {layer: up.flatten() for layer, up in ups if not up.isnan().any()}

    def finish(self, before: dict[LayerName, tuple[Any, set[str]]], swapped: str | None) -> None:
        """Check that every key has reached a layer, and fix the new adapters' scaling.

        `before` is `loaded_adapters` from before the load. `swapped` names a hot-swapped adapter.
        """
        loaded = {}
        for (component, name), (layer, adapters) in loaded_adapters(self._models).items():
            old = before.get((component, name), (None, set()))[1] - {swapped}
            for adapter in adapters - old:
                # Wan's second transformer reads the keys of its first.
                is_named = any(named == component for named, _ in self._keys)
                prefix = component if is_named else component.removesuffix("_2")
                loaded[prefix, name] = component, layer, adapter
        if unmatched := [key for layer, key in self._keys.items() if layer not in loaded]:
            raise _matches_nothing(unmatched)
        for place, (component, layer, adapter) in loaded.items():
            for up in getattr(layer, "lora_B", {}).values():
                if up.bias is not None and up.bias.is_meta:  # only other layers have one
                    up.bias = nn.Parameter(up.weight.new_zeros(len(up.weight)))
            if any(p.is_meta for p in layer.parameters()):
                raise HotplateError(f"it lacks a factor of {'.'.join(place)}; download it again")
            if hasattr(layer, "lora_alpha") and place in self._keys:
                self._fix_scaling(
                    self._models[component], place, layer, adapter, adapter == swapped
                )

    def _fix_scaling(
        self, model: Any, place: LayerName, layer: Any, adapter: str, is_swap: bool
    ) -> None:
        """Give one layer's new adapter the alpha, scale and DoRA magnitude of the file."""
        config, rank = model.peft_config[adapter], self._ranks.get(place, layer.r[adapter])
        if is_swap:  # peft changes the scale, and keeps the old rank and alpha
            divisor = rank**0.5 if layer.use_rslora.get(adapter) else rank
            layer.lora_alpha[adapter] = float(layer.scaling[adapter]) * divisor
            layer.r[adapter] = rank
        if self._alphas:
            # diffusers gives attention layers the file's commonest alpha instead of their own.
            layer.lora_alpha[adapter] = alpha = self._alphas.get(place, rank)
            if alpha != config.lora_alpha:
                config.alpha_pattern[place[1]] = alpha
        # diffusers also scales a text encoder's LoRA by whatever the last call asked for.
        layer.set_scale(adapter, 1.0)
        if (magnitude := self._magnitudes.get(place)) is not None:
            add_dora(layer, adapter, magnitude)
            config.use_dora = True


def _matches_nothing(keys: list[str]) -> HotplateError:
    # One foreign key keeps diffusers from converting a file, and is then the rarest kind in it.
    kinds = Counter(key[:8] for key in keys)
    keys = sorted(keys, key=lambda key: kinds[key[:8]])
    more = f" and {len(keys) - 1} more match" if keys[1:] else " matches"
    return HotplateError(f"{keys[0]}{more} no layer of the pipeline; {_REMEDY}")


def add_dora(layer: Any, adapter: str, magnitude: torch.Tensor) -> None:
    """Turn an adapter into a DoRA, as peft does but without computing an initial magnitude."""
    from peft.tuners.lora import dora, variants

    down = layer.lora_A[adapter].weight
    kind = "Linear" if down.ndim == 2 else f"Conv{down.ndim - 2}d"
    module = getattr(dora, f"Dora{kind}Layer")(fan_in_fan_out=False)
    shape = (-1,) if down.ndim == 2 else (1, -1, *[1] * (down.ndim - 2))
    module.weight = nn.Parameter(magnitude.to(down).view(shape))
    layer.lora_magnitude_vector[adapter] = module
    layer.lora_variant[adapter] = getattr(variants, f"Dora{kind}Variant")()
    layer.use_dora[adapter] = True
    layer.adapter_layer_names = tuple(
        dict.fromkeys([*layer.adapter_layer_names, "lora_magnitude_vector"])
    )
