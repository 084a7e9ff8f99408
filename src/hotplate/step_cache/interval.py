"""`cache_interval`: reusing a denoiser's work from one step in the next, within one call."""

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from diffusers.hooks.hooks import StateManager
from diffusers.hooks.taylorseer_cache import (
    TaylorSeerCacheConfig,
    TaylorSeerCacheHook,
    TaylorSeerState,
)
from torch import nn

from hotplate import forks
from hotplate.errors import OptionError
from hotplate.hf import conventions
from hotplate.options import Options
from hotplate.step_cache import deep_cache
from hotplate.torch_private import tensors_in, tree_flatten, tree_leaves, tree_unflatten

if TYPE_CHECKING:
    from hotplate.runtime.runner import ModelRunner

_OPTIONS = ("cache_interval", "cache_layer_id", "cache_block_id")

Run = Callable[[Any, Any], Any]


def check(options: Options, models: Mapping[str, nn.Module]) -> None:
    denoisers = [model for name, model in models.items() if conventions.is_denoiser(name)]
    has_branch = (options.cache_layer_id, options.cache_block_id) != (0, 0)
    if options.cache_interval == 1 and not has_branch:
        return
    if not denoisers and options.cache_interval > 1:
        raise OptionError(
            "cache_interval needs a pipeline with a unet or a transformer, since it must know "
            "where an image begins; accelerate the pipeline, or drop it"
        )
    for model in denoisers:
        if deep_cache.is_unet(model):
            deep_cache.cut_of(model, options.cache_layer_id, options.cache_block_id)
        elif has_branch:
            raise OptionError(
                f"cache_layer_id and cache_block_id choose a branch of a UNet, and "
                f"{type(model).__name__} is none; drop them"
            )


def options_of_call(
    options: Options, models: Mapping[str, nn.Module], call: Callable[..., Any], kwargs: Any
) -> Options:
    """Take our options out of a call's `kwargs`. SD and SDXL would silently ignore them."""
    given = [name for name in _OPTIONS if name in kwargs]
    if not (ours := [name for name in given if name not in inspect.signature(call).parameters]):
        return options
    options = options.updated(**{name: kwargs.pop(name) for name in ours})
    check(options, models)
    return options


@forks.contextmanager
def during_call(options: Options, components: Mapping[str, "ModelRunner"]) -> Iterator[None]:
    denoisers = [each for name, each in components.items() if conventions.is_denoiser(name)]
    outer = [component.reuse for component in denoisers]
    try:
        for component in denoisers:
            # A cache that the user has chosen stands.
            is_on = options.cache_interval > 1 and not conventions.has_step_cache(component.root)
            component.reuse = Reuse(component, options) if is_on else None
            note = component.reuse.note if component.reuse else ""
            component.notices.note("reuse", note, warn=False)
        yield
    finally:
        for component, earlier in zip(denoisers, outer, strict=True):
            component.reuse = earlier


class Reuse:
    """A pipeline may call its denoiser several times in a step, as for guidance. Each such turn
    reuses only the same turn of earlier steps, and only while its inputs keep their sizes.
    """

    def __init__(self, component: "ModelRunner", options: Options) -> None:
        self.thread = threading.get_ident()
        root, self._interval = component.root, options.cache_interval
        self._signature = inspect.signature(type(root).forward)
        self._notices = component.notices
        self._cut: deep_cache.Cut | None = None
        how = "forecasts its output with TaylorSeer"
        if deep_cache.is_unet(root):
            self._cut = deep_cache.cut_of(root, options.cache_layer_id, options.cache_block_id)
            how = "reuses its deep features (DeepCache)"
        self.note = f"{how} between full passes, one in {self._interval}, which changes the image"
        self._turns: dict[int, tuple[Any, _DeepCache | _Forecast]] = {}
        self._turn, self._timestep = 0, None

    def __call__(self, run: Run, args: Any, kwargs: Any) -> Any:
        given = self._signature.bind(None, *args, **kwargs).arguments
        # A wrapper's signature may say nothing. UNets are given their timestep by position.
        given |= kwargs | ({"t": args[1]} if self._cut and len(args) > 1 else {})
        timestep = next((given[name] for name in ("timestep", "t") if name in given), None)
        if timestep is None:
            self._notices.note("reuse", "reuses nothing between steps: it is given no timestep")
            return run(args, kwargs)
        self._turn = self._turn + 1 if _is_same(timestep, self._timestep) else 0
        self._timestep = timestep
        sizes = [tensor.shape for tensor in tensors_in((args, kwargs))]
        if self._turn not in self._turns or self._turns[self._turn][0] != sizes:
            cache = (
                _DeepCache(self._interval, self._cut) if self._cut else _Forecast(self._interval)
            )
            self._turns[self._turn] = sizes, cache
        return self._turns[self._turn][1](run, args, kwargs)


def _is_same(timestep: Any, earlier: Any) -> bool:
    if not torch.is_tensor(timestep) or not torch.is_tensor(earlier):
        return type(timestep) is type(earlier) and timestep == earlier
    # Views of the scheduler's table tell by their place, without waiting for the device.
    if timestep.untyped_storage().data_ptr() == earlier.untyped_storage().data_ptr():
        return timestep.storage_offset() == earlier.storage_offset()
    return bool(timestep.max() == earlier.max())


class _DeepCache:
    def __init__(self, interval: int, cut: deep_cache.Cut) -> None:
        self._interval, self._passes = interval, 0
        self._names = tuple(sorted(cut.skipped)), tuple(sorted(cut.deepest))
        self._recorded: Any = None

    def __call__(self, run: Run, args: Any, kwargs: Any) -> Any:
        if self._passes % self._interval == 0:
            self._recorded = None
        output, recorded = run(args, kwargs | {deep_cache.KEYWORD: (*self._names, self._recorded)})
        self._recorded, self._passes = self._recorded or recorded, self._passes + 1
        return output


class _Forecast:
    """diffusers' TaylorSeer in its lite form, which forecasts the last projection alone.

    The model only reshapes that, so its hook goes around the whole pass here and is never
    installed: a forecast step touches no block, and the model stays as it was.
    """

    def __init__(self, interval: int) -> None:
        states = StateManager(TaylorSeerState, init_kwargs={"taylor_factors_dtype": torch.float32})
        warm_up = TaylorSeerCacheConfig.disable_cache_before_step
        self._hook = TaylorSeerCacheHook(interval, warm_up, torch.float32, states)

    def __call__(self, run: Run, args: Any, kwargs: Any) -> Any:
        def full_pass() -> tuple[torch.Tensor, ...]:
            self._leaves, self._structure = tree_flatten(run(args, kwargs))
            return tuple(leaf for leaf in self._leaves if torch.is_tensor(leaf))

        self._hook.fn_ref = SimpleNamespace(original_forward=full_pass)
        try:
            tensors = iter(tree_leaves(self._hook.new_forward(None)))
        finally:
            self._hook.fn_ref = None
        # The hook keeps these, and a pipeline may write into what it gets.
        leaves = [next(tensors).clone() if torch.is_tensor(x) else x for x in self._leaves]
        return tree_unflatten(leaves, self._structure)
