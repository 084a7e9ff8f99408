"""Pauses Python's garbage collector during work that it would slow down or break."""

import contextlib
import gc
from collections.abc import Iterator

from hotplate import forks


@forks.contextmanager
def paused() -> Iterator[None]:
    """Turn automatic collection off inside the block."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Pause collection, and then move all objects to the oldest generation.

    This is for imports, which spend a quarter of their time on collections that find nothing.
    """
    with paused():
        try:
            yield
        finally:
            if not gc.get_freeze_count():  # or `unfreeze` would undo the user's own `freeze`
                gc.freeze()
                gc.unfreeze()
