"""A limit on the memory that the uploads of all open requests hold together."""

import contextlib
from collections.abc import Callable, Iterator

from hotplate.serve.errors import ApiError
from hotplate.sizes import format_bytes


class Allowance:
    """For one event loop, so it needs no lock."""

    def __init__(self, limit: int) -> None:
        self._limit, self._held = limit, 0

    @contextlib.contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Give a function that grows one request's share to so many bytes, or refuses it."""
        own = 0

        def grow_to(nbytes: int) -> None:
            nonlocal own
            if nbytes <= own:
                return
            others = self._held - own
            # Alone it is let in, or no retry could ever succeed. Other limits bound one request.
            if others and others + nbytes > self._limit:
                message = (
                    "waiting uploads fill the server's limits.uploads of "
                    f"{format_bytes(self._limit)}; try again shortly"
                )
                raise ApiError(429, message, code="uploads_full")
            self._held, own = others + nbytes, nbytes

        try:
            yield grow_to
        finally:
            self._held -= own
