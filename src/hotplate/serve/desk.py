"""A request for images from its headers to its answer: admission, the wait, and the count."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, Protocol

import prometheus_client as prometheus
from fastapi import Request, Response
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hotplate.serve import bodies
from hotplate.serve.allowance import Allowance
from hotplate.serve.config import Config
from hotplate.serve.errors import ApiError
from hotplate.serve.metrics import SECONDS
from hotplate.serve.request import ImageRequest, checked_request

_CLIENT_LEFT = 499  # nginx's status for it


class Backend(Protocol):
    def require_ready(self) -> None:
        """Raise an `ApiError` if a request could not be taken now."""

    async def generate(self, request: ImageRequest) -> dict[str, Any]: ...

    async def metrics(self) -> Iterable[prometheus.Metric]: ...


class Desk:
    def __init__(self, config: Config, backend: Backend, log: Callable[[str], None]) -> None:
        self._config, self._backend, self._log = config, backend, log
        self._accepted, self._bodies = 0, Allowance(config.limits.uploads)
        self.registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        prometheus.Gauge(
            "hotplate_open_requests", "Requests accepted and not yet answered", registry=registry
        ).set_function(lambda: self._accepted)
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
        began, model, status, limits = time.monotonic(), "", 500, self._config.limits
        self._accepted += 1
        try:
            self._backend.require_ready()
            if self._accepted > limits.queue:
                message = f"{limits.queue} requests are waiting already; try again shortly"
                raise ApiError(429, message, code="queue_full")
            with self._bodies.share() as hold:
                fields = await read(bodies.limited(http, limits.body, hold))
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
            self._accepted -= 1
            seconds = time.monotonic() - began
            self._seconds.labels(model, status).observe(seconds)
            self._log(f"{status} {http.scope['path']} {model or '-'} {seconds:.3f} s")


async def _while_connected(http: Request, work: Coroutine[Any, Any, Any]) -> Any:
    async def leaving() -> None:
        while (await http.receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(leaving())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()
