"""Loading a LoRA into every denoiser, and keeping a bundle's own LoRAs on beside it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from hotplate import hf_private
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
    """Return the nonzero weights that diffusers' converters filter out, such as FLUX's for T5.

    They also rename, split and scale what they keep, so autograd's graph traces each to its key.
    """
    tensors = hf_private.fetch_lora_state_dict(source, options)
    tensors = {k: v for k, v in tensors.items() if "dora_" not in k}  # those are loaded apart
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


def is_control_lora(pipe: Any, file: Path) -> bool:
    """Whether loading this LoRA would change the model itself.

    FLUX's loader overwrites norms and widens the input layer, and no switch turns that off.
    """
    norms = getattr(pipe, hf_private.CONTROL_LORA_NORMS, None)
    if norms is None:
        return False
    try:
        tensors = pipe.lora_state_dict(str(file.parent), weight_name=file.name)
    except Exception:  # loading it will say what is wrong
        return False
    layer = pipe.transformer.x_embedder
    down, up = (tensors.get(f"transformer.x_embedder.lora_{factor}.weight") for factor in "AB")
    return (
        any(norm in key for key in tensors for norm in norms)
        or (down is not None and down.shape[1:] > (layer.in_features,))
        or (up is not None and up.shape[:1] > (layer.out_features,))
    )


class LoraSelector:
    """Chooses a pipeline's active LoRAs, and keeps on those that were active at its creation.

    Those are a bundle's own, and part of its model.
    """

    def __init__(self, pipe: Any) -> None:
        models = (m for m in pipe.components.values() if isinstance(m, torch.nn.Module))
        layers: Iterator[Any] = (x for m in models for x in m.modules() if hasattr(x, "base_layer"))
        self._pipe = pipe
        self._own = {x: list(x.active_adapters) for x in layers if not x.disable_adapters}

    def select(self, scales: Mapping[str, Any]) -> None:
        """Activate exactly these adapters, beside the pipeline's own."""
        if scales:
            self._pipe.enable_lora()
            self._pipe.set_adapters(list(scales), list(scales.values()))
        elif any(self._pipe.get_list_adapters().values()):
            self._pipe.disable_lora()
        for layer, own in self._own.items():  # diffusers has switched them off, but kept the scales
            others = [] if layer.disable_adapters else layer.active_adapters
            layer.set_adapter(list(dict.fromkeys([*own, *others])))
            layer.enable_adapters(True)
