"""Running a pipeline's call: stopping it, following its steps, and reading what comes out."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hotplate.errors import HotplateError, summary
from hotplate.hf.calling.pipelines import defaults_of, denoiser_name

# The fields of an output in which a safety checker names the images that it has blanked.
_SAFETY_FIELDS = ("nsfw_content_detected", "nsfw_detected", "watermark_detected")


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
    """Turn the errors with which a pipeline rejects its arguments into a `HotplateError`."""
    try:
        yield
    except HotplateError:
        raise
    except ValueError as error:  # how pipelines refuse a size or a number of steps
        raise HotplateError(f"{type(pipe).__name__} refused the request: {error}") from error
    except (IndexError, RuntimeError, MemoryError) as error:  # and where they do not check
        raise HotplateError(
            f"{type(pipe).__name__} failed ({summary(error)}); check that the model supports this "
            "size and number of steps, or pass --verbose to see where"
        ) from error


def flagged_images(output: Any) -> set[int]:
    """Return the indices of the images that the safety checker has replaced with black."""
    flags = (getattr(output, name, None) for name in _SAFETY_FIELDS)
    return {i for each in flags if each is not None for i, is_so in enumerate(each) if is_so}


def step_callback(
    pipe: Any, arguments: Mapping[str, Any], on_step: Callable[[float], None]
) -> dict[str, Any]:
    """Return the argument that makes `pipe` call `on_step` with the share of its steps done."""
    defaults = defaults_of(pipe)
    steps = arguments.get("num_inference_steps") or defaults.get("num_inference_steps") or 1

    def callback(step: int, *_: Any) -> None:
        on_step((step + 1) / (getattr(pipe, "num_timesteps", None) or steps))

    def on_step_end(_: Any, step: int, timestep: Any, tensors: Any) -> Any:
        callback(step)
        return tensors

    if "callback_on_step_end" in defaults:
        return {"callback_on_step_end": on_step_end}
    return {"callback": callback} if "callback" in defaults else {}


def to_uint8(images: torch.Tensor) -> NDArray[np.uint8]:
    """Convert images of `output_type="pt"` to an array of (count, height, width, channels)."""
    levels = (images.float().clamp(0, 1) * 255).round().to(torch.uint8)
    return levels.permute(0, 2, 3, 1).contiguous().cpu().numpy()
