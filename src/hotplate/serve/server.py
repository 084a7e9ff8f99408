"""`hotplate serve`: the routes and one engine in a process.

The device's worker has the main thread, so that Ctrl-C interrupts a load or a build, and uvicorn
has another.
"""

import asyncio
import contextlib
import gc
import os
import signal
import socket
import sys
import threading
from typing import TYPE_CHECKING, Any

import uvicorn
from prometheus_client import Metric

from hotplate.errors import HotplateError, OptionError
from hotplate.serve import bodies
from hotplate.serve.access import is_loopback
from hotplate.serve.app import create_app
from hotplate.serve.config import Config
from hotplate.serve.errors import ApiError
from hotplate.serve.request import ImageRequest
from hotplate.serve.settings import is_on_disk

if TYPE_CHECKING:
    from hotplate.serve.engine import Engine
    from hotplate.serve.model import ServedModel

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Longer than clients and load balancers keep an idle connection, so that they close it first.
_KEEP_ALIVE_SECONDS = 75
_LAST_ANSWERS_SECONDS = 2


class _Local:
    """The backend of a process that holds every checkpoint."""

    def __init__(self) -> None:
        self.engine: Engine | None = None  # until all are loaded
        self.models: dict[str, ServedModel] = {}

    def require_ready(self) -> None:
        if self.engine is None:
            raise ApiError(503, "the models are loading; try again shortly", code="loading")

    async def generate(self, request: ImageRequest) -> dict[str, Any]:
        assert self.engine is not None
        return await self.engine.generate(self.models[request.model], request)

    async def metrics(self) -> list[Metric]:
        return await self.engine.metrics() if self.engine else []


class _Server(uvicorn.Server):
    """uvicorn's server, with a shutdown that finishes open requests."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Finish all open requests, then give clients a limited time to read their answers."""
        closing = asyncio.create_task(super().shutdown(sockets))
        await asyncio.sleep(0)  # it closes the port first, and after that no request begins
        while self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks)
        await asyncio.wait([closing], timeout=bodies.STALL_SECONDS)


def serve(config: Config) -> None:
    """Return after SIGTERM or Ctrl-C, once every accepted request is answered."""
    backend = _Local()
    server = _Server(
        uvicorn.Config(
            create_app(config, backend, say),
            log_level="warning",
            lifespan="off",
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
    )

    def answer(listener: socket.socket) -> None:
        try:
            server.run([listener])
        finally:
            if backend.engine:
                backend.engine.worker.close()

    def on_signal(*_: object) -> None:
        if backend.engine is None or server.should_exit:
            raise KeyboardInterrupt
        server.should_exit = True

    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(listen(config))
        url = url_of(listener)
        for number in _SIGNALS:
            stack.callback(signal.signal, number, signal.signal(number, on_signal))
        http = threading.Thread(target=answer, args=[listener], name="hotplate-http", daemon=True)
        http.start()
        try:
            say(f"listening on {url}")
            backend.engine = _load(config, backend)
            say(f"ready on {url}")
            backend.engine.worker.run()
        finally:
            server.should_exit = True
            http.join(_LAST_ANSWERS_SECONDS)


def _load(config: Config, backend: _Local) -> "Engine":
    # This takes seconds to import, during which /health answers.
    from hotplate.serve.engine import Engine

    engine = Engine(config)
    # Paths that are not on disk first, so that a mistyped one does not wait for all the others.
    for name, model in sorted(config.models.items(), key=lambda row: is_on_disk(row[1].path)):
        say(f"loading {name} from {model.path}")
        backend.models[name] = engine.load(name)
    # Or a full collection would now and then hold every thread up to walk torch and the models.
    gc.collect()
    gc.freeze()
    return engine


def listen(config: Config) -> socket.socket:
    """Open the server's port, unless that would serve other machines without a key."""
    host, port = config.host.strip("[]"), config.port
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda row: row[0] != socket.AF_INET)
    except (OSError, UnicodeError) as error:
        raise OptionError(f"host={host!r} is not an address; give one such as 0.0.0.0") from error
    if not is_loopback(str(address[0])) and config.api_key is None and not config.no_auth:
        raise OptionError(
            f"anyone who can reach {host} could use this server; set HOTPLATE_API_KEY or "
            "--api-key, or pass --no-auth"
        )
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise HotplateError(
            f"cannot listen on {host}:{port}: {cause}; choose another --port or --host"
        ) from error
    # asyncio turns Nagle's delay off only if the protocol is named, which `create_server` omits.
    return socket.socket(family, kind, protocol, listener.detach())


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def say(line: str) -> None:
    with contextlib.suppress(OSError):  # a closed terminal is no reason to fail a request
        print(f"hotplate: {line}", file=sys.stderr, flush=True)
