"""Making a pipeline draw the size that was asked for. Sizes are (width, height)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hotplate.hf.calling.pipelines import denoiser_name, takes

USUAL_SIDE = 1024


def size_multiple(pipe: Any) -> int:
    """Return what a side must be divisible by. FLUX and Qwen-Image silently round others down."""
    patch = getattr(pipe, "vae_scale_factor", 8) * getattr(pipe, "patch_size", 1)
    processor = getattr(getattr(pipe, "image_processor", None), "config", {})
    return max(patch, processor.get("vae_scale_factor", 1))


def default_size(pipe: Any) -> tuple[int, int]:
    """Return the size that the pipeline draws if it is given none."""
    denoiser = getattr(pipe, denoiser_name(pipe))
    latent = getattr(pipe, "default_sample_size", None) or denoiser.config.get("sample_size")
    if latent is None or not hasattr(pipe, "vae_scale_factor"):
        return USUAL_SIDE, USUAL_SIDE
    height, width = np.broadcast_to(latent, 2) * pipe.vae_scale_factor
    return int(width), int(height)


def resizes_its_output(pipe: Any) -> bool:
    """Whether it works at its trained size and then scales to any other, as PixArt and Sana do."""
    processor = getattr(pipe, "image_processor", None) or getattr(pipe, "video_processor", None)
    return takes(pipe, "use_resolution_binning") and hasattr(processor, "resize_and_crop_tensor")


def size_arguments(pipe: Any, sides: Mapping[str, int]) -> dict[str, Any]:
    """Return `sides`, by name, with the arguments that keep the pipeline from choosing others."""
    # Given one side alone, Stable Diffusion ignores it and the others change it.
    needs_both = hasattr(pipe, "unet") or takes(pipe, "max_area", "use_resolution_binning")
    arguments: dict[str, Any] = dict(sides)
    if len(sides) == 1 and needs_both and hasattr(pipe, "vae"):
        arguments = dict(zip(("width", "height"), default_size(pipe), strict=True)) | arguments
    if len(arguments) < 2:
        return arguments
    if takes(pipe, "max_area"):  # Kontext keeps only the aspect ratio, and fills this area
        arguments["max_area"] = arguments["width"] * arguments["height"]
    if takes(pipe, "use_resolution_binning") and not resizes_its_output(pipe):
        arguments["use_resolution_binning"] = False
    return arguments
