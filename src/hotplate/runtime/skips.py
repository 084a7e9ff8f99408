"""Running a forward that skips a set of modules, and reuses what the deepest of them last gave.

This is the mechanism behind DeepCache. Which modules to skip, and when, is up to a step cache.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hotplate.programs import arguments
from hotplate.weights.layout import dense_strides

# A keyword argument that the model never sees. As an argument, the skip set is part of a graph's
# key, and the recorded feature is one of the graph's inputs.
KEYWORD = "_hotplate_branch"

# The deepest module's output, and the structure and shapes of all skipped outputs as JSON.
Recorded = tuple[torch.Tensor, str]


class SkipSet(NamedTuple):
    """The modules that a shallow forward skips, by name."""

    skipped: tuple[str, ...]
    deepest: tuple[str, ...]  # of these, the last to run gives the feature that is reused


def run_skipping(
    run: Callable[[Any, Any], Any],
    args: Any,
    kwargs: dict[str, Any],
    skip_set: SkipSet,
    recorded: Recorded | None,
) -> tuple[Any, Recorded]:
    """Run one forward, and return its output and what later ones can reuse.

    Without `recorded` the forward is a full one, which records. With it, `skip_set` is skipped.
    """
    output, fresh = run(args, kwargs | {KEYWORD: (*skip_set, recorded)})
    return output, recorded or fresh


class Skips:
    """The skip set of one forward. Block hooks ask it to stand in for the modules in `names`."""

    def __init__(
        self, skipped: tuple[str, ...], deepest: tuple[str, ...], recorded: Recorded | None
    ) -> None:
        self.names, self._deepest = frozenset(skipped), deepest
        self.is_shallow = recorded is not None
        self._feature: Any = recorded[0] if recorded else None
        self._forms = json.loads(recorded[1]) if recorded else {}

    @property
    def recorded(self) -> Recorded | None:
        """What a full forward has recorded. None after a shallow one."""
        return None if self.is_shallow else (self._feature, json.dumps(self._forms))

    def record(self, name: str, output: Any) -> None:
        """Note what one of the modules gave in a full forward."""
        tensors: list[torch.Tensor] = []
        self._forms[name] = arguments.flatten(output, tensors), [t.shape for t in tensors]
        if name in self._deepest:
            self._feature = tensors[0].clone()  # FreeU and T2I-Adapters write into it

    def stand_in(self, name: str) -> Any:
        """Return an output for a module that a shallow forward skips.

        Only the feature is ever read, but the model's own code adds and joins the others.
        """
        structure, shapes = self._forms[name]
        feature = self._feature
        if name == next(reversed(self._forms)):
            return arguments.unflatten(structure, [feature.clone()])
        is_channels_last = feature.stride(1) == 1
        blanks = [feature.new_empty_strided(s, dense_strides(s, is_channels_last)) for s in shapes]
        return arguments.unflatten(structure, blanks)
