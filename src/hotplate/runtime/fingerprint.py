"""Identifying a model by all that its activations depend on, whichever checkpoint it holds."""

import weakref
from typing import Any

from torch import nn

from hotplate.digests import digest
from hotplate.programs.state import State
from hotplate.residency.executor import Executor
from hotplate.runtime.library import ModelLibrary
from hotplate.weights.flatten import flatten

_MAX_VARIANTS = 8


class Fingerprint:
    """A digest of a model's code, attributes and forms of weights, the same in every process."""

    def __init__(self, library: ModelLibrary) -> None:
        self._library = library
        self._state: weakref.ref[State] | None = None
        self._marks: Any = None
        self._code = self._weights = ""
        self._variants: set[str] = set()

    @property
    def is_complete(self) -> bool:
        """Whether it covers attributes. If they keep changing, each call would need a fake run."""
        return len(self._variants) <= _MAX_VARIANTS

    def of(self, model: nn.Module, state: State, executor: Executor) -> tuple[str, str]:
        if self._state is None or self._state() is not state:
            if self.is_complete:
                self._code = digest(state.code, list(self._library.describe(model, state.values)))
                self._variants.add(self._code)
            if not self.is_complete:
                self._code = state.code
            self._state = weakref.ref(state)
        marks = executor.layout, [(id(g), g.revision, g.branch_bytes) for g in executor.groups]
        if marks != self._marks:
            forms = [
                (group.name, group.places, [flatten(tensor, []) for tensor in group.stand_ins()])
                for group in executor.groups
            ]
            self._weights, self._marks = digest(forms, executor.layout), marks
        return self._code, self._weights
