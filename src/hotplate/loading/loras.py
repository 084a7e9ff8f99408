"""Loading a LoRA into every denoiser, and keeping a bundle's own LoRAs on beside it."""

from collections.abc import Iterator
from typing import Any

import torch


def load_lora(pipe: Any, source: str, adapter: str, **options: Any) -> None:
    """Load a LoRA as diffusers does, and also into Wan 2.2's second transformer."""
    pipe.load_lora_weights(source, adapter_name=adapter, **options)
    if getattr(pipe, "transformer_2", None) is not None:
        try:
            options["load_into_transformer_2"] = True
            pipe.load_lora_weights(source, adapter_name=adapter, **options)
        except BaseException:
            pipe.delete_adapters(adapter)
            raise


class OwnLoras:
    """The LoRAs that a bundle has active are part of its model, and others run beside them."""

    def __init__(self, pipe: Any) -> None:
        models = (m for m in pipe.components.values() if isinstance(m, torch.nn.Module))
        layers: Iterator[Any] = (x for m in models for x in m.modules() if hasattr(x, "base_layer"))
        self._active = {x: list(x.active_adapters) for x in layers if not x.disable_adapters}

    def restore(self) -> None:
        """Call after `set_adapters` or `disable_lora`, which switch them off but keep scales."""
        for layer, own in self._active.items():
            others = [] if layer.disable_adapters else layer.active_adapters
            layer.set_adapter(list(dict.fromkeys([*own, *others])))
            layer.enable_adapters(True)
