"""Remembering what forwards have needed for activations, so that few calls need a fake run.

A fake run's result is also kept in the cache, as `estimates/KEY.json`. The files only save time:
one that cannot be read or written is passed over.
"""

import contextlib
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hotplate import folders
from hotplate.digests import digest
from hotplate.residency.budget import UNLIMITED, Activations

Sizes = tuple[tuple[int, ...], ...]  # for each argument of a call

_MAX_KEYS, _MAX_CALLS = 256, 128
# A call whose arguments are all within these ratios of a known call's is estimated from it.
_SMALLER, _LARGER = 0.6, 1.2
UNKNOWN = Activations(0, UNLIMITED)


def from_peak(peak: int, transient: int = 0) -> int:
    """Return the room for a forward. `transient` is what weights need while they are converted."""
    return peak + peak // 10 + transient


class Estimates:
    """The activations of calls of one kind, which differ only in their sizes."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self.order: list[str] = []  # the groups, by name, as a fake run has used them
        self.predicted: dict[Sizes, int | None] = {}  # None if the fake run did not finish
        self.measured: dict[Sizes, int] = {}  # where that was more, or all that could be known
        self._load()

    def exactly(self, sizes: Sizes) -> Activations | None:
        needed = self.predicted.get(sizes)
        if wanted := self.measured.get(sizes, needed):
            return Activations(needed or 0, wanted)
        return UNKNOWN if sizes in self.predicted else None

    def roughly(self, sizes: Sizes, harmless: int) -> Activations | None:
        """Return a bound from another call: one much like this, or any below `harmless` bytes."""
        bounds = []
        for wanted, shrunk, grown in _compared(sizes, (self.predicted | self.measured).items()):
            bound = int(wanted * grown**2)  # attention without a fused kernel grows with the square
            if bound <= harmless or (shrunk >= _SMALLER and grown <= _LARGER):
                bounds.append(bound)
        return Activations(min(bounds), min(bounds)) if bounds else None

    def at_most(self, sizes: Sizes) -> int | None:
        """Return a bound on what a fake run would find, from a call that is nowhere smaller."""
        known = _compared(sizes, self.predicted.items())
        return min((needed for needed, _, grown in known if grown == 1), default=None)

    def add_predicted(self, sizes: Sizes, needed: int | None, order: list[str]) -> None:
        if needed is not None:
            self._load()  # other processes may have added calls
            self.order = list(dict.fromkeys([*order, *self.order]))
        _put(self.predicted, sizes, needed, _MAX_CALLS)
        if needed is not None:
            self._save()

    def add_measured(self, sizes: Sizes, wanted: int) -> None:
        _put(self.measured, sizes, wanted, _MAX_CALLS)

    def _load(self) -> None:
        if self._file is None:
            return
        with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
            seal, order, calls = json.loads(self._file.read_bytes())
            if seal == digest(self._file.name, json.dumps([order, calls])):
                self.order = self.order or order
                for sizes, needed in calls:
                    _put(self.predicted, tuple(map(tuple, sizes)), needed, _MAX_CALLS)

    def _save(self) -> None:
        if self._file is None:
            return
        content = [self.order, [call for call in self.predicted.items() if call[1] is not None]]
        seal, folder = digest(self._file.name, json.dumps(content)), self._file.parent
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            folders.write_text(self._file, json.dumps([seal, *content]))
            for old in sorted(folder.glob("*.json"), key=lambda f: f.stat().st_mtime)[:-_MAX_KEYS]:
                old.unlink()


def _compared(
    sizes: Sizes, calls: Iterable[tuple[Sizes, int | None]]
) -> Iterator[tuple[int, float, float]]:
    """Yield each call's bytes, and the most that an argument shrinks and grows from it to `sizes`.

    Sides do not make up for one another: a batch of four small images is no large image.
    """
    for other, nbytes in calls:
        if nbytes is not None:
            pairs = zip(sizes, other, strict=True)
            ratios = [[a / b for a, b in zip(*pair, strict=True)] for pair in pairs]
            shrunk = min((math.prod(r for r in each if r < 1) for each in ratios), default=1)
            grown = max((math.prod(r for r in each if r > 1) for each in ratios), default=1)
            yield nbytes, shrunk, grown


def _put(table: dict[Any, Any], key: Any, value: Any, limit: int) -> None:
    table.pop(key, None)
    table[key] = value
    if len(table) > limit:
        del table[next(iter(table))]


_known: dict[str, Estimates] = {}


def of(key: str, cache: Path | None) -> Estimates:
    """Return the estimates under `key`, which all checkpoints of an architecture share.

    With no `cache`, nothing is stored.
    """
    found = _known.get(key) or Estimates(cache and cache / "estimates" / f"{key}.json")
    _put(_known, key, found, _MAX_KEYS)
    return found
