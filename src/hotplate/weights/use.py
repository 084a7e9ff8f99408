"""How much some weights have been copied to a device lately, which ranks their claims to RAM."""

import itertools
import math

import numpy as np

_HALF_LIFE = 20_000  # copies of any block: about ten images of a model that streams
# Taking another's place costs a write to a file, so near equals leave each other alone.
_LEAD = math.log2(3)
# One copy of a model that runs in every step foretells more, and outranks a text encoder's two.
_IN_EVERY_STEP = math.log2(8)

_clock = itertools.count()


class Use:
    """A count that fades. Later copies weigh more instead, so only its logarithm is kept."""

    def __init__(self, in_every_step: bool = False) -> None:
        self._weight = _IN_EVERY_STEP if in_every_step else 0.0
        self.rank = -math.inf

    def count(self) -> None:
        self.rank = float(np.logaddexp2(self.rank, next(_clock) / _HALF_LIFE + self._weight))

    def clear(self) -> None:
        self.rank = -math.inf

    def outranks(self, other: "Use") -> bool:
        return self.rank > other.rank + _LEAD
