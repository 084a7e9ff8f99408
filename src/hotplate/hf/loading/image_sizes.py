"""Making a pipeline draw the size that was asked for. Sizes are (width, height)."""

from typing import Any

import numpy as np

from hotplate.hf.loading.signatures import denoiser_name, takes

USUAL_SIDE = 1024


def size_multiple(pipe: Any) -> int:
    """What a side must be divisible by. FLUX and Qwen-Image round others down without an error."""
    patch = getattr(pipe, "vae_scale_factor", 8) * getattr(pipe, "patch_size", 1)
    processor = getattr(getattr(pipe, "image_processor", None), "config", {})
    return max(patch, processor.get("vae_scale_factor", 1))


def nearest_side(side: int, multiple: int) -> int:
    return max(1, round(side / multiple)) * multiple


def default_size(pipe: Any) -> tuple[int, int]:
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


def size_arguments(pipe: Any, width: int, height: int) -> dict[str, Any]:
    """The size, and what keeps the pipeline from choosing another."""
    arguments: dict[str, Any] = {"width": width, "height": height}
    if takes(pipe, "max_area"):  # Kontext keeps only the aspect ratio, and fills this area
        arguments["max_area"] = width * height
    if takes(pipe, "use_resolution_binning") and not resizes_its_output(pipe):
        arguments["use_resolution_binning"] = False
    return arguments
