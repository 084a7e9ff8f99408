"""A trained VAE as a lone model, whose step is one decode."""

import json
from pathlib import Path
from typing import Any

import torch

from hotplate.bench.settings import Settings
from hotplate.errors import HotplateError, OptionError, summary
from hotplate.hf_private import CLASS_NAME

_SIDE = 512
_FRAMES = 9  # video VAEs take one more than a multiple of 4 or 8


def is_autoencoder(model: str) -> bool:
    """Whether a folder or a Hub id holds a VAE and no pipeline."""
    from huggingface_hub import hf_hub_download

    try:
        folder = Path(model).expanduser()
        file = folder / "config.json" if folder.exists() else hf_hub_download(model, "config.json")
        return "Autoencoder" in json.loads(Path(file).read_text())[CLASS_NAME]
    except Exception:  # loading it as something else says what is wrong
        return False


def load(settings: Settings) -> torch.nn.Module:
    import diffusers

    try:
        return diffusers.AutoModel.from_pretrained(
            settings.source, dtype=settings.dtype, variant=settings.variant
        )
    except (OSError, ValueError) as error:
        raise HotplateError(
            f"cannot load {settings.model}: {summary(error)}; check that its files are complete, "
            "and whether it needs a --variant"
        ) from error


def latents(vae: Any, settings: Settings) -> torch.Tensor:
    """Noise in the shape that encoding a picture gives. Encoding on the meta device is free."""
    height, width = settings.height or _SIDE, settings.width or _SIDE
    is_video = any(isinstance(layer, torch.nn.Conv3d) for layer in vae.modules())
    sizes = (_FRAMES, height, width) if is_video else (height, width)
    with torch.device("meta"):
        pixels = torch.empty(settings.batch or 1, vae.config.get("in_channels", 3), *sizes)
        try:
            encoded = type(vae).from_config(vae.config).encode(pixels, return_dict=False)[0]
        except RuntimeError as error:
            raise OptionError(
                f"{settings.model} cannot encode {height}x{width}: {summary(error)}; "
                "give another --height and --width"
            ) from error
    shape = (encoded if isinstance(encoded, torch.Tensor) else encoded.mode()).shape
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(settings.dtype)
