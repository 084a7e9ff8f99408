"""Starts each job in a fresh process, with compiler caches that no other contender sees."""

import contextlib
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from hotplate.bench.results import Row
from hotplate.bench.settings import SUITES, Job, Settings
from hotplate.errors import HotplateError

# Inductor keeps its precompiled headers in the temp folder, whatever its cache folder is.
_CACHES = ("HOTPLATE_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR")


class Runner:
    def __init__(self, settings: Settings, folder: Path) -> None:
        self.settings, self.folder = settings, folder
        survey = self.measure("survey", "plain")
        if survey.reason is not None:
            raise HotplateError(survey.reason)
        self.survey = survey.figures
        self.link_speed: float = self.survey["hardware"]["link_bytes_per_s"]

    def contenders(self, suite: str) -> list[str]:
        return [name for name in SUITES[suite] if name in self.settings.contenders]

    def caches(self, contender: str) -> Path:
        return self.folder / "caches" / contender

    def empty_caches(self, contender: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.caches(contender))

    def measure(
        self, suite: str, contender: str, memory: int | None = None, first_step_only: bool = False
    ) -> Row:
        """Run the suite's `measure` in a worker. A failure becomes the row's reason."""
        row = Row(contender, memory)
        job = Job(self.settings, self.folder, contender, memory, first_step_only)
        title = f"{suite}: {row.label}{', cold' if first_step_only else ''}"
        print(title, file=sys.stderr, flush=True)
        job_file, lines_file = self.folder / "job.pickle", self.folder / "figures.jsonl"
        job_file.write_bytes(pickle.dumps(job))
        lines_file.write_text("")
        job.output_file.unlink(missing_ok=True)
        fault = self._work(contender, title, f"hotplate.bench.{suite}", job_file, lines_file)
        for line in lines_file.read_text().splitlines():
            row.figures |= json.loads(line)
            if "note" in row.figures:
                row.notes.append(row.figures.pop("note"))
        row.reason = row.figures.pop("reason", fault)
        return row

    def add_error(self, row: Row, name: str, reference: str) -> None:
        """Add the distance of the row's output from that of `reference`, relative to its norm."""
        if outputs := self._outputs(row, reference):
            got, wanted = outputs
            row.figures[name] = float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))

    def add_strength(self, row: Row, name: str, reference: str) -> None:
        """Add how much of `reference`'s output is in the row's. Unrelated noise does not count."""
        if outputs := self._outputs(row, reference):
            got, wanted = outputs
            row.figures[name] = float(np.vdot(got, wanted) / np.vdot(wanted, wanted))

    def _outputs(self, row: Row, reference: str) -> list[Any]:
        if reference not in self.settings.contenders or row.label == reference or not row.figures:
            return []
        jobs = [(row.contender, row.memory), (reference, None)]
        files = [Job(self.settings, self.folder, *job).output_file for job in jobs]
        return list(map(np.load, files)) if all(file.exists() for file in files) else []

    def _work(self, contender: str, title: str, *arguments: str | Path) -> str | None:
        caches = {name: self.caches(contender) / name.lower() for name in _CACHES}
        for cache in caches.values():
            cache.mkdir(parents=True, exist_ok=True)
        with (self.folder / "workers.log").open("a") as log:
            print(f"--- {title}", file=log, flush=True)
            worker = subprocess.Popen(
                [sys.executable, "-m", "hotplate.bench.worker", *arguments],
                env=os.environ | {name: str(cache) for name, cache in caches.items()},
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
