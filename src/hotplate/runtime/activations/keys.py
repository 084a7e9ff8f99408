"""All that an estimate of activations depends on, as a key and the sizes of a call."""

import functools
import math
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from diffusers import ConfigMixin
from torch import nn

from hotplate.digests import digest
from hotplate.hf import conventions, tiling
from hotplate.programs.state import State
from hotplate.programs.target import target
from hotplate.residency.executor import Executor
from hotplate.runtime.activations.estimates import Sizes
from hotplate.step_cache import skips
from hotplate.torch_private import is_observed, numerics, tree_leaves
from hotplate.weights.flatten import flatten

# These tell where a checkpoint came from, or whether it has run. The last holds some of them.
_PROVENANCE = {"name_or_path", "_name_or_path", "_commit_hash", "transformers_version"}
_PROVENANCE |= {"_original_object_hash", "_output_capturing_hooks_installed", "_internal_dict"}
_MAX_VARIANTS = 8


class Fingerprint:
    """A model's code, attributes and forms of weights. Equal in every process that has the same."""

    def __init__(self) -> None:
        self._state: weakref.ref[State] | None = None
        self._marks: Any = None
        self._code = self._weights = ""
        self._variants: set[str] = set()

    @property
    def is_complete(self) -> bool:
        """Attributes that keep changing are left out, or each call would need a fake run."""
        return len(self._variants) <= _MAX_VARIANTS

    def of(self, root: nn.Module, state: State, executor: Executor) -> tuple[str, str]:
        if self._state is None or self._state() is not state:
            if self.is_complete:
                self._code = digest(state.code, list(_attributes(root, state)))
                self._variants.add(self._code)
            if not self.is_complete:
                self._code = state.code
            self._state = weakref.ref(state)
        marks = executor.layout, [(id(u), u.revision, u.branch_bytes) for u in executor.groups]
        if marks != self._marks:
            forms = [
                (group.name, group.places, [flatten(tensor, []) for tensor in group.stand_ins()])
                for group in executor.groups
            ]
            self._weights, self._marks = digest(forms, executor.layout), marks
        return self._code, self._weights


def _attributes(root: nn.Module, state: State) -> Iterator[Any]:
    # Tiles are switched on after the state is read, so each call names them itself.
    tiles = {f"/:{name}" for name, _ in tiling.settings_of(root)}
    for path, value in sorted(state.values.items()):
        if path.rpartition(":")[2] not in _PROVENANCE and path not in tiles:
            yield path, value
    for module in root.modules():
        if isinstance(module, ConfigMixin):
            config = vars(module).get("_internal_dict", {})
            yield sorted((k, repr(v)) for k, v in config.items() if not k.startswith("_"))


def of_call(device: torch.device, args: Any, kwargs: Any) -> tuple[Any, Sizes]:
    """What must be equal in calls that are compared, and what may be larger or smaller."""
    kinds: list[Any] = [_own_code(), target(device), numerics(device.type), conventions.switches()]
    kinds.append(is_observed())  # then no fake run is made, which must not hold for later calls
    sizes = []
    for name, value in (*enumerate(args), *kwargs.items()):
        for leaf in () if name == skips.KEYWORD else tree_leaves(value):
            kind, shape = _described(leaf)
            kinds.append((name, kind))
            sizes.append(tuple(max(1, side) for side in shape))
    return kinds, tuple(sizes)


def _described(leaf: Any) -> tuple[Any, tuple[int, ...]]:
    if isinstance(leaf, torch.Tensor):
        return (leaf.dtype, leaf.ndim), leaf.shape
    if isinstance(leaf, bool | str | torch.dtype):
        return leaf, ()
    # It may be a size. If it is a timestep, the first one bounds the others.
    if isinstance(leaf, int | float) and math.isfinite(leaf):
        return "number", (math.ceil(abs(leaf)),)
    return type(leaf).__qualname__, ()


@functools.cache
def _own_code() -> str:
    folder = Path(__file__).parent
    return digest(
        [f.read_bytes() for f in (folder.parent / "fake_run.py", *sorted(folder.glob("*.py")))]
    )
