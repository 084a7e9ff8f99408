"""The last resort for a VAE whose activations do not fit. It changes the image slightly."""

from collections.abc import Iterator
from typing import Any

from hotplate import forks

# The size is fixed, so that an image does not depend on how much memory happened to be free.
_TILE_PIXELS = 512


def remedies(vae: Any, method: str) -> list[tuple[str, dict[str, Any]]]:
    """Settings to try, mildest first, each with what to tell the user."""
    if method not in ("encode", "decode"):
        return []
    found: list[tuple[str, dict[str, Any]]] = []
    slicing: dict[str, Any] = {"use_slicing": True} if hasattr(vae, "use_slicing") else {}
    if slicing and not vae.use_slicing:
        found.append((f"{method}s one image of a batch at a time, to fit in memory", slicing))
    if hasattr(vae, "use_tiling"):
        tiling: dict[str, Any] = slicing | {"use_tiling": True}
        size = getattr(vae, "tile_sample_min_size", None)
        if isinstance(size, int) and size > _TILE_PIXELS:
            latent = vae.tile_latent_min_size * _TILE_PIXELS // size
            tiling |= {"tile_sample_min_size": _TILE_PIXELS, "tile_latent_min_size": latent}
        note = f"{method}s in tiles, which changes the image slightly; more memory avoids that"
        found.append((note, tiling))
    return found


def settings_of(vae: Any) -> tuple[Any, ...]:
    """All that decides how much of an image is worked on at once."""
    return tuple((k, v) for k, v in vars(vae).items() if k.startswith(("use_", "tile_")))


@forks.contextmanager
def applied(vae: Any, settings: dict[str, Any]) -> Iterator[None]:
    saved = {name: getattr(vae, name) for name in settings}
    try:
        vars(vae).update(settings)
        yield
    finally:
        vars(vae).update(saved)
