"""Exact unfusing: peft subtracts a fused LoRA again, which leaves rounding errors behind."""

import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hotplate.weights.tables import note_write


class FuseSnapshot:
    """A host copy of one layer's weights from before its first LoRA was fused.

    The copy is dropped if the weights are edited while fused: the edit must survive unfusing, and
    then only subtracting is right.
    """

    def __init__(self) -> None:
        self._originals: list[torch.Tensor] = []
        self._fused: list[Any] | None = None  # the layer's fingerprint after the latest fusing

    def fuse(self, layer: Any, merge: Callable[[], None]) -> None:
        """Take the snapshot if nothing is fused yet, and run `merge`, which is peft's."""
        if not _fused_names(layer):
            self._originals = [weight.detach().to("cpu", copy=True) for weight in _weights(layer)]
        elif self._fused != _fingerprint(layer):
            self._originals = []
        try:
            merge()
        finally:
            self._originals = self._originals if layer.merged else []
            self._fused = _fingerprint(layer) if self._originals else None

    def restore(self, layer: Any) -> bool:
        """Unfuse by copying the snapshot back. Return False if peft has to subtract instead."""
        originals, self._originals = self._originals, []
        if not (originals and layer.merged and self._fused == _fingerprint(layer)):
            return False
        with torch.no_grad():
            for weight, original in zip(_weights(layer), originals, strict=True):
                weight.copy_(original)
        note_write(layer.get_base_layer())
        layer.merged_adapters.clear()
        return True


def _weights(layer: Any) -> list[torch.Tensor]:
    """Return the weights that fusing writes into: none if quantized, since peft replaces those."""
    weights = list(layer.get_base_layer().parameters(recurse=False))
    return weights if all(type(weight) is nn.Parameter for weight in weights) else []


def _fused_names(layer: Any) -> list[str]:
    """Return the adapters that can be unfused. peft also lists those deleted while fused."""
    return [name for name in layer.merged_adapters if name in getattr(layer, "r", ())]


def _fingerprint(layer: Any) -> list[Any]:
    flat = (weight.detach().cpu().reshape(-1).view(torch.uint8) for weight in _weights(layer))
    return [_fused_names(layer), *(zlib.crc32(data.numpy().data) for data in flat)]
