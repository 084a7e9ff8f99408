"""Giving up an optimization that a model's own code turns out not to work with."""

import enum
from collections.abc import Hashable, Iterable

_REMEMBERED_KINDS = 256


class Fallback(enum.Enum):
    """Each is recognized by a phrase in torch's error, and has a note for the report."""

    LAYOUT = (
        "view size is not compatible",
        "keeps its convolutions' layout, since its code works on views of their output",
    )
    WHOLE = (
        "to be on the same device",
        "moves as a whole, since its code reads weights outside the block that has them",
    )

    def __init__(self, symptom: str, note: str) -> None:
        self.symptom, self.note = symptom, note


def fallbacks_for(error: BaseException) -> frozenset[Fallback]:
    """Return the fallbacks that may cure `error`."""
    return frozenset(each for each in Fallback if each.symptom in str(error))


class Fallbacks:
    """The fallbacks that one model has taken, and the kinds of forward that need no more."""

    def __init__(self) -> None:
        self.taken: frozenset[Fallback] = frozenset()
        self.has_failed = False  # whether a forward needed one and could not be repeated
        self._proven: set[Hashable] = set()

    def take(self, fallbacks: Iterable[Fallback]) -> None:
        """Turn `fallbacks` on. They take effect at the model's next attempt or call."""
        self.taken = self.taken.union(fallbacks)

    def withdraw(self, fallbacks: Iterable[Fallback]) -> None:
        self.taken = self.taken.difference(fallbacks)

    def is_proven(self, kind: Hashable) -> bool:
        return kind in self._proven

    def prove(self, kind: Hashable) -> None:
        """Note that a forward of this kind has run to its end."""
        if len(self._proven) > _REMEMBERED_KINDS:
            self._proven.clear()
        self._proven.add(kind)

    def forget_proofs(self) -> None:
        self._proven.clear()

    def note_failure(self) -> None:
        """Have every kind of forward checked afresh, operation by operation."""
        self.has_failed = True
        self.forget_proofs()
