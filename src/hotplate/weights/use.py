"""Ranks weight groups by how often they were copied to a device lately, to decide who gets RAM."""

import itertools
import math

_HALF_LIFE = 20_000  # copies of any block: about ten images of a model that streams
# Displacing another group costs a write to a file, so it takes three times that group's count.
_LEAD = math.log2(3)
# A denoiser will be copied again soon, so one copy of it outranks two of a text encoder.
_IN_EVERY_STEP = math.log2(8)

_clock = itertools.count()


class Use:
    """An exponentially decaying count of copies.

    Instead of decaying old counts it weighs new ones more, so `rank` holds a logarithm.
    """

    def __init__(self, in_every_step: bool = False) -> None:
        self._weight = _IN_EVERY_STEP if in_every_step else 0.0
        self.rank = -math.inf

    def count(self) -> None:
        low, high = sorted((self.rank, next(_clock) / _HALF_LIFE + self._weight))
        self.rank = high + math.log2(1 + 2 ** (low - high))

    def clear(self) -> None:
        self.rank = -math.inf

    def outranks(self, other: "Use") -> bool:
        return self.rank > other.rank + _LEAD
