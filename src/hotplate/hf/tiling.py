"""The last resort for a VAE whose activations exceed the budget. It changes the image."""

from collections.abc import Callable, Iterator
from typing import Any

from hotplate import forks

# The size is fixed, so that an image does not depend on how much memory happened to be free.
_TILE_PIXELS = 512

Form = tuple[str, dict[str, Any]]  # what to tell the user, and the VAE's attributes


def forms(vae: Any, method: str, lacking: Callable[[], int]) -> list[Form]:
    """The ways to run a pass, mildest first. They all give one image, up to rounding.

    `lacking` tells by how much the pass, as `vae` is set up, would exceed the budget, or else
    the device's size. That alone decides on tiles, and never what the device has free.
    """
    exact: list[Form] = [("", {})]
    if method not in ("encode", "decode"):
        return exact
    slicing = {"use_slicing": True} if hasattr(vae, "use_slicing") else {}
    if slicing and not vae.use_slicing:
        exact.append((f"{method}s one image of a batch at a time, to fit in memory", slicing))
    if not hasattr(vae, "use_tiling"):
        return exact

    def lacking_with(settings: dict[str, Any]) -> int:
        with applied(vae, settings):
            return lacking()

    for _, settings in exact:
        if not (least := lacking_with(settings)):
            return exact
    tiles = slicing | _tiles(vae)
    note = f"{method}s in tiles, which changes the image slightly; more memory avoids that"
    return [(note, tiles)] if lacking_with(tiles) < least else exact


def _tiles(vae: Any) -> dict[str, Any]:
    settings: dict[str, Any] = {"use_tiling": True}
    size = getattr(vae, "tile_sample_min_size", None)
    if isinstance(size, int) and size > _TILE_PIXELS:
        latent = vae.tile_latent_min_size * _TILE_PIXELS // size
        settings |= {"tile_sample_min_size": _TILE_PIXELS, "tile_latent_min_size": latent}
    return settings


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
