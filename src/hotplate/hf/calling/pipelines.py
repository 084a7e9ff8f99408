"""What a pipeline of any family takes and holds, and which tasks it can do."""

import contextlib
import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from hotplate.errors import HotplateError

FRAME_COUNTS = ("num_frames", "video_length")
BATCH_SIZES = ("num_videos_per_prompt", "num_images_per_prompt", "batch_size")
REQUIRED = inspect.Parameter.empty


class Task(enum.StrEnum):
    """What a pipeline makes an image from."""

    TEXT_TO_IMAGE = "text to image"
    IMAGE_TO_IMAGE = "image to image"
    INPAINTING = "inpainting"


_AUTO_PIPELINES = {
    Task.IMAGE_TO_IMAGE: "AutoPipelineForImage2Image",
    Task.INPAINTING: "AutoPipelineForInpainting",
}


def defaults_of(pipe: Any) -> dict[str, Any]:
    """Return each named parameter of a call of `pipe`, with its default or `REQUIRED`."""
    return dict(_defaults(type(pipe).__call__))


@functools.lru_cache(maxsize=64)  # one request asks a dozen times, and a signature is slow to read
def _defaults(call: Callable[..., Any]) -> dict[str, Any]:
    _, *parameters = inspect.signature(call).parameters.values()
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return {parameter.name: parameter.default for parameter in named}


def takes(pipe: Any, *names: str) -> bool:
    """Whether a call of `pipe` has a parameter with any of these names."""
    return not defaults_of(pipe).keys().isdisjoint(names)


def makes_video(pipe: Any) -> bool:
    return takes(pipe, *FRAME_COUNTS)


def denoiser_name(pipe: Any) -> str:
    for name in ("transformer", "unet"):
        if isinstance(getattr(pipe, name, None), torch.nn.Module):
            return name
    raise HotplateError(f"{type(pipe).__name__} has no transformer or unet; give another --model")


def task_pipelines(pipe: Any, accelerate: Callable[[Any], Any]) -> dict[Task, Any]:
    """Return a pipeline for each task that this model can do, with `pipe` itself first.

    The others share its components, and are passed through `accelerate`. None shows a progress bar.
    """
    import diffusers

    if takes(pipe, "mask_image"):  # its denoiser may take the mask as input
        found = {Task.INPAINTING: pipe}
    else:
        found = {Task.IMAGE_TO_IMAGE if takes(pipe, "strength") else Task.TEXT_TO_IMAGE: pipe}
        for task in [task for task in _AUTO_PIPELINES if task not in found]:
            with contextlib.suppress(ValueError):  # diffusers has no such pipeline for the family
                # Unlike `DiffusionPipeline.from_pipe`, these leave the modules' dtypes alone.
                found[task] = getattr(diffusers, _AUTO_PIPELINES[task]).from_pipe(pipe)
    for each in found.values():
        each.set_progress_bar_config(disable=True)
        if each is not pipe:
            accelerate(each)
    return found
