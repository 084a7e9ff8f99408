"""The list of step caches, and choosing one for a denoiser from the user's options."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from hotplate.errors import OptionError
from hotplate.options import OPTIONS, Options
from hotplate.step_cache import deep_cache, taylor_seer
from hotplate.step_cache.protocol import StepCache

# A denoiser gets the first that accepts it, so specific ones come before general ones.
STEP_CACHES: list[type[StepCache]] = [
    deep_cache.DeepCache,
    taylor_seer.TaylorSeer,
]


def create(model: nn.Module, options: Options) -> StepCache | None:
    """Return a new step cache for `model`, or None if `options` ask for none."""
    caches = (kind.create(model, options) for kind in STEP_CACHES)
    return next((cache for cache in caches if cache is not None), None)


def _switches() -> dict[str, Any]:
    """Return the options that turn a step cache on, each with the value at which it is off."""
    return {kind.option_names[0]: OPTIONS[kind.option_names[0]].default for kind in STEP_CACHES}


def switched_off(options: Options) -> Options:
    """Return `options` with no step cache on, as for a lone model, which has no steps."""
    return options.updated(**_switches())


def check(options: Options, denoisers: Sequence[nn.Module]) -> None:
    """Raise `OptionError` unless the options fit a pipeline with these denoisers."""
    for name, default in _switches().items():
        if not denoisers and getattr(options, name) != default:
            raise OptionError(
                f"{name} needs a pipeline with a unet or a transformer, since it must know "
                "where an image begins; accelerate the pipeline, or drop it"
            )
    for model in denoisers:
        create(model, options)


def options_of_call(
    options: Options, denoisers: Sequence[nn.Module], call: Callable[..., Any], kwargs: Any
) -> Options:
    """Move step cache options out of a pipeline call's `kwargs`, and return the call's options.

    SD and SDXL would silently ignore them. One that `call` itself declares is left to it.
    """
    given = {name for kind in STEP_CACHES for name in kind.option_names if name in kwargs}
    if not (ours := [name for name in given if name not in inspect.signature(call).parameters]):
        return options
    options = options.updated(**{name: kwargs.pop(name) for name in sorted(ours)})
    check(options, denoisers)
    return options
