"""All that a call's activations depend on besides the model, as a key and a list of sizes."""

import functools
import math
from pathlib import Path
from typing import Any

import torch

from hotplate.digests import digest
from hotplate.programs.target import target
from hotplate.runtime.activations.estimates import Sizes
from hotplate.runtime.invocation import Invocation
from hotplate.runtime.library import ModelLibrary
from hotplate.step_cache import skips
from hotplate.torch_private import is_observed, numerics, tree_leaves


def of_call(
    invocation: Invocation, device: torch.device, library: ModelLibrary
) -> tuple[Any, Sizes]:
    """Return what must be equal in calls that are compared, and what may be larger or smaller."""
    kinds: list[Any] = [_own_code(), target(device), numerics(device.type), library.switches()]
    kinds += [invocation.name, invocation.method, library.tile_settings(invocation.module)]
    kinds.append(is_observed())  # then no fake run is made, which must not hold for later calls
    sizes = []
    for name, value in (*enumerate(invocation.args), *invocation.kwargs.items()):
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
    beside = (folder.parent / name for name in ("fake_run.py", "fingerprint.py"))
    return digest([file.read_bytes() for file in (*beside, *sorted(folder.glob("*.py")))])
