"""A model's LoRAs. peft injects their layers again, so they stay ordinary ones."""

import copy
import dataclasses
from typing import Any

import torch
from torch import nn

from hotplate.bundle import skeletons, values
from hotplate.bundle.attributes import join, naming
from hotplate.bundle.classes import Unsavable
from hotplate.bundle.tensors import Collector, Record
from hotplate.bundle.weight_file import WeightFile
from hotplate.lora.layers import adapter_layers
from hotplate.lora.parsing import add_dora

# The dicts in which a layer keeps a value for each adapter.
_TABLES = ("r", "lora_alpha", "scaling", "lora_bias", "use_rslora")
_PATTERN = "pattern"
_FACTORS = ("lora_A", "lora_B", "lora_magnitude_vector")
# The layers hold all that computes. These say how a LoRA was made, for diffusers to report or save.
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
    """All but the factors, which `collect` gives."""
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
    weights: dict[str, Record] = {}
    for path, layer in adapter_layers(model):
        for factors in _FACTORS:
            for name, module in getattr(layer, factors).named_children():
                weights |= collector.describe(module, join(path, factors, name))
    for name, norm in norms_of(model).items():
        collector.add(name, norm)
    return weights


def norms_of(model: nn.Module) -> dict[str, torch.Tensor]:
    return {
        _norm(path, name): layer._caches[f"{name}-weight_norm"]
        for path, layer in adapter_layers(model)
        for name in _fused_doras(layer)
    }


def _fused_doras(layer: Any) -> list[str]:
    return [name for name in layer.merged_adapters if name in layer.lora_variant]


def _norm(path: str, adapter: str) -> str:
    """What peft needs to unfuse a DoRA."""
    return join(path, "fused_norm", adapter)


def _describe_layer(layer: Any) -> Record:
    is_lora = type(layer).__module__ in ("peft.tuners.lora.layer", "peft.tuners.lora.torchao")
    variants = [type(each).__name__ for each in getattr(layer, "lora_variant", {}).values()]
    if not is_lora or layer.lora_embedding_A or any("Dora" not in name for name in variants):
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
    """Leaves the factors empty, for `tensors.assign`."""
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
    model._hf_peft_config_loaded = True


def _wrapped(layers: list[nn.Module]) -> nn.ModuleList:
    """Each in peft's layer for its kind, with one adapter for `_restore` to copy.

    Given the model, peft would compare every module with every adapted layer, for each adapter.
    """
    from peft import LoraConfig, inject_adapter_in_model

    holder = nn.ModuleList(layers).eval()
    flags = [(weight, weight.requires_grad) for weight in holder.parameters()]
    try:
        if layers:
            config = LoraConfig(target_modules=r"\d+", init_lora_weights=False)
            with skeletons.CONSTRUCTING:
                inject_adapter_in_model(config, holder, _PATTERN, low_cpu_mem_usage=True)
    finally:
        for weight, flag in flags:
            weight.requires_grad_(flag)
    return holder


def _restore(layer: Any, described: Record, path: str, file: Any) -> None:
    factors = layer.lora_A[_PATTERN], layer.lora_B[_PATTERN]
    layer.delete_adapter(_PATTERN)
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
        layer._caches[f"{name}-weight_norm"] = file[_norm(path, name)]
