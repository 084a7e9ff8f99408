"""Refusing to save something, with an error that says where in the pipeline it is."""

import contextlib
from collections.abc import Iterator

from hotplate.errors import BundleError


class Unsavable(BundleError):
    """Describes what a bundle cannot hold. An enclosing `naming` adds where it is."""


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Turn an `Unsavable` into a `BundleError` that names `place` and gives the remedy."""
    try:
        yield
    except Unsavable as error:
        raise BundleError(
            f"a bundle cannot hold {place}: it is or has {error}; "
            "remove that before saving, and add it again after hotplate.load"
        ) from None


def join(*names: str) -> str:
    """Return a dotted path of the names that are not empty."""
    return ".".join(filter(None, names))
