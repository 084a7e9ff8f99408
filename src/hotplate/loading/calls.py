"""Calling a pipeline without knowing its family."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from hotplate.errors import HotplateError, OptionError

_FRAME_COUNTS = ("num_frames", "video_length")


def takes(pipe: Any, *names: str) -> bool:
    """Whether a call of `pipe` has a parameter with any of these names."""
    return any(name in inspect.signature(pipe.__call__).parameters for name in names)


def makes_video(pipe: Any) -> bool:
    return takes(pipe, *_FRAME_COUNTS)


def denoiser_name(pipe: Any) -> str:
    for name in ("transformer", "unet"):
        if isinstance(getattr(pipe, name, None), torch.nn.Module):
            return name
    raise HotplateError(f"{type(pipe).__name__} has no transformer or unet; give another --model")


class _FirstStep(Exception):
    """Ends a pipeline's call, and carries the arguments of its first step."""


def run_to_first_step(pipe: Any, arguments: dict[str, Any]) -> tuple[Any, ...]:
    """Call `pipe` until it reaches its denoiser, and return that call's `(args, kwargs)`."""

    def stop(_: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _FirstStep(args, kwargs)

    with getattr(pipe, denoiser_name(pipe)).register_forward_pre_hook(stop, with_kwargs=True):
        try:
            pipe(**arguments)
        except _FirstStep as step:
            return step.args
    raise HotplateError(f"{type(pipe).__name__} never calls its denoiser; give another --model")


@contextlib.contextmanager
def explaining_refusals(pipe: Any) -> Iterator[None]:
    try:
        yield
    except HotplateError:
        raise
    except ValueError as error:  # how pipelines refuse a size or a number of steps
        raise HotplateError(f"{type(pipe).__name__} refused the request: {error}") from error
    except (IndexError, RuntimeError, MemoryError) as error:  # and where they do not check
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise HotplateError(
            f"{type(pipe).__name__} failed ({cause}); check that the model supports this size and "
            "number of steps, or pass --verbose to see where"
        ) from error


def call_arguments(
    pipe: Any,
    *,
    prompt: str | None = None,
    negative_prompt: str | None = None,
    seed: int | None = None,
    steps: int | None = None,
    height: int | None = None,
    width: int | None = None,
    frames: int | None = None,
    guidance_scale: float | None = None,
) -> dict[str, Any]:
    """Return keyword arguments for one call of `pipe`. `None` leaves the pipeline's default.

    What the pipeline would ignore is refused. A seed becomes a generator, which one call uses up.
    """
    family = type(pipe).__name__
    parameters = inspect.signature(pipe.__call__).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    if "prompt" in parameters and prompt is None:
        raise OptionError(f"{family} needs a prompt; pass --prompt")
    if negative_prompt is not None and defaults.get("true_cfg_scale") == 1:
        raise OptionError(f"{family} is distilled and ignores --negative-prompt; drop it")
    if (height is None) != (width is None) and hasattr(pipe, "unet") and hasattr(pipe, "vae"):
        # Stable Diffusion goes back to its default for both when one is missing.
        side = np.broadcast_to(pipe.unet.config.sample_size, 2) * pipe.vae_scale_factor
        height, width = height or int(side[0]), width or int(side[1])
    guidance = "guidance_scale"
    if "true_cfg_scale" in parameters and defaults.get("guidance_scale") is None:
        # Qwen-Image ignores `guidance_scale`, and guides only when it has a negative prompt.
        guidance = "true_cfg_scale"
        if guidance_scale is not None and negative_prompt is None:
            negative_prompt = " "

    generator = None if seed is None else torch.Generator().manual_seed(seed)
    arguments = {}
    for flag, value, names in (
        ("--prompt", prompt, ("prompt",)),
        ("--negative-prompt", negative_prompt, ("negative_prompt",)),
        ("--seed", generator, ("generator",)),
        ("--steps", steps, ("num_inference_steps",)),
        ("--height", height, ("height",)),
        ("--width", width, ("width",)),
        ("--frames", frames, _FRAME_COUNTS),
        ("--guidance-scale", guidance_scale, (guidance,)),
    ):
        if value is None:
            continue
        name = next((name for name in names if name in parameters), None)
        if name is None:
            raise OptionError(f"{family} takes no {flag}; drop it")
        arguments[name] = value

    for name, parameter in parameters.items():
        named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if named and parameter.default is parameter.empty and name not in arguments:
            raise HotplateError(
                f"{family} needs {name!r}, which the command line cannot give; "
                "call it from Python after hotplate.accelerate(pipe)"
            )
    return arguments
