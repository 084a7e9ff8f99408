"""Keeping a bundle's LoRAs on while others come and go."""

from collections.abc import Iterator
from typing import Any

import torch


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
