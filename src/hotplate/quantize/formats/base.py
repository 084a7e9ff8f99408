"""What a weight format implements. docs/internals/weight-formats.md has a whole example."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import torch

Parts = Mapping[str, torch.Tensor]
# The extra part of a format that `uses_input_range`. Bundles store it under this name.
INPUT_RANGE = "typical"


class ConvGeometry(NamedTuple):
    """The shape of a 2-D convolution. Each field holds a height and a width."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]


class Format(ABC):
    """Stores a weight matrix as a few plain tensors, its parts, and computes with them.

    Everything else sees only the parts, which is why a format works with programs, streaming,
    LoRAs and bundles. A matrix has one row for each output. A convolution's columns run over
    the kernel's height, its width, and then the input channels.

    `dequantize`, `linear` and `conv2d` are traced into programs, so they must be made of torch
    operations and must not read a tensor's values in Python.
    """

    # The names of the parts. Bundles store them, so they must never change.
    parts: ClassVar[tuple[str, ...]]
    # The relative error of a model's output that the default quality level allows.
    error_bound: ClassVar[float]
    # Whether `linear` also gets the part INPUT_RANGE: the median maximum of an input row, or 0.
    uses_input_range: ClassVar[bool] = False

    @abstractmethod
    def quantize(self, matrix: torch.Tensor) -> Parts:
        """Round a float matrix to parts, each with one entry along dimension 0 for each row.

        A large matrix is rounded a few rows at a time, so rows must not depend on one another.
        """

    @abstractmethod
    def dequantize(self, parts: Parts, shape: tuple[int, int]) -> torch.Tensor:
        """Return the matrix of `shape` that `parts` stand for, in any float dtype."""

    def check_float_fallback(self, device: torch.device) -> None:  # noqa: B027
        """Raise an `OptionError` if this format is pointless on a device that lacks its matmul."""

    # A format with a matmul kernel overrides the rest. Without one it is dequantized in each call.

    def has_fast_matmul(self, device: torch.device) -> bool:
        """Whether `device` has a matmul in this format that is faster than one in float."""
        return False

    def matmul_suits(self, shape: torch.Size, device: torch.device) -> bool:
        """Whether that matmul should run a linear or a convolution with a weight of `shape`."""
        return False

    def linear(self, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None) -> torch.Tensor:
        raise NotImplementedError

    def reduces_range(self, device: torch.device) -> bool:
        """Whether `device` needs `reduced_range_linear`, for a matmul that would saturate."""
        return False

    def reduced_range_linear(
        self, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None
    ) -> torch.Tensor:
        raise NotImplementedError

    def conv2d(
        self, x: torch.Tensor, parts: Parts, bias: torch.Tensor | None, geometry: ConvGeometry
    ) -> torch.Tensor:
        raise NotImplementedError
