"""Saving and restoring a model's LoRAs, as ordinary peft layers."""

import copy
import dataclasses
from typing import Any

import torch
from torch import nn

from hotplate import hf_private
from hotplate.bundle import skeletons, values
from hotplate.bundle.refusals import Unsavable, join, naming
from hotplate.bundle.tensors import Collector
from hotplate.bundle.values import Record
from hotplate.bundle.weight_file import WeightFile
from hotplate.lora.layers import adapter_layers, has_unknown_variant, is_lora_layer
from hotplate.lora.parsing import add_dora

# The dicts in which a layer keeps a value for each adapter.
_TABLES = ("r", "lora_alpha", "scaling", "lora_bias", "use_rslora")
_TEMPLATE = "template"  # a temporary adapter, whose layers are copied for each saved one
_CACHED_NORM = "{}-weight_norm"  # where peft keeps the norm that unfusing a DoRA needs
_FACTORS = ("lora_A", "lora_B", "lora_magnitude_vector")
# The fields of peft's config that diffusers reports or saves. No result depends on them.
_CONFIG = (
    "r",
    "lora_alpha",
    "rank_pattern",
    "alpha_pattern",
    "target_modules",
    "exclude_modules",
    "lora_dropout",
    "use_dora",
    "use_rslora",
    "lora_bias",
)


def describe(model: nn.Module, label: str) -> Record | None:
    """Return the state of the model's LoRAs without their factors, or None if it has none."""
    layers: dict[str, Record] = {}
    for path, layer in adapter_layers(model):
        with naming(join(label, path)):
            layers[path] = _describe_layer(layer)
    if not layers:
        return None
    with naming(join(label, "peft_config")):
        configs = {
            name: values.encode_all({field: getattr(config, field) for field in _CONFIG})
            for name, config in getattr(model, "peft_config", {}).items()
        }
    return {"configs": configs, "layers": layers}


def collect(model: nn.Module, collector: Collector) -> dict[str, Record]:
    """Add the LoRAs' tensors to `collector`, and return the records of the factors."""
    weights: dict[str, Record] = {}
    for path, layer in adapter_layers(model):
        for factors in _FACTORS:
            for name, module in getattr(layer, factors).named_children():
                weights |= collector.describe(module, join(path, factors, name))
    for name, norm in norms_of(model).items():
        collector.add(name, norm)
    return weights


def norms_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the norms that peft needs to unfuse DoRAs, by their names in the weight file."""
    return {
        _norm_name(path, name): _caches(layer)[_CACHED_NORM.format(name)]
        for path, layer in adapter_layers(model)
        for name in _fused_doras(layer)
    }


def _caches(layer: Any) -> dict[str, torch.Tensor]:
    return getattr(layer, hf_private.LORA_CACHES)


def _fused_doras(layer: Any) -> list[str]:
    return [name for name in layer.merged_adapters if name in layer.lora_variant]


def _norm_name(path: str, adapter: str) -> str:
    """Return the name of a fused DoRA's norm in the weight file."""
    return join(path, "fused_norm", adapter)


def _describe_layer(layer: Any) -> Record:
    if not is_lora_layer(layer) or layer.lora_embedding_A or has_unknown_variant(layer):
        raise Unsavable(f"a {type(layer).__name__} adapter that is neither a LoRA nor a DoRA")
    adapters = {
        name: {
            **{table: values.encode(getattr(layer, table).get(name)) for table in _TABLES},
            "dropout": getattr(layer.lora_dropout[name], "p", 0.0),
            "training": layer.lora_dropout[name].training,
            "dora": name in layer.lora_variant,
        }
        for name in layer.lora_A
    }
    return {
        "adapters": adapters,
        "active": list(layer.active_adapters),
        "disabled": layer.disable_adapters,
        "fused": list(layer.merged_adapters),
        "norms": _fused_doras(layer),
    }


def inject(model: Any, record: Record, file: WeightFile | dict[str, torch.Tensor]) -> None:
    """Put peft's layers into `model`, with empty factors for `tensors.assign` to fill."""
    from peft import LoraConfig

    layers = {path: layer for path, layer in record["layers"].items() if layer["adapters"]}
    wrapped = _wrapped([model.get_submodule(path) for path in layers])
    for (path, described), layer in zip(layers.items(), wrapped, strict=True):
        _restore(layer.eval(), described, path, file)
        model.set_submodule(path, layer)
    known = {field.name for field in dataclasses.fields(LoraConfig)}
    model.peft_config = {
        name: LoraConfig(**{k: v for k, v in values.decode_all(fields).items() if k in known})
        for name, fields in record["configs"].items()
    }
    setattr(model, hf_private.PEFT_CONFIG_LOADED, True)


def _wrapped(layers: list[nn.Module]) -> nn.ModuleList:
    """Wrap each layer in peft's class for it, with a template adapter for `_restore` to copy.

    Given the model, peft would compare every module with every adapted layer, for each adapter.
    """
    from peft import LoraConfig, inject_adapter_in_model

    container = nn.ModuleList(layers).eval()
    flags = [(weight, weight.requires_grad) for weight in container.parameters()]
    try:
        if layers:
            config = LoraConfig(target_modules=r"\d+", init_lora_weights=False)
            with skeletons.constructing():
                inject_adapter_in_model(config, container, _TEMPLATE, low_cpu_mem_usage=True)
    finally:
        for weight, flag in flags:
            weight.requires_grad_(flag)
    return container


def _restore(layer: Any, described: Record, path: str, file: Any) -> None:
    """Replace a layer's template adapter with the saved adapters and their state."""
    factors = layer.lora_A[_TEMPLATE], layer.lora_B[_TEMPLATE]
    layer.delete_adapter(_TEMPLATE)
    size = "features" if isinstance(factors[0], nn.Linear) else "channels"
    for name, adapter in described["adapters"].items():
        for table in _TABLES:
            getattr(layer, table)[name] = values.decode(adapter[table])
        down, up = layer.lora_A[name], layer.lora_B[name] = copy.deepcopy(factors)
        vars(down)[f"out_{size}"] = vars(up)[f"in_{size}"] = adapter["r"]
        dropout = nn.Dropout(adapter["dropout"]) if adapter["dropout"] else nn.Identity()
        layer.lora_dropout[name] = dropout.train(adapter["training"])
        layer.use_dora[name] = False
        if adapter["dora"]:
            add_dora(layer, name, torch.empty(1, device="meta"))
    layer.set_adapter(described["active"])
    if described["disabled"]:
        layer.enable_adapters(False)
    layer.merged_adapters[:] = described["fused"]
    for name in described["norms"]:
        _caches(layer)[_CACHED_NORM.format(name)] = file[_norm_name(path, name)]
