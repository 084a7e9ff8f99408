"""The ways to multiply a strip of rows by a weight that was prepared for it.

In float they call oneDNN's 1x1 convolution, with a pixel for each row. It beats oneDNN's own matmul
and MKL's, and its groups are a batch of matmuls.
"""

import functools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from hotplate.programs.convolution.direct import NO_EPILOGUE, UNPADDED
from hotplate.torch_private import onednn, pack_int8, packed_int8_matmul

# Beyond about 2048 channels in a group, oneDNN's AVX2 convolution falls to a third of its speed.
_MOST_CHANNELS = 1536
_LANES = 16

# Strassen's seven products. Each row holds the signs of a matrix's quarters, in reading order: of
# the rows and of the weight in a product's factors, and of that product in the result.
_OF_ROWS, _OF_WEIGHT, _IN_RESULT = zip(
    ((1, 0, 0, 1), (1, 0, 0, 1), (1, 0, 0, 1)),
    ((0, 0, 1, 1), (1, 0, 0, 0), (0, 0, 1, -1)),
    ((1, 0, 0, 0), (0, 0, 1, -1), (0, 1, 0, 1)),
    ((0, 0, 0, 1), (-1, 1, 0, 0), (1, 0, 1, 0)),
    ((1, 1, 0, 0), (0, 0, 0, 1), (-1, 1, 0, 0)),
    ((-1, 0, 1, 0), (1, 0, 1, 0), (0, 0, 0, 1)),
    ((0, 1, 0, -1), (0, 1, 0, 1), (1, 0, 0, 0)),
    strict=True,
)


@dataclass(frozen=True)
class Matmul(ABC):
    """One algorithm, for weights of one shape."""

    outputs: int
    inputs: int

    pairs_rows: ClassVar[bool] = False  # whether a row's result is computed with its neighbour's

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The size of a prepared weight."""

    @property
    @abstractmethod
    def row_bytes(self) -> int:
        """What one row adds to the largest temporary."""

    @abstractmethod
    def prepare(self, weight: torch.Tensor, rows: int) -> torch.Tensor:
        """Return `weight` in oneDNN's layout for strips of so many rows."""

    @abstractmethod
    def multiply(self, x: torch.Tensor, prepared: torch.Tensor, bias: Any) -> torch.Tensor:
        """Return the layer's output for contiguous rows, in a new float32 tensor."""


class DirectMatmul(Matmul):
    """The ordinary product. Long rows are cut into groups, whose products are summed."""

    @property
    def nbytes(self) -> int:
        return 4 * self.outputs * self.inputs

    @property
    def row_bytes(self) -> int:
        return 4 * self.outputs * _groups(self.inputs)

    def prepare(self, weight: torch.Tensor, rows: int) -> torch.Tensor:
        grouped = weight.unflatten(1, (_groups(self.inputs), -1)).transpose(0, 1)
        return _pack(grouped.to(torch.float32, memory_format=torch.contiguous_format), rows)

    def multiply(self, x: torch.Tensor, prepared: torch.Tensor, bias: Any) -> torch.Tensor:
        if (groups := _groups(self.inputs)) == 1:
            return _convolve(x, prepared, bias, 1)
        products = _convolve(x, prepared, None, groups).view(-1, self.outputs)
        return _biased(_signed_sums(products, ((1,) * groups,)), bias)


class StrassenMatmul(Matmul):
    """One level of Strassen's algorithm: 7/8 of the multiplications, on 7/4 of the weight.

    The rows are halved into even and odd ones, and each group of columns in its middle. So every
    sum takes its terms from one short stretch of memory.
    """

    pairs_rows = True

    @staticmethod
    def can_split(outputs: int, inputs: int) -> bool:
        return outputs % (2 * _LANES) == inputs % (2 * _LANES) == 0

    @property
    def nbytes(self) -> int:
        return 7 * self.outputs * self.inputs

    @property
    def row_bytes(self) -> int:
        return 7 * max(self.outputs * _groups(self.inputs // 2), self.inputs)

    def prepare(self, weight: torch.Tensor, rows: int) -> torch.Tensor:
        halves = weight.float().reshape(2, self.outputs // 2, _groups(self.inputs // 2), 2, -1)
        quarters = halves.permute(0, 3, 2, 1, 4)  # the first two dimensions choose one
        factors = halves.new_empty(quarters.shape[2], 7, *quarters.shape[3:])
        for factor, signs in zip(factors.unbind(1), _OF_WEIGHT, strict=True):
            terms = sorted(((sign, at) for at, sign in enumerate(signs) if sign), reverse=True)
            first, *second = (quarters[divmod(at, 2)] for _, at in terms)
            if second:
                torch.add(first, second[0], alpha=terms[1][0], out=factor)
            else:
                factor.copy_(first)
        return _pack(factors.flatten(0, 1), rows // 2)

    def multiply(self, x: torch.Tensor, prepared: torch.Tensor, bias: Any) -> torch.Tensor:
        groups = _groups(self.inputs // 2)
        into_factors, into_result = _strassen_signs(groups)
        terms = _signed_sums(x.view(len(x) * groups * 2, -1), into_factors)
        terms = _convolve(terms.view(len(x) // 2, -1), prepared, None, 7 * groups)
        result = _signed_sums(terms.view(-1, self.outputs // 2), into_result)
        return _biased(result.view(len(x), self.outputs), bias)


class IntegerMatmul(Matmul):
    """The product of int8 weights and rows of codes from 0 to 127.

    Without VNNI a processor adds pairs of products in 16 bits, which larger codes would saturate.
    """

    @property
    def nbytes(self) -> int:
        return self.outputs * self.inputs

    @property
    def row_bytes(self) -> int:
        return 4 * self.outputs

    def prepare(self, weight: torch.Tensor, rows: int) -> torch.Tensor:
        return pack_int8(weight.contiguous(), rows)

    def multiply(self, x: torch.Tensor, prepared: torch.Tensor, bias: Any) -> torch.Tensor:
        return _biased(packed_int8_matmul(x.view(torch.uint8), prepared), bias)


@functools.cache
def _groups(channels: int) -> int:
    fewest = math.ceil(channels / _MOST_CHANNELS)
    return next((n for n in range(fewest, 2 * fewest) if channels % (n * _LANES) == 0), 1)


def _pack(matrices: torch.Tensor, rows: int) -> torch.Tensor:
    groups, _, channels = matrices.shape
    kernels = matrices.reshape(-1, channels, 1, 1)
    return onednn.pack_convolution(kernels, *UNPADDED, groups, [1, groups * channels, 1, rows])


def _convolve(x: torch.Tensor, packed: torch.Tensor, bias: Any, groups: int) -> torch.Tensor:
    convolution: Any = onednn.convolution
    image = x.view(1, 1, *x.shape).permute(0, 3, 1, 2)
    result = convolution(image, packed, bias, *UNPADDED, groups, *NO_EPILOGUE)
    return result.permute(0, 2, 3, 1).reshape(len(x), -1)


def _biased(result: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return result if bias is None else result.add_(bias)


_Signs = tuple[tuple[int, ...], ...]


@functools.cache
def _strassen_signs(groups: int) -> tuple[_Signs, _Signs]:
    """The sums that take a pair of rows to its factors, and its products to a pair of results."""
    into_factors = tuple(
        tuple(
            signs[2 * row + half] * (each == group)
            for row in range(2)
            for each in range(groups)
            for half in range(2)
        )
        for group in range(groups)
        for signs in _OF_ROWS
    )
    return into_factors, tuple(signs * groups for signs in zip(*_IN_RESULT, strict=True))


def _signed_sums(table: torch.Tensor, signs: _Signs) -> torch.Tensor:
    """Multiply each run of `table`'s rows by the small matrix `signs`.

    An embedding bag is exactly that, in one pass of vectorised code that needs no build.
    """
    indices, offsets, weights = _bags(signs, len(table) // len(signs[0]))
    return F.embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights)


@functools.lru_cache(maxsize=64)
def _bags(signs: _Signs, runs: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    matrix = torch.tensor(signs, dtype=torch.float32, device="cpu")
    starts = torch.arange(runs, device="cpu")[:, None] * matrix.shape[1]
    counts = matrix.count_nonzero(1).repeat(runs)
    indices = (starts + matrix.nonzero()[:, 1]).flatten()
    return indices, counts.cumsum(0) - counts, matrix[matrix != 0].repeat(runs)
