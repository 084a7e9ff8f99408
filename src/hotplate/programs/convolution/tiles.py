"""Winograd's minimal filtering along one side of an image, for kernels of three taps.

`size` outputs take `size + 2` multiplications: kernel and input are evaluated as polynomials at
that many points, multiplied there, and interpolated (Lavin and Gray, "Fast Algorithms for
Convolutional Neural Networks", 2016). The points are 0, pairs of opposite sign, and infinity.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from numpy.polynomial.polynomial import polyfromroots

Terms = Sequence[torch.Tensor]


@dataclass(frozen=True)
class Tile:
    """One of the algorithms. Its transforms take and return one tensor for each term.

    In an image that was doubled by repeating its pixels, the input is always zero at the point -1.
    So a tile that `doubles` reads the small image, and has a point less.
    """

    pairs: tuple[float, ...]  # the positive points, 1 first
    doubles: bool = False

    @property
    def size(self) -> int:
        """The outputs."""
        return 2 * len(self.pairs)

    @property
    def step(self) -> int:
        """The inputs from one tile to the next."""
        return self.size // 2 if self.doubles else self.size

    @property
    def window(self) -> int:
        """The inputs that one tile reads."""
        return self.step + 2

    @property
    def points(self) -> int:
        """The multiplications."""
        return len(self._finite) + 1

    def __str__(self) -> str:
        return f"{'doubled-' * self.doubles}{self.size}x{self.size}"

    def transform_input(self, inputs: Terms) -> list[torch.Tensor]:
        if self.doubles:  # a window begins with the second copy of a pixel
            inputs = [inputs[(index + 1) // 2] for index in range(self.size + 2)]
        values = {}
        for point in (0, *self.pairs, math.inf):
            weights = self._vanishing_but_at(point)
            even, odd = (_sum(weights[parity::2], inputs[parity::2]) for parity in (0, 1))
            if point in self.pairs:
                values[point], values[-point] = even + odd, even - odd
            else:
                values[point] = even if point == 0 else odd
        return [values[point] for point in (*self._finite, math.inf)]

    def transform_output(self, products: Terms) -> list[torch.Tensor]:
        at = dict(zip(self._finite, products, strict=False))
        sums = [at[p] + at[-p] if -p in at else at[p] for p in self.pairs]
        differences = [at[p] - at[-p] if -p in at else at[p] for p in self.pairs]
        outputs = [
            _sum([point**power for point in self.pairs], differences if power % 2 else sums)
            for power in range(self.size)
        ]
        return [outputs[0] + at[0], *outputs[1:-1], outputs[-1] + products[-1]]

    @functools.cached_property
    def kernel_matrix(self) -> torch.Tensor:
        """What takes a kernel's nine taps to the points of a square tile."""
        rows = []
        for point in self._finite:
            scale = math.prod(point - other for other in self._all_finite if other != point)
            rows.append([point**power / scale for power in range(3)])
        side = torch.tensor([*rows, [0, 0, 1]], dtype=torch.float64, device="cpu")
        return torch.kron(side, side).float()

    @property
    def _all_finite(self) -> list[float]:
        return [0, *(sign * point for point in self.pairs for sign in (1, -1))]

    @property
    def _finite(self) -> list[float]:
        return [point for point in self._all_finite if not (self.doubles and point == -1)]

    def _vanishing_but_at(self, point: float) -> list[float]:
        """The coefficients of the polynomial whose roots are all other finite points."""
        return polyfromroots([each for each in self._all_finite if each != point]).tolist()


# Powers of two keep the input and output transforms' own constants exact.
TILES = Tile((1, 2)), Tile((1, 2, 0.5)), Tile((1, 2, 0.5), doubles=True)


def _sum(weights: Sequence[float], terms: Terms) -> torch.Tensor:
    scaled = [t if w == 1 else w * t for w, t in zip(weights, terms, strict=False) if w]
    return sum(scaled[1:], scaled[0]) if scaled else torch.zeros_like(terms[0])
