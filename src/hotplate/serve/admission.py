"""Admission control: which requests are let in, and how much memory their uploads may hold."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import Any, Protocol

import prometheus_client as prometheus
from fastapi import Request, Response
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hotplate.serve import bodies
from hotplate.serve.config import Config
from hotplate.serve.errors import ApiError
from hotplate.serve.metrics import SECONDS
from hotplate.serve.request import ImageRequest, checked_request
from hotplate.sizes import format_bytes

_CLIENT_LEFT = 499  # nginx's status for it


class ImageBackend(Protocol):
    """What draws the images: one process's engine, or Ray's replicas."""

    def require_ready(self) -> None:
        """Raise an `ApiError` if a request could not be taken now."""

    async def generate(self, request: ImageRequest) -> dict[str, Any]: ...

    async def metrics(self) -> Iterable[prometheus.Metric]: ...


class UploadBudget:
    """Limits the memory that the uploads of all open requests hold together.

    It is used from one event loop, so it needs no lock.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._held = limit, 0

    @contextlib.contextmanager
    def reservation(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that grows one request's reservation to so many bytes, or raises."""
        own = 0

        def grow_to(nbytes: int) -> None:
            nonlocal own
            if nbytes <= own:
                return
            others = self._held - own
            # A request that is alone is admitted, or no retry could ever succeed.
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


class Admission:
    """Admits or refuses each request for images, awaits its answer, and records its metrics."""

    def __init__(self, config: Config, backend: ImageBackend, log: Callable[[str], None]) -> None:
        self._config, self._backend, self._log = config, backend, log
        self._open_requests, self._uploads = 0, UploadBudget(config.limits.uploads)
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        prometheus.Gauge(
            "hotplate_open_requests", "Requests accepted and not yet answered", registry=registry
        ).set_function(lambda: self._open_requests)
        self._seconds = prometheus.Histogram(
            "hotplate_request_seconds",
            "Requests for images, from their headers to their answer",
            ["model", "status"],
            registry=registry,
            buckets=SECONDS,
        )

    async def answer(
        self, http: Request, read: Callable[[Request], Awaitable[dict[str, Any]]]
    ) -> Response:
        """Answer one request. `read` gets its fields from its body."""
        began, model, status, limits = time.monotonic(), "", 500, self._config.limits
        self._open_requests += 1
        try:
            self._backend.require_ready()
            if self._open_requests > limits.queue:
                message = f"{limits.queue} requests are waiting already; try again shortly"
                raise ApiError(429, message, code="queue_full")
            with self._uploads.reservation() as reserve:
                fields = await read(bodies.limited(http, limits.body, reserve))
                request = checked_request(fields, self._config)
                model = request.model
                body = await _while_connected(http, self._backend.generate(request))
            status = 200
            return Response(to_json(body), media_type="application/json")
        except (ClientDisconnect, asyncio.CancelledError) as error:
            status = _CLIENT_LEFT
            if isinstance(error, asyncio.CancelledError):  # Ray's way to say so
                raise
            return Response(status_code=status)
        except (ApiError, HTTPException) as error:
            status = error.status if isinstance(error, ApiError) else error.status_code
            raise
        finally:
            self._open_requests -= 1
            seconds = time.monotonic() - began
            self._seconds.labels(model, status).observe(seconds)
            self._log(f"{status} {http.scope['path']} {model or '-'} {seconds:.3f} s")


async def _while_connected(http: Request, work: Coroutine[Any, Any, Any]) -> Any:
    """Await `work`, and cancel it if the client disconnects first."""

    async def disconnected() -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass

    generating, watching = asyncio.create_task(work), asyncio.create_task(disconnected())
    try:
        await asyncio.wait([generating, watching], return_when=asyncio.FIRST_COMPLETED)
        if not generating.done():
            raise ClientDisconnect
        return generating.result()
    finally:
        generating.cancel()
        watching.cancel()
