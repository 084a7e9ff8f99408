"""`unfuse_lora` gives the weights back bit for bit, where peft's subtraction leaves rounding."""

import zlib
from typing import Any

import torch
from torch import nn

from hotplate.quantize.stored import require_floats
from hotplate.runtime import bundled, hooks
from hotplate.runtime.hooks import Patch, call_method
from hotplate.weights.tables import note_write


class _Unfused(Patch):
    """Stands in for `unmerge`, and holds the weights for as long as the adapter's layer lives."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer, "unmerge", _unmerge)
        self.originals: list[torch.Tensor] = []
        self.fused: list[Any] | None = None


def install(layer: nn.Module) -> None:
    if not isinstance(vars(layer).get("unmerge"), _Unfused) and hasattr(type(layer), "merge"):
        hooks.install(layer, _Unfused(layer))
        hooks.install(layer, Patch(layer, "merge", _merge))


def _weights(layer: Any) -> list[torch.Tensor]:
    """Nothing for a quantized layer, whose weight peft replaces."""
    weights = list(layer.get_base_layer().parameters(recurse=False))
    return weights if all(type(weight) is nn.Parameter for weight in weights) else []


def _fused_names(layer: Any) -> list[str]:
    """peft still lists a fused adapter that was deleted, which stays in the weights for good."""
    return [name for name in layer.merged_adapters if name in getattr(layer, "r", ())]


def _condition(layer: Any) -> list[Any]:
    flat = (weight.detach().cpu().reshape(-1).view(torch.uint8) for weight in _weights(layer))
    return [_fused_names(layer), *(zlib.crc32(data.numpy().data) for data in flat)]


def _merge(layer: Any, *args: Any, **kwargs: Any) -> None:
    bundled.check_fusing(layer, "fusing")
    require_floats(layer, "fusing a LoRA")
    kept = vars(layer)["unmerge"]
    if not _fused_names(layer):
        kept.originals = [weight.detach().to("cpu", copy=True) for weight in _weights(layer)]
    elif kept.fused != _condition(layer):
        kept.originals = []
    try:
        call_method("merge", layer, *args, **kwargs)
    finally:
        kept.originals = kept.originals if layer.merged else []
        kept.fused = _condition(layer) if kept.originals else None


def _unmerge(layer: Any) -> None:
    if layer.merged:
        bundled.check_fusing(layer, "unfusing")
        require_floats(layer, "unfusing a LoRA")
    kept = vars(layer)["unmerge"]
    originals, kept.originals = kept.originals, []
    # An edit since fusing must survive, and then only subtracting is right.
    if not (originals and layer.merged and kept.fused == _condition(layer)):
        return call_method("unmerge", layer)
    with torch.no_grad():
        for weight, original in zip(_weights(layer), originals, strict=True):
            weight.copy_(original)
    note_write(layer.get_base_layer())
    layer.merged_adapters.clear()
    return None
