"""Keeping Python's garbage collector out of work that it would slow or harm."""

import contextlib
import gc
from collections.abc import Iterator

from hotplate import forks


@forks.contextmanager
def paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """Searching what imports create for garbage, again and again, is a quarter of their time."""
    with paused():
        try:
            yield
        finally:
            if not gc.get_freeze_count():  # this makes it all old, without a search
                gc.freeze()
                gc.unfreeze()
