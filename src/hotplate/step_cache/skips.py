"""Skipping some of a model's modules in a forward pass, and reusing what they gave earlier.

This is all that the runtime knows of step caches. The request travels as a keyword argument that
the model never sees, so captured graphs are keyed by it and take the reused feature as an input.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from hotplate.programs import arguments
from hotplate.weights.layout import dense_strides

KEYWORD = "_hotplate_skips"

# The feature to reuse, and as JSON the structure and shapes of each skipped module's output.
Recording = tuple[torch.Tensor, str]


class SkipSet(NamedTuple):
    """Modules that run one after another, of which the model needs only the last one's output."""

    modules: tuple[str, ...]  # by their names in the model
    last: tuple[str, ...]  # those that may be the last to run, which returns one tensor


def request(skip_set: SkipSet, recording: Recording | None) -> dict[str, Any]:
    """Return the keyword argument for a pass that skips, or without `recording` records."""
    return {KEYWORD: (*skip_set, recording)}


def read(kwargs: Mapping[str, Any]) -> "Skips | None":
    """Return fresh state for the pass that `kwargs` request, if they request one."""
    return Skips(*given) if (given := kwargs.get(KEYWORD)) else None


class Skips:
    """The state of one forward pass that either records a skip set or skips it."""

    def __init__(
        self, modules: tuple[str, ...], last: tuple[str, ...], recording: Recording | None
    ) -> None:
        self.modules, self._last = frozenset(modules), last
        self.is_skipping = recording is not None
        self._feature: Any = recording[0] if recording else None
        self._recorded_forms = recording[1] if recording else ""
        self._forms: dict[str, Any] = {}

    def record(self, name: str, output: Any) -> None:
        """Note the output of one of `modules`, in a pass that does not skip them."""
        tensors: list[torch.Tensor] = []
        self._forms[name] = arguments.flatten(output, tensors), [t.shape for t in tensors]
        if name in self._last:
            self._feature = tensors[0].clone()  # FreeU and T2I-Adapters write into it

    def attach(self, output: Any) -> Any:
        """Return the result of the pass: the model's output, paired with a new recording."""
        return output if self.is_skipping else (output, (self._feature, json.dumps(self._forms)))

    def placeholder(self, name: str) -> Any:
        """Return the feature for the last module, and uninitialized tensors for the others.

        No result depends on those, but the model's own code still adds and concatenates them.
        """
        self._forms = self._forms or json.loads(self._recorded_forms)
        structure, shapes = self._forms[name]
        feature = self._feature
        if name == next(reversed(self._forms)):
            return arguments.unflatten(structure, [feature.clone()])
        channels_last = feature.stride(1) == 1
        blanks = [feature.new_empty_strided(s, dense_strides(s, channels_last)) for s in shapes]
        return arguments.unflatten(structure, blanks)
