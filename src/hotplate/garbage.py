"""Keeping Python's garbage collector out of a quick start."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Searching what imports create for garbage, again and again, is a quarter of their time."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if not gc.get_freeze_count():  # this makes it all old, without a search
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
