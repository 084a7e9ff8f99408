"""A real `hotplate serve` in another process, checkpoints for it, and a client to load it with."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from hotplate.bench import meters, random_models, workload
from hotplate.bench.settings import PROMPT, BenchJob, Settings
from hotplate.errors import HotplateError

CHECKPOINTS = ("a", "b", "c")


def save_checkpoints(job: BenchJob) -> tuple[dict[str, Path], int]:
    """Save three checkpoints of the model. Return their folders, and a budget that holds two."""
    settings = job.settings
    load = workload.load_pipeline if settings.is_pipeline else random_models.sdxl_pipeline
    pipe = load(settings)
    folders = {name: job.folder / "checkpoints" / name for name in CHECKPOINTS}
    for folder in folders.values():
        pipe.save_pretrained(folder)
        for parameter in workload.denoiser_of(pipe).parameters():
            parameter.mul_(1 + 1 / 16)
    size = sum(map(meters.weight_bytes, workload.models_of(pipe)))
    # On an accelerator the budget has to hold the activations too.
    return folders, int(size * (2.1 if settings.device == workload.HOST else 2.75))


class Client:
    """Sends requests to the server that `server` started."""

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
        """Sum one of the server's metrics over its labels."""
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


def hotplate_command(name: str, settings: Settings, *flags: str) -> list[str]:
    common = [f"--device={settings.device}", f"--dtype={settings.dtype_name}"]
    common += {True: [], False: ["--no-compile"], "max": ["--compile=max"]}[settings.compile]
    return [sys.executable, "-m", "hotplate", name, *common, *flags]


@contextlib.contextmanager
def server(settings: Settings, models: Mapping[str, object], *flags: str) -> Iterator[Client]:
    """Serve each model's path or Hub id under its name, on a free loopback port."""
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
