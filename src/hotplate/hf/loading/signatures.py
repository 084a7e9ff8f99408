"""What a pipeline of any family takes and holds."""

import inspect
from typing import Any

import torch

from hotplate.errors import HotplateError

FRAME_COUNTS = ("num_frames", "video_length")


def defaults_of(pipe: Any) -> dict[str, Any]:
    """Each parameter of a call of `pipe`, with its default."""
    parameters = inspect.signature(pipe.__call__).parameters
    return {name: parameter.default for name, parameter in parameters.items()}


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
