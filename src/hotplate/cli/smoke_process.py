"""Runs the smoke test in a child process, so that a check which kills it is only a finding."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from hotplate.programs.toolchain import Requirement
from hotplate.residency.backends import Backend, GraphKind, backend_class

COMMAND = (sys.executable, "-P", "-m", "hotplate.cli.smoke")
MARK = "result: "  # libraries may print too
_LOG_LINES, _LOG_WIDTH = 40, 300
_UNCOMPILED = "run with compile=False (--no-compile)"
_WORKAROUNDS = {
    "build": _UNCOMPILED,
    "run": _UNCOMPILED,
    "stream": "use only models that fit the device",
    "capture": _UNCOMPILED,
    "swap": "keep to one model in a process",
}


def smoke_test(device: torch.device, folder: Path, compile: bool = True) -> Iterator[Requirement]:
    """Yield the result of each check that applies to `device`. `folder` gets programs and logs."""
    backend = backend_class(device)
    names = [name for name in _WORKAROUNDS if _applies(name, backend, compile)]
    while names:
        for name, finding in _until_failure(device, folder, compile, list(names)):
            names.remove(name)
            yield finding
            if finding.remedy and name == "build":  # moving weights can be checked all the same
                compile = False
                names = [name for name in names if _applies(name, backend, compile)]


def _applies(name: str, backend: type[Backend], compile: bool) -> bool:
    if name in ("stream", "swap"):
        return backend.counts_activations
    return compile and (name != "capture" or backend.graph_kind is GraphKind.DEVICE)


def _until_failure(
    device: torch.device, folder: Path, compile: bool, names: list[str]
) -> Iterator[tuple[str, Requirement]]:
    """Run checks in one process. A CUDA error lasts as long as that does, so a failure ends it."""
    arguments = [str(device), str(folder / "cache"), "compiled" if compile else "eager", *names]
    # This process may have found hotplate by a path that only it knows.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    environment["TQDM_DISABLE"] = "1"
    log = folder / f"from-{names[0]}.log"
    with log.open("w") as errors:
        process = subprocess.Popen(
            [*COMMAND, *arguments],
            stdout=subprocess.PIPE,
            stderr=errors,
            env=environment,
            errors="replace",
        )
    with process:
        assert process.stdout
        results = (line.removeprefix(MARK) for line in process.stdout if line.startswith(MARK))
        try:
            for name in names:
                line = next(results, None)
                has_passed, detail = json.loads(line) if line else (False, _ending(process.wait()))
                if not has_passed:
                    yield name, _failure(name, detail, log)
                    return
                yield name, Requirement(f"test {name}", detail)
            process.communicate()  # it stops its build workers on the way out
        finally:
            process.kill()


def _ending(status: int) -> str:
    if status < 0:
        return f"its process was killed: {signal.strsignal(-status)}"
    return f"its process ended with status {status}"


def _failure(name: str, detail: str, log: Path) -> Requirement:
    lines = log.read_text(errors="replace").strip().splitlines()
    lines = [line[:_LOG_WIDTH] for line in lines[-_LOG_LINES:]]
    remedy = f"{_WORKAROUNDS[name]}; to report a bug, send this output and {log}"
    return Requirement(f"test {name}", "\n".join([detail, *lines]), remedy)
