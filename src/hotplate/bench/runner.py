"""Starts each job in a fresh process, with compiler caches that no other contender sees."""

import contextlib
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from hotplate.bench import quality
from hotplate.bench.results import Row
from hotplate.bench.settings import SUITES, Job, Settings
from hotplate.errors import HotplateError
from hotplate.sizes import Share

# Inductor keeps its precompiled headers in the temp folder, whatever its cache folder is.
_CACHES = ("HOTPLATE_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR")


class Runner:
    def __init__(self, settings: Settings, folder: Path) -> None:
        self.settings, self.folder = settings, folder
        preflight = self._measure("preflight", Job(settings, folder, "plain"))
        if preflight.reason is not None:
            raise HotplateError(preflight.reason)
        self.facts = preflight.figures  # about the denoiser, the hardware and the versions
        self.link_speed: float = self.facts["hardware"]["link_bytes_per_s"]

    def contenders(self, suite: str) -> list[str]:
        return [name for name in SUITES[suite] if name in self.settings.contenders]

    def budgets(self, weight_bytes: int | None = None) -> list[int]:
        """Those of `--memory`; else half of `weight_bytes`, which are the denoiser's by default."""
        width = self.settings.dtype.itemsize if self.settings.weights == "float" else 1
        half = (weight_bytes or self.facts["denoiser"]["parameters"] * width) // 2
        total, given = self.facts["hardware"]["device_bytes"], self.settings.memory or [half]
        return [int(size.fraction * total) if isinstance(size, Share) else size for size in given]

    def caches(self, contender: str) -> Path:
        return self.folder / "caches" / contender

    def empty_caches(self, contender: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.caches(contender))

    def measure(
        self, suite: str, contender: str, memory: int | None = None, first_step_only: bool = False
    ) -> Row:
        """Run the suite's `measure` in a worker. A failure becomes the row's reason."""
        job = Job(self.settings, self.folder, contender, memory, first_step_only)
        return self._measure(f"suites.{suite}", job)

    def _measure(self, module: str, job: Job) -> Row:
        row = Row(job.contender, job.memory)
        title = f"{module.rpartition('.')[2]}: {row.label}{', cold' if job.first_step_only else ''}"
        print(title, file=sys.stderr, flush=True)
        job_file, lines_file = self.folder / "job.pickle", self.folder / "figures.jsonl"
        job_file.write_bytes(pickle.dumps(job))
        lines_file.write_text("")
        job.output_file.unlink(missing_ok=True)
        fault = self._work(job.contender, title, f"hotplate.bench.{module}", job_file, lines_file)
        for line in lines_file.read_text().splitlines():
            row.figures |= json.loads(line)
            if "note" in row.figures:
                row.notes.append(row.figures.pop("note"))
        row.reason = row.figures.pop("reason", fault)
        return row

    def compare(self, row: Row, reference: str, **figures: Callable[[Any, Any], float]) -> None:
        """Add each of `figures`, as a function of the row's output and that of `reference`."""
        if reference not in self.settings.contenders or row.label == reference or not row.figures:
            return
        jobs = [(row.contender, row.memory), (reference, None)]
        files = [Job(self.settings, self.folder, *job).output_file for job in jobs]
        if all(file.exists() for file in files):
            outputs = list(map(np.load, files))
            row.figures |= {name: figure(*outputs) for name, figure in figures.items()}

    def beside_plain(self, rows: Iterable[Row], *times: str) -> Iterator[Row]:
        """Add the error to the row `plain`, which comes first, and the ratio of each of `times`."""
        plain = Row("plain")
        for row in rows:
            plain = row if row.contender == "plain" else plain
            for name in times:
                row.add_ratio(f"{name}_to_plain_ratio", f"{name}_s", plain.figures.get(f"{name}_s"))
            self.compare(row, "plain", error=quality.distance)
            yield row

    def _work(self, contender: str, title: str, *arguments: str | Path) -> str | None:
        caches = {name: self.caches(contender) / name.lower() for name in _CACHES}
        for cache in caches.values():
            cache.mkdir(parents=True, exist_ok=True)
        environment = os.environ | {name: str(cache) for name, cache in caches.items()}
        if contender == "compile-tuned":
            # Only as constants are weights packed for oneDNN, and projections joined. The tracer
            # reads this switch too, so an option of `torch.compile` would come too late.
            environment["TORCHINDUCTOR_FREEZING"] = "1"
        with (self.folder / "workers.log").open("a") as log:
            print(f"--- {title}", file=log, flush=True)
            worker = subprocess.Popen(
                [sys.executable, "-m", "hotplate.bench.worker", *arguments],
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
