"""The runtime's `ModelLibrary`, for models from diffusers and transformers."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from diffusers import ConfigMixin
from torch import nn

from hotplate import hf_private
from hotplate.hf import calibration, conventions, fuse_lora, model_methods, offload_hooks, tiling
from hotplate.hf.model_state import model_state_of
from hotplate.runtime.patches import Patch, is_replaceable
from hotplate.runtime.stats import Stats

# These tell where a checkpoint came from, or whether it has run. The config holds some of them.
_PROVENANCE = {"name_or_path", "transformers_version", hf_private.CONFIG_DICT}
_PROVENANCE.update(hf_private.PROVENANCE)


class HuggingFaceLibrary:
    """Gathers what the other modules of this package know. `ModelLibrary` documents each method."""

    role_of = staticmethod(conventions.role_of)
    switches = staticmethod(conventions.switches)
    switched = staticmethod(conventions.switched)
    captures_outputs = staticmethod(conventions.captures_outputs)
    is_inert = staticmethod(conventions.is_inert)
    has_step_cache = staticmethod(hf_private.has_step_cache)
    take_lora_scale = staticmethod(conventions.take_lora_scale)
    without_unused_outputs = staticmethod(conventions.without_key_value_cache)
    other_paddings = staticmethod(conventions.other_paddings)
    argument_window = staticmethod(conventions.frame_cache_window)
    variants = staticmethod(tiling.variants)
    tile_settings = staticmethod(tiling.settings_of)
    take_over_offloading = staticmethod(offload_hooks.take_over)
    calibrate = staticmethod(calibration.before_module_call)
    can_calibrate = staticmethod(calibration.is_reachable)

    def describe(self, model: nn.Module, attributes: Mapping[str, str], /) -> Iterator[Any]:
        # Tiles are switched on after the attributes are read, so each call names them itself.
        tiles = {f"/:{name}" for name, _ in tiling.settings_of(model)}
        for path, value in sorted(attributes.items()):
            if path.rpartition(":")[2] not in _PROVENANCE and path not in tiles:
                yield path, value
        for module in model.modules():
            if isinstance(module, ConfigMixin):
                config = vars(module).get(hf_private.CONFIG_DICT, {})
                yield sorted((k, repr(v)) for k, v in config.items() if not k.startswith("_"))

    def wraps_forward(self, module: nn.Module, /) -> bool:
        return hf_private.DIFFUSERS_HOOK in vars(module)

    def patch_model(
        self, model: nn.Module, device: torch.device, adapter_layers: Iterable[nn.Module], /
    ) -> list[str]:
        for layer in adapter_layers:
            fuse_lora.install(layer)
        offload_hooks.mark_device(model, device)
        return [hf_private.HF_HOOK, *model_methods.install(model)]

    def patch_wrapped_forward(self, module: nn.Module, patch: Patch, /) -> None:
        for link in hf_private.hook_links(module):
            for end in ("forward", "original_forward"):
                if (inner := getattr(link, end)) and is_replaceable(inner, module, "forward"):
                    setattr(link, end, patch)

    def pipeline_stats(self, model: nn.Module, /) -> list[Stats]:
        return [pipeline.stats for pipeline in model_state_of(model).pipelines]
