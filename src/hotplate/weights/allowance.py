"""How large the derived form of each weight of a model may be.

A form such as Winograd's changes rounding. So this depends only on the sizes of the weights and on
a fixed amount of memory, and never on what is free or on what ran before.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import torch

from hotplate.weights.layout import Place

# The largest size of a form in bytes, by the dtype and the shape of the weight.
Allowances = dict[tuple[torch.dtype, tuple[int, ...]], int]

# The largest forms that are planned for, in times a float32 weight: Winograd's of a 3x3 kernel,
# and Strassen's of a matrix.
_KERNEL_GROWTH, _MATRIX_GROWTH = 8, 1.75


class _Kind(NamedTuple):
    """Weights that get the same allowance. They are served in the order of these fields."""

    is_matrix: bool
    nbytes: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def largest_form(self) -> int:
        widening = 2 if self.dtype in (torch.bfloat16, torch.float16) else 1
        return int(self.nbytes * widening * (_MATRIX_GROWTH if self.is_matrix else _KERNEL_GROWTH))


def allowances(places: Iterable[Place], spare: int, replace_weights: bool) -> Allowances:
    """Divide `spare` bytes among the weights at `places`: 3x3 kernels first, and the smallest.

    Layers with few channels see the largest maps, and so save the most time for each byte. Forms
    that `replace_weights` cost only what they add to their size.
    """
    counts = Counter(
        _Kind(place.shape[2:][-2:] != (3, 3), place.nbytes, place.shape, place.dtype)
        for place in places
        if len(place.shape) > 1
    )
    granted, spare = {}, max(0, spare)
    for kind in sorted(counts, key=lambda kind: (kind[:-1], str(kind.dtype))):
        free = kind.nbytes if replace_weights else 0
        each = min(kind.largest_form - free, spare // counts[kind])
        granted[kind.dtype, kind.shape] = free + each
        spare -= counts[kind] * each
    return granted
