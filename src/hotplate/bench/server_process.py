"""A real `hotplate serve` in another process, and a client to put load on it."""

import base64
import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import psutil
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from hotplate.bench.settings import PROMPT, Settings
from hotplate.errors import HotplateError


class Client:
    def __init__(self, pid: int, port: int, key: str, connections: int) -> None:
        self.process = psutil.Process(pid)
        self._pool = urllib3.HTTPConnectionPool(
            "127.0.0.1",
            port,
            maxsize=connections,
            retries=False,
            headers={"Authorization": f"Bearer {key}"},
        )

    def post(self, fields: dict[str, Any], **files: bytes) -> urllib3.BaseHTTPResponse:
        if not files:
            return self._pool.request("POST", "/v1/images/generations", json=fields)
        form: dict[str, Any] = {name: (f"{name}.png", file) for name, file in files.items()}
        form |= {name: v if isinstance(v, str) else json.dumps(v) for name, v in fields.items()}
        return self._pool.request("POST", "/v1/images/edits", fields=form)

    def generate(self, fields: dict[str, Any]) -> dict[str, Any]:
        response = self.post(fields)
        if response.status != 200:
            raise HotplateError(response.json()["error"]["message"])
        return response.json()

    def is_ready(self) -> bool:
        with contextlib.suppress(urllib3.exceptions.HTTPError):
            return self._pool.request("GET", "/ready").status == 200
        return False

    def total(self, metric: str) -> float:
        families = text_string_to_metric_families(
            self._pool.request("GET", "/metrics").data.decode()
        )
        return sum(s.value for family in families for s in family.samples if s.name == metric)


def request_fields(
    settings: Settings, model: str, height: int | None, width: int | None
) -> dict[str, Any]:
    fields = {"model": model, "prompt": settings.prompt or PROMPT, "seed": 0}
    size = f"{width}x{height}" if width else None
    return fields | {"size": size, "num_inference_steps": settings.steps}


def image_files(answer: dict[str, Any]) -> list[bytes]:
    return [base64.b64decode(item["b64_json"]) for item in answer["data"]]


def hotplate_command(name: str, settings: Settings, *flags: str) -> list[str]:
    common = [f"--device={settings.device}", f"--dtype={settings.dtype_name}"]
    common += [] if settings.compile else ["--no-compile"]
    return [sys.executable, "-m", "hotplate", name, *common, *flags]


@contextlib.contextmanager
def server(settings: Settings, models: Mapping[str, object], *flags: str) -> Iterator[Client]:
    """Serve each model's path or Hub id under its name."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    named = (f"--model={name}={source}" for name, source in models.items())
    command = hotplate_command("serve", settings, f"--port={port}", *named, *flags)
    key = secrets.token_hex()
    with subprocess.Popen(command, env=os.environ | {"HOTPLATE_API_KEY": key}) as process:
        try:
            client = Client(process.pid, port, key, settings.clients)
            while not client.is_ready():
                if process.poll() is not None:
                    raise HotplateError("the server did not start; see workers.log in --work-dir")
                time.sleep(0.2)
            yield client
        finally:
            process.terminate()
