"""Slicing and tiling a VAE whose activations do not fit. Tiles change the image, so come last."""

from collections.abc import Callable, Sequence
from typing import Any

from hotplate.runtime.library import Variant

# The size is fixed, so that an image does not depend on how much memory happened to be free.
_TILE_PIXELS = 512
_AS_IT_IS = (Variant(),)


def variants(vae: Any, method: str, excess: Callable[[], int]) -> Sequence[Variant]:
    """Return the ways to run `method`, mildest first. They all give one image, up to rounding.

    `excess` tells by how much the forward, as `vae` is set up, would exceed the budget, or else
    the device's size. That alone decides on tiles, and never what the device has free.
    """
    if method not in ("encode", "decode"):
        return _AS_IT_IS
    exact = list(_AS_IT_IS)
    slicing = {"use_slicing": True} if hasattr(vae, "use_slicing") else {}
    if slicing and not vae.use_slicing:
        exact.append(
            Variant(f"{method}s one image of a batch at a time, to fit in memory", slicing)
        )
    if not hasattr(vae, "use_tiling"):
        return exact

    def excess_of(variant: Variant) -> int:
        with variant.applied_to(vae):
            return excess()

    for variant in exact:
        if not (least := excess_of(variant)):
            return exact
    note = f"{method}s in tiles, which changes the image slightly; more memory avoids that"
    tiled = Variant(note, slicing | _tiles(vae))
    return [tiled] if excess_of(tiled) < least else exact


def _tiles(vae: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {"use_tiling": True}
    size = getattr(vae, "tile_sample_min_size", None)
    if isinstance(size, int) and size > _TILE_PIXELS:
        latent = vae.tile_latent_min_size * _TILE_PIXELS // size
        settings |= {"tile_sample_min_size": _TILE_PIXELS, "tile_latent_min_size": latent}
    return settings


def settings_of(vae: Any) -> tuple[Any, ...]:
    """Return all that decides how much of an image is worked on at once."""
    return tuple((k, v) for k, v in vars(vae).items() if k.startswith(("use_", "tile_")))
