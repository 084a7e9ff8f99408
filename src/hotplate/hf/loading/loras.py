"""Loading a LoRA into every denoiser, and keeping a bundle's own LoRAs on beside it."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from hotplate.errors import named


def load_lora(pipe: Any, source: str, adapter: str, **options: Any) -> list[str]:
    """Load a LoRA as diffusers does, and also into Wan 2.2's second transformer.

    Returns a sentence about the weights that diffusers has left out, if there are any.
    """
    pipe.load_lora_weights(source, adapter_name=adapter, **options)
    if getattr(pipe, "transformer_2", None) is not None:
        try:
            pipe.load_lora_weights(source, adapter, load_into_transformer_2=True, **options)
        except BaseException:
            pipe.delete_adapters(adapter)
            raise
    if dropped := _dropped_keys(pipe, source, options):
        return [f"diffusers cannot load {named(dropped)}, so the LoRA runs without that part"]
    return []


@torch.enable_grad()
def _dropped_keys(pipe: Any, source: str, options: dict[str, Any]) -> list[str]:
    """The nonzero weights that diffusers' converters filter out, such as FLUX's for T5.

    They also rename, split and scale what they keep, so autograd's graph traces each to its key.
    """
    from diffusers.loaders.lora_base import _fetch_state_dict

    # DoRA's scales are loaded apart from the rest.
    tensors = {k: v for k, v in _fetch_state_dict(source, options).items() if "dora_" not in k}
    # A down factor does nothing without its up factor, and an alpha is read as a number.
    changes = [k for k in tensors if not re.search(r"lora[_.](down|A)|alpha", k)]
    nodes = {}
    for key in changes:
        if tensors[key].is_floating_point():
            tensors[key] = tensors[key].detach().requires_grad_().clone()
            nodes[key] = tensors[key].grad_fn
    config = {"unet_config": pipe.unet.config} if hasattr(pipe, "unet") else {}
    parsed = pipe.lora_state_dict(dict(tensors), **config)
    kept = parsed[0] if isinstance(parsed, tuple) else parsed
    reached, waiting = set(), [tensor.grad_fn for tensor in kept.values()]
    while waiting:
        if (node := waiting.pop()) is not None and node not in reached:
            reached.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [key for key, node in nodes.items() if node not in reached and tensors[key].bool().any()]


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
