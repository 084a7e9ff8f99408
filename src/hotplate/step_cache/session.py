"""Routing a denoiser's calls to step caches, for the length of one pipeline call."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hotplate import hf_private
from hotplate.options import Options
from hotplate.step_cache import deep_cache, registry
from hotplate.step_cache.protocol import Forward, Step, StepCache
from hotplate.torch_private import tensors_in


def start(
    model: nn.Module, options: Options, scheduler: Any, warn: Callable[[str], None]
) -> "StepCacheSession | None":
    """Return the session for one pipeline call, or None if `model` is to run every step in full.

    A cache of diffusers' own that the user has enabled takes precedence.
    """
    if hf_private.has_step_cache(model) or (cache := registry.create(model, options)) is None:
        return None
    return StepCacheSession(model, options, scheduler, cache.note, warn)


@dataclass
class _GuidanceBranch:
    """The step cache of one branch of classifier-free guidance."""

    cache: StepCache
    sizes: list[torch.Size]  # of the inputs that the cache has seen
    calls: int = 0


class StepCacheSession:
    """Gives each guidance branch a step cache of its own.

    A pipeline may call its denoiser several times at one timestep. The nth call reuses only the
    nth calls of earlier steps, and starts over when its inputs change size.
    """

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        scheduler: Any,
        note: str,
        warn: Callable[[str], None],
    ) -> None:
        self.note = note
        self._model, self._options, self._scheduler, self._warn = model, options, scheduler, warn
        self._positional = list(inspect.signature(type(model).forward).parameters)[1:]
        self._is_unet = deep_cache.is_unet(model)
        self._branches: dict[int, _GuidanceBranch] = {}
        self._position, self._timestep = 0, None

    def __call__(self, forward: Forward, args: Any, kwargs: Any) -> Any:
        """Return the denoiser's output for one call. `forward(args, kwargs)` computes it."""
        timestep = self._timestep_in(args, kwargs)
        if timestep is None:
            self._warn("reuses nothing between steps: it is given no timestep")
            return forward(args, kwargs)
        self._position = self._position + 1 if _is_same(timestep, self._timestep) else 0
        self._timestep = timestep
        sizes = [tensor.shape for tensor in tensors_in((args, kwargs))]
        branch = self._branches.get(self._position)
        if branch is None or branch.sizes != sizes:
            cache = registry.create(self._model, self._options)
            assert cache is not None
            branch = self._branches[self._position] = _GuidanceBranch(cache, sizes)
        output = branch.cache(Step(branch.calls, timestep, self._scheduler, args, kwargs, forward))
        branch.calls += 1
        return output

    def _timestep_in(self, args: Any, kwargs: Any) -> Any:
        given = dict(zip(self._positional, args, strict=False)) | kwargs
        # A wrapper's signature may name nothing. Pipelines pass a UNet's timestep by position.
        if self._is_unet and len(args) > 1:
            given["t"] = args[1]
        return given.get("timestep", given.get("t"))


def _is_same(timestep: Any, earlier: Any) -> bool:
    if not torch.is_tensor(timestep) or not torch.is_tensor(earlier):
        return type(timestep) is type(earlier) and timestep == earlier
    # Views of the scheduler's table are compared by offset, which does not wait for the device.
    if timestep.untyped_storage().data_ptr() == earlier.untyped_storage().data_ptr():
        return timestep.storage_offset() == earlier.storage_offset()
    return bool(timestep.max() == earlier.max())
