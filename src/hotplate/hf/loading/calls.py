"""Calling a pipeline without knowing its family."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from hotplate.errors import HotplateError, OptionError
from hotplate.hf.loading import guidance, image_sizes
from hotplate.hf.loading.signatures import FRAME_COUNTS, denoiser_name, takes

_FLAGS = {
    "prompt": "--prompt",
    "negative_prompt": "--negative-prompt",
    "generator": "--seed",
    "num_inference_steps": "--steps",
    "height": "--height",
    "width": "--width",
    **dict.fromkeys(FRAME_COUNTS, "--frames"),
    **dict.fromkeys(("guidance_scale", "true_cfg_scale"), "--guidance-scale"),
}
# The fields of an output in which a safety checker names the images that it has blanked.
_VERDICTS = ("nsfw_content_detected", "nsfw_detected", "watermark_detected")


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


def flagged_images(output: Any) -> set[int]:
    """The indices of the images that the pipeline's safety checker has replaced with black."""
    verdicts = (getattr(output, name, None) for name in _VERDICTS)
    return {i for each in verdicts if each is not None for i, is_so in enumerate(each) if is_so}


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
    if "prompt" in parameters and prompt is None:
        raise OptionError(f"{family} needs a prompt; pass --prompt")
    values = {
        "prompt": prompt,
        "negative_prompt": negative_prompt,
        "generator": None if seed is None else torch.Generator().manual_seed(seed),
        "num_inference_steps": steps,
        "height": height,
        "width": width,
        next((name for name in FRAME_COUNTS if name in parameters), FRAME_COUNTS[0]): frames,
        guidance.scale_name(pipe): guidance_scale,
    }
    arguments = {name: value for name, value in values.items() if value is not None}
    for name in arguments:
        if name not in parameters:
            raise OptionError(f"{family} takes no {_FLAGS[name]}; drop it")
    try:
        arguments = guidance.guidance_arguments(pipe, arguments) | _sizes(pipe, width, height)
    except guidance.Ignored as error:
        flag = _FLAGS[error.argument]
        if error.unless == guidance.scale_name(pipe):
            message = f"ignores {flag} without guidance; raise --guidance-scale, or drop it"
        else:
            message = f"is distilled and ignores {flag}; drop it"
        raise OptionError(f"this {family} {message}") from None

    for name, parameter in parameters.items():
        named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if named and parameter.default is parameter.empty and name not in arguments:
            raise HotplateError(
                f"{family} needs {name!r}, which the command line cannot give; "
                "call it from Python after hotplate.accelerate(pipe)"
            )
    return arguments


def _sizes(pipe: Any, width: int | None, height: int | None) -> dict[str, Any]:
    if hasattr(pipe, "vae_scale_factor") and not image_sizes.resizes_its_output(pipe):
        multiple = image_sizes.size_multiple(pipe)
        for flag, side in (("--width", width), ("--height", height)):
            if side is not None and side % multiple:
                raise OptionError(
                    f"{type(pipe).__name__} draws sides that are divisible by {multiple}; "
                    f"pass {flag} {image_sizes.nearest_side(side, multiple)}"
                )
    # Given one side alone, Stable Diffusion ignores it and the others change it.
    needs_both = hasattr(pipe, "unet") or takes(pipe, "max_area", "use_resolution_binning")
    if (width is None) != (height is None) and needs_both and hasattr(pipe, "vae"):
        usual = image_sizes.default_size(pipe)
        width, height = width or usual[0], height or usual[1]
    return image_sizes.size_arguments(pipe, width, height) if width and height else {}
