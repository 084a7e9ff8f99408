"""Keep the terminal for hotplate's own messages."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from hotplate.errors import HotplateWarning


@contextlib.contextmanager
def plain_messages(*, show_libraries: bool) -> Iterator[None]:
    """Print each `HotplateWarning` as one line, and hide other warnings unless asked."""
    from tqdm import tqdm

    show_in_full = warnings.showwarning

    # A filter would not do: libraries put their own in front of it when they are imported.
    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, HotplateWarning):
            tqdm.write(f"hotplate: warning: {' '.join(str(message).split())}", file=sys.stderr)
        elif show_libraries:
            show_in_full(message, category, *where, **more)

    disabled = logging.root.manager.disable
    with warnings.catch_warnings():
        warnings.showwarning = show
        if not show_libraries:
            logging.disable(logging.WARNING)
        try:
            yield
        finally:
            logging.disable(disabled)
