"""The routes, the same over one process's engine and over Ray's replicas. Imports no torch."""

import asyncio
import base64
import hashlib
import re
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from importlib import resources
from types import SimpleNamespace
from typing import Any, Protocol

import prometheus_client as prometheus
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from hotplate.serve import bodies
from hotplate.serve.access import check_access
from hotplate.serve.config import Config
from hotplate.serve.errors import ApiError
from hotplate.serve.loras import LoraFolder
from hotplate.serve.metrics import SECONDS
from hotplate.serve.request import ImageRequest, check_model, checked_request

_CLIENT_LEFT = 499  # nginx's status for it
_RETRY = {"Retry-After": "1"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: _RETRY, 503: _RETRY}


class Backend(Protocol):
    def require_ready(self) -> None:
        """Raise an `ApiError` if a request could not be taken now."""

    async def generate(self, request: ImageRequest) -> dict[str, Any]: ...

    async def metrics(self) -> Iterable[prometheus.Metric]: ...


class _Desk:
    """Admits requests for images, sees them through, and counts them."""

    def __init__(self, config: Config, backend: Backend, log: Callable[[str], None]) -> None:
        self._config, self._backend, self._log = config, backend, log
        self._accepted = 0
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
            request = checked_request(await read(bodies.limited(http, limits.body)), self._config)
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


def create_app(
    config: Config, backend: Backend, log: Callable[[str], None] = lambda line: None
) -> FastAPI:
    # FastAPI's own documentation page would load its scripts from another site.
    app = FastAPI(title="hotplate", openapi_url=None)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    page, page_headers = _page()

    @app.get("/")
    async def index() -> Response:
        return HTMLResponse(page, headers=page_headers)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "alive"}

    @app.get("/ready")
    async def ready() -> dict[str, str]:
        backend.require_ready()
        return {"status": "ready"}

    app.include_router(_guarded_routes(config, backend, _Desk(config, backend, log)))
    return app


def _guarded_routes(config: Config, backend: Backend, desk: _Desk) -> APIRouter:
    async def guard(http: Request) -> None:
        check_access(http, config)

    routes = APIRouter(dependencies=[Depends(guard)])
    loras = LoraFolder(config.lora_dir)
    about = {"object": "model", "created": int(time.time()), "owned_by": "hotplate"}

    @routes.post("/v1/images/generations")
    async def generations(http: Request) -> Response:
        return await desk.answer(http, bodies.generation_fields)

    @routes.post("/v1/images/edits")
    async def edits(http: Request) -> Response:
        return await desk.answer(http, bodies.edit_fields)

    @routes.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [{"id": name, **about} for name in config.models]}

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        check_model(name, config)
        return {"id": name, **about}

    @routes.get("/v1/loras")
    async def lora_list() -> dict[str, Any]:
        names = await asyncio.to_thread(loras.names)
        return {"object": "list", "data": [{"id": name, "object": "lora"} for name in names]}

    @routes.get("/metrics")
    async def metrics() -> Response:
        families = [*await backend.metrics(), *desk.registry.collect()]
        text = prometheus.generate_latest(SimpleNamespace(collect=lambda: families))
        return Response(text, media_type=prometheus.CONTENT_TYPE_PLAIN_0_0_4)

    return routes


async def _error_response(http: Request, error: Exception) -> Response:
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        headers |= error.headers or {}
        hint = "; the API is under /v1" if error.status_code == 404 else ""
        error = ApiError(error.status_code, f"{error.detail}{hint}")
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"the server failed with {type(error).__name__}; its log has more")
        # Starlette raises it again and uvicorn then hangs up, on the client's next request.
        headers["Connection"] = "close"
    return JSONResponse(error.body(), error.status, headers | _HEADERS.get(error.status, {}))


def _page() -> tuple[str, dict[str, str]]:
    """The page, and a policy under which only its own script runs and no other page frames it."""
    page = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    (script,) = re.findall(r"<script>(.*)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "img-src data:; connect-src 'self'; frame-ancestors 'none'"
    )
    return page, {"Content-Security-Policy": policy}
