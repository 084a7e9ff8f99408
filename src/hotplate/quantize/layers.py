"""Finds the layers of a model that can be quantized."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from hotplate.digests import digest
from hotplate.quantize.formats import Scheme, get_format
from hotplate.weights.aliases import memory_of
from hotplate.weights.base_layers import base_modules
from hotplate.weights.tables import Slot


@dataclass(frozen=True)
class QuantizableLayer:
    """What choosing layers needs to know about one linear or convolution."""

    name: str
    kind: str  # "conv" or "linear"
    block: str
    block_kind: str  # equal for blocks that can share a program
    scheme: Scheme
    float_bytes: int
    quantized_bytes: int

    @property
    def role(self) -> str:
        """Its name within its block."""
        return self.name.removeprefix(self.block)

    @property
    def saved_bytes(self) -> int:
        return self.float_bytes - self.quantized_bytes


def quantizable(
    blocks: Mapping[str, nn.Module], slots: Mapping[str, Sequence[Slot]]
) -> Iterator[tuple[str, str, nn.Module]]:
    """Yield the block's name, the name and the module of each layer that can be quantized.

    `slots` holds all the model's weights, by group. They tell which are tied, and so stay in float.
    """
    uses = Counter(memory_of(table[name]) for group in slots.values() for table, name in group)
    for block, block_module in blocks.items():
        for name, module in base_modules(block_module, block):
            if kind_of(module) and uses[memory_of(module.get_parameter("weight"))] == 1:
                yield block, name, module


def kind_of(module: nn.Module) -> str | None:
    """Return "linear" or "conv" for a plain layer with a float weight, and otherwise None."""
    if type(module) not in (nn.Linear, nn.Conv2d) or getattr(module, "groups", 1) != 1:
        return None
    weight = module.weight
    if type(weight) is not nn.Parameter or not weight.is_floating_point() or weight.itemsize < 2:
        return None
    return "linear" if type(module) is nn.Linear else "conv"


def block_kind(block: nn.Module) -> str:
    """A digest of a block's structure, which is equal for blocks that can share a program."""
    shapes = [
        (name, type(module).__name__, [p.shape for p in module.parameters(recurse=False)])
        for name, module in base_modules(block, "")
    ]
    return digest(shapes)


def quantized_bytes(weight: torch.Tensor, format: str) -> int:
    """The size of `weight` in `format`, found by quantizing one row of zeros."""
    row = get_format(format).quantize(torch.zeros(1, weight.shape[1:].numel(), dtype=weight.dtype))
    return len(weight) * sum(part.nbytes for part in row.values())


def is_cast_layerwise(weights: Iterable[torch.Tensor]) -> bool:
    """Whether a model uses layerwise casting. It is then in 8 bits already, and needs its hooks."""
    return any(
        type(w) is nn.Parameter and w.is_floating_point() and w.itemsize == 1 for w in weights
    )
