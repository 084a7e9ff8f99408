"""Every private name of diffusers, transformers, peft and accelerate that hotplate uses.

An upgrade of one of them then has one file to check, and a test checks it. Importing this file
imports none of the libraries, so any layer may use it.
"""

import functools
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

# Each name below, and the library's module that defines or sets it.
DEFINED_IN: dict[str, str] = {}


def _in(module: str, name: str) -> str:
    DEFINED_IN[name] = module
    return name


def _all_in(module: str, names: str) -> tuple[str, ...]:
    return tuple(_in(module, name) for name in names.split())


@functools.cache
def _global(name: str) -> Any:
    """Import a module-level name on first use."""
    return getattr(importlib.import_module(DEFINED_IN[name]), name)


# Hooks and offloading

HF_HOOK = _in("accelerate.hooks", "_hf_hook")
OLD_FORWARD = _in("accelerate.hooks", "_old_forward")
DIFFUSERS_HOOK = _in("diffusers.hooks.hooks", "_diffusers_hook")
EXECUTION_DEVICE = _in("diffusers.pipelines.pipeline_utils", "_execution_device")
ALL_HOOKS = _in("diffusers.pipelines.pipeline_utils", "_all_hooks")
_HOOK_LINKS = _in("diffusers.hooks.hooks", "_fn_refs")
_CACHE_CONFIG = _in("diffusers.models.cache_utils", "_cache_config")
_ACTIVE_COLLECTOR = _in("transformers.utils.output_capturing", "_active_collector")
_GROUP_OFFLOAD_HOOKS = _all_in(
    "diffusers.hooks.group_offloading",
    "_GROUP_OFFLOADING _LAYER_EXECUTION_TRACKER _LAZY_PREFETCH_GROUP_OFFLOADING",
)


def hook_links(module: Any) -> list[Any]:
    """Return the links through which diffusers' hooks on `module` reach its `forward`."""
    return getattr(vars(module).get(DIFFUSERS_HOOK), _HOOK_LINKS, [])


def group_offload_hook_names() -> list[str]:
    """Return the names that group offloading registers its hooks under, the main one first."""
    return list(map(_global, _GROUP_OFFLOAD_HOOKS))


def has_step_cache(module: Any) -> bool:
    """Whether one of diffusers' own caches is enabled on `module`."""
    return vars(module).get(_CACHE_CONFIG) is not None


def captured_outputs() -> Any:
    """Return the kinds of output that transformers is collecting in this call."""
    return _global(_ACTIVE_COLLECTOR).get() or ()


# Attention backends

ATTENTION_BACKEND = _in("diffusers.models.attention", "_attention_backend")  # of a processor
ATTN_IMPLEMENTATION, EXPERTS_IMPLEMENTATION = _all_in(  # of a transformers config
    "transformers.configuration_utils", "_attn_implementation _experts_implementation"
)
_REGISTRY, _ACTIVE_BACKEND, _BACKENDS = _all_in(
    "diffusers.models.attention_dispatch", "_AttentionBackendRegistry _active_backend _backends"
)
_MAPPINGS = _all_in("transformers.utils.generic", "_global_mapping _local_mapping")

Entry = tuple[Mapping[Any, Any], Any]  # a table, and a key in it


def attention_backend() -> str:
    """Return the name of diffusers' process-wide attention backend."""
    return getattr(_global(_REGISTRY), _ACTIVE_BACKEND).value


def attention_backend_entries(processor: Any) -> Iterator[Entry]:
    """Yield the registry entries that decide which kernel a diffusers processor calls."""
    registry = _global(_REGISTRY)
    yield vars(registry), _ACTIVE_BACKEND
    yield vars(registry), _BACKENDS
    backend = getattr(processor, ATTENTION_BACKEND) or getattr(registry, _ACTIVE_BACKEND)
    yield getattr(registry, _BACKENDS), backend


def attention_interface_entries(interface: Any, config: Any) -> Iterator[Entry]:
    """Yield the entries that a transformers config selects in an attention or mask interface."""
    for mapping in _MAPPINGS:
        yield getattr(interface, mapping), getattr(config, ATTN_IMPLEMENTATION)


# Configurations and bookkeeping

CONFIG_DICT, CLASS_NAME = _all_in("diffusers.configuration_utils", "_internal_dict _class_name")
NAME_OR_PATH = _in("diffusers.models.modeling_utils", "_name_or_path")
CHECKPOINTING_FUNCTION = _in("diffusers.models.modeling_utils", "_gradient_checkpointing_func")
CONFIG_IS_FROZEN = "_FrozenDict" + _in("diffusers.configuration_utils", "__frozen")
# These say where a checkpoint came from, or whether it has run.
PROVENANCE = (
    NAME_OR_PATH,
    _in("transformers.configuration_utils", "_commit_hash"),
    _in("transformers.generation.configuration_utils", "_original_object_hash"),
    _in("transformers.utils.output_capturing", "_output_capturing_hooks_installed"),
)
# These say how it was loaded.
LOADING_RECORDS = (
    CLASS_NAME,
    _in("diffusers.configuration_utils", "_diffusers_version"),
    _in("diffusers.models.auto_model", "_diffusers_load_id"),
    *_all_in("transformers.core_model_loading", "_is_hf_initialized _weight_conversions"),
    *_all_in("transformers.modeling_utils", "_kernels_mode _use_kernels"),
)
# A pipeline's settings that belong to the machine that it runs on.
MACHINE_SETTINGS = (
    ALL_HOOKS,
    *_all_in(
        "diffusers.pipelines.pipeline_utils", "_offload_device _offload_gpu_id _progress_bar_config"
    ),
)
# What a tokenizer was made from.
TOKENIZER_SOURCES = (
    *_all_in("transformers.models.clip.tokenization_clip", "_vocab _merges"),
    _in("transformers.models.t5.tokenization_t5", "_vocab_scores"),
)


# Loading and calling

IGNORED_ON_LOAD = _in("diffusers.models.modeling_utils", "_keys_to_ignore_on_load_unexpected")
REPEATED_BLOCKS = _in("diffusers.models.modeling_utils", "_repeated_blocks")
LOAD_IP_ADAPTER_WEIGHTS = _in("diffusers.loaders.unet", "_load_ip_adapter_weights")
GUIDER_ENABLED = _in("diffusers.guiders.guider_utils", "_enabled")
AUTO_RESIZE = _in("diffusers.pipelines.flux.pipeline_flux_kontext", "_auto_resize")
_VARIANTS = _in("diffusers.pipelines.pipeline_loading_utils", "_identify_model_variants")
_MAPPING = _in("diffusers.loaders.single_file_model", "_get_single_file_loadable_mapping_class")


def model_variants(folder: Any, variant: str | None, index: Mapping[str, Any]) -> dict[str, str]:
    """Return the components in a pipeline's folder that have weights of `variant`."""
    return _global(_VARIANTS)(folder, variant, index)


def single_file_class_name(model_class: type) -> str | None:
    """Return the name under which diffusers lists its single-file converter for a class."""
    return _global(_MAPPING)(model_class)


# LoRAs

PEFT_CONFIG_LOADED = _in("diffusers.loaders.peft", "_hf_peft_config_loaded")
ACTIVE_ADAPTER, DISABLE_ADAPTERS = _all_in(
    "peft.tuners.tuners_utils", "_active_adapter _disable_adapters"
)
LORA_CACHES = _in("peft.tuners.lora.layer", "_caches")
CONTROL_LORA_NORMS, EXPAND_FOR_CONTROL_LORA = _all_in(
    "diffusers.loaders.lora_pipeline",
    "_control_lora_supported_norm_keys _maybe_expand_transformer_param_shape_or_error_",
)
_FETCH_STATE_DICT = _in("diffusers.loaders.lora_base", "_fetch_state_dict")


def fetch_lora_state_dict(source: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Read a LoRA's tensors, unconverted, from a file, a folder, the Hub or a dict."""
    return _global(_FETCH_STATE_DICT)(source, options)
