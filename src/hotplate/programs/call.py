"""One call of a block, described without its data."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from hotplate.programs.arguments import Structure
from hotplate.weights.flatten import Wrapper
from hotplate.weights.layout import dense_strides


class Form(NamedTuple):
    """All that a program assumes about a weight."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class Weights(NamedTuple):
    paths: tuple[str, ...]
    wrappers: tuple[Wrapper | None, ...]
    forms: tuple[Form, ...]


@dataclass(frozen=True)
class BlockCall:
    device: torch.device
    weights: Weights
    structure: Structure
    dtypes: tuple[torch.dtype, ...]
    shapes: tuple[tuple[int, ...], ...]
    feature_map: bool  # the first tensor is laid out channels last
    switches: tuple[Any, ...]

    @property
    def sizes(self) -> list[int]:
        return [size for shape in self.shapes for size in shape]

    def signature(self) -> str:
        """All but the sizes, which guards judge."""
        ranks = [len(shape) for shape in self.shapes]
        parts = (self.weights, self.structure, self.dtypes, ranks, self.feature_map, self.switches)
        return re.sub(r" at 0x[0-9a-f]+>", ">", repr(parts))

    def strides(self, shapes: Any = None) -> list[tuple[int, ...]]:
        return [
            dense_strides(shape, channels_last=self.feature_map and index == 0)
            for index, shape in enumerate(shapes or self.shapes)
        ]
