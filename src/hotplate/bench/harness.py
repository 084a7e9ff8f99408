"""Runs each measurement in a new process, so that no contender warms up or slows down another."""

import contextlib
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from hotplate.bench.results import Figures, Row
from hotplate.bench.settings import BenchJob, Settings
from hotplate.errors import HotplateError
from hotplate.sizes import Share

# It is pickled by name, so it is a module's function or a `functools.partial` of one. Besides
# figures it may yield {"note": text}, and save an array in the job's `output_file`.
Measurement = Callable[[BenchJob], Iterable[Figures]]

# Inductor keeps its precompiled headers in the temp folder, whatever its cache folder is.
_CACHE_VARIABLES = ("HOTPLATE_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR")


class Harness:
    """Starts the workers of one run, and turns what they write into rows."""

    def __init__(self, settings: Settings, folder: Path) -> None:
        self.settings, self.folder = settings, folder
        self.facts: Figures = {}  # about the denoiser, the hardware and the versions

    def preflight(self) -> None:
        """Fill in `facts`, and save the inputs that every later job uses."""
        row = self.measure(_preflight, "plain", title="preflight")
        if row.reason is not None:
            raise HotplateError(row.reason)
        self.facts = row.figures

    @property
    def link_speed(self) -> float:
        """Bytes per second from the host to the device."""
        return self.facts["hardware"]["link_bytes_per_s"]

    def budgets(self, weight_bytes: int | None = None) -> list[int]:
        """Those of `--memory`; else half of `weight_bytes`, which are the denoiser's by default."""
        width = self.settings.dtype.itemsize if self.settings.weights == "float" else 1
        half = (weight_bytes or self.facts["denoiser"]["parameters"] * width) // 2
        total, given = self.facts["hardware"]["device_bytes"], self.settings.memory or [half]
        return [int(size.fraction * total) if isinstance(size, Share) else size for size in given]

    def job(
        self, contender: str, memory: int | None = None, options: dict[str, Any] | None = None
    ) -> BenchJob:
        return BenchJob(self.settings, self.folder, contender, memory, options or {})

    def measure(
        self,
        measurement: Measurement,
        contender: str,
        memory: int | None = None,
        *,
        options: dict[str, Any] | None = None,
        case: str | None = None,
        title: str | None = None,
    ) -> Row:
        """Run `measurement` in a worker. A failure becomes the row's reason.

        `options` override those that the settings give to `accelerate`. `title` names the job in
        the progress lines and the log, where the default is the measurement's module.
        """
        job, row = self.job(contender, memory, options), Row(contender, memory, case=case)
        module = getattr(measurement, "func", measurement).__module__
        title = f"{title or module.rpartition('.')[2]}: {row.label}"
        print(title, file=sys.stderr, flush=True)
        job_file, figures_file = self.folder / "job.pickle", self.folder / "figures.jsonl"
        job_file.write_bytes(pickle.dumps((measurement, job)))
        figures_file.write_text("")
        job.output_file.unlink(missing_ok=True)

        fault = self._run_worker(job, title, job_file, figures_file)
        for line in figures_file.read_text().splitlines():
            row.figures |= json.loads(line)
            if "note" in row.figures:
                row.notes.append(row.figures.pop("note"))
        row.reason = row.figures.pop("reason", fault)
        with contextlib.suppress(OSError, ValueError, EOFError):  # none, or cut short by a timeout
            row.output = np.load(job.output_file)
        return row

    def _run_worker(self, job: BenchJob, title: str, *files: Path) -> str | None:
        """Return why the worker did not end well, or None if it did."""
        caches = {name: job.cache_folder / name.lower() for name in _CACHE_VARIABLES}
        for cache in caches.values():
            cache.mkdir(parents=True, exist_ok=True)
        environment = os.environ | {name: str(cache) for name, cache in caches.items()}
        if job.contender == "compile-tuned":
            # Only as constants are weights packed for oneDNN, and projections joined. The tracer
            # reads this switch too, so an option of `torch.compile` would come too late.
            environment["TORCHINDUCTOR_FREEZING"] = "1"
        with (self.folder / "workers.log").open("a") as log:
            print(f"--- {title}", file=log, flush=True)
            worker = subprocess.Popen(
                [sys.executable, "-m", "hotplate.bench.worker", *files],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            status = worker.wait(self.settings.timeout)
        except subprocess.TimeoutExpired:
            return f"not done after {self.settings.timeout} s; raise --timeout"
        finally:
            # The whole group: compilers that it started would slow the next contender.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)
            worker.wait()
        if status < 0:
            return f"ended by a signal: {signal.strsignal(-status)}"
        return f"exited with status {status}" if status else None


def remove_folder(folder: Path) -> None:
    """Remove it if it exists. Any other error is raised, or a warm cache would pass for cold."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder)


def _preflight(job: BenchJob) -> Iterable[Figures]:
    # Imported late, since the start suite's workers import this module and time diffusers' import.
    from hotplate.bench import preflight

    return preflight.measure(job)
