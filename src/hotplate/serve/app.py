"""The routes, the same over one process's engine and over Ray's replicas. Imports no torch."""

import asyncio
import base64
import hashlib
import re
import time
from collections.abc import Callable
from importlib import resources
from types import SimpleNamespace
from typing import Any

import prometheus_client as prometheus
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from starlette.exceptions import HTTPException

from hotplate.serve import bodies
from hotplate.serve.access import check_access
from hotplate.serve.admission import Admission, ImageBackend
from hotplate.serve.config import Config
from hotplate.serve.errors import ApiError
from hotplate.serve.loras import LoraFolder
from hotplate.serve.request import check_model

_RETRY = {"Retry-After": "1"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: _RETRY,
    500: {"X-Should-Retry": "false"},  # or OpenAI's clients have the failing work done thrice
    503: _RETRY,
}
_ROUTES = "this server has /v1/images/generations, /v1/images/edits, /v1/models and /v1/loras"


def create_app(
    config: Config, backend: ImageBackend, log: Callable[[str], None] = lambda line: None
) -> FastAPI:
    """Return the application. `log` gets one line for each request for images."""
    # FastAPI's own documentation page would load its scripts from another site.
    app = FastAPI(title="hotplate", openapi_url=None)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    page, page_headers = _page()

    @app.get("/")
    async def index() -> Response:
        return HTMLResponse(page, headers=page_headers)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> dict[str, str]:
        return {"status": "alive"}

    @app.api_route("/ready", methods=["GET", "HEAD"])
    async def ready() -> dict[str, str]:
        backend.require_ready()
        return {"status": "ready"}

    app.include_router(_guarded_routes(config, backend, Admission(config, backend, log)))
    return app


def _guarded_routes(config: Config, backend: ImageBackend, admission: Admission) -> APIRouter:
    """Return the routes that need the API key."""

    async def guard(http: Request) -> None:
        check_access(http, config)

    routes = APIRouter(dependencies=[Depends(guard)])
    loras = LoraFolder(config.lora_dir)
    about = {"object": "model", "created": int(time.time()), "owned_by": "hotplate"}

    @routes.post("/v1/images/generations")
    async def generations(http: Request) -> Response:
        return await admission.answer(http, bodies.generation_fields)

    @routes.post("/v1/images/edits")
    async def edits(http: Request) -> Response:
        return await admission.answer(http, bodies.edit_fields)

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
        families = [*await backend.metrics(), *admission.registry.collect()]
        text = prometheus.generate_latest(SimpleNamespace(collect=lambda: families))
        return Response(text, media_type=prometheus.CONTENT_TYPE_PLAIN_0_0_4)

    return routes


async def _error_response(http: Request, error: Exception) -> Response:
    """Answer any error in OpenAI's format."""
    headers: dict[str, str] = {}
    if isinstance(error, HTTPException):
        headers |= error.headers or {}
        hint = f"; {_ROUTES}" if error.status_code == 404 else ""
        error = ApiError(error.status_code, f"{error.detail}{hint}")
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"the server failed with {type(error).__name__}; its log has more")
        # Starlette raises it again and uvicorn then hangs up, on the client's next request.
        headers["Connection"] = "close"
    return JSONResponse(error.body(), error.status, headers | _HEADERS.get(error.status, {}))


def _page() -> tuple[str, dict[str, str]]:
    """Return the page, and headers under which only its own script runs and nothing frames it."""
    page = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    (script,) = re.findall(r"<script>(.*)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "img-src data:; connect-src 'self'; frame-ancestors 'none'"
    )
    return page, {"Content-Security-Policy": policy}
