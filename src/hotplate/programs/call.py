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


class WeightSignature(NamedTuple):
    """A block's weights: where each sits, its tensor subclass, and the plain tensors inside."""

    paths: tuple[str, ...]
    wrappers: tuple[Wrapper | None, ...]
    forms: tuple[Form, ...]


@dataclass(frozen=True)
class BlockCall:
    """All that a trace needs to know of a call. A fake run gives the same as a real one."""

    device: torch.device
    weights: WeightSignature
    structure: Structure
    dtypes: tuple[torch.dtype, ...]
    shapes: tuple[tuple[int, ...], ...]
    feature_map: bool  # the first tensor is laid out channels last
    switches: tuple[Any, ...]  # process-wide settings that choose kernels or precision

    @property
    def sizes(self) -> list[int]:
        """The sizes of all tensors in one list, which guards call `n`."""
        return [size for shape in self.shapes for size in shape]

    def signature(self) -> str:
        """Describe all but the sizes, which are left to guards. It is equal in every process."""
        ranks = [len(shape) for shape in self.shapes]
        parts = (self.weights, self.structure, self.dtypes, ranks, self.feature_map, self.switches)
        return re.sub(r" at 0x[0-9a-f]+>", ">", repr(parts))

    def strides(self) -> list[tuple[int, ...]]:
        """Return the strides with which a program expects each tensor."""
        return [
            dense_strides(shape, channels_last=self.feature_map and index == 0)
            for index, shape in enumerate(self.shapes)
        ]
