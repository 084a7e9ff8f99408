"""The layers that can be quantized."""

from dataclasses import dataclass

import torch
from torch import nn

from hotplate.quantize.formats import Scheme
from hotplate.quantize.tensor import QuantizedWeight


@dataclass(frozen=True)
class Layer:
    name: str
    kind: str  # "conv" or "linear"
    block: str
    block_kind: str  # equal for blocks that can share a program
    scheme: Scheme
    float_bytes: int
    quantized_bytes: int

    @property
    def role(self) -> str:
        return self.name.removeprefix(self.block)

    @property
    def saved_bytes(self) -> int:
        return self.float_bytes - self.quantized_bytes


def kind_of(module: nn.Module) -> str | None:
    """None for all but plain layers with a float weight, so nothing is quantized twice."""
    if type(module) not in (nn.Linear, nn.Conv2d) or getattr(module, "groups", 1) != 1:
        return None
    weight = module.weight
    if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.itemsize < 2:
        return None
    return "linear" if type(module) is nn.Linear else "conv"


def quantized_bytes(weight: torch.Tensor, scheme: Scheme) -> int:
    row = QuantizedWeight.of(torch.zeros(1, *weight.shape[1:], dtype=weight.dtype), scheme)
    return len(weight) * (row.codes.nbytes + row.scale.nbytes + row.offset.nbytes)
