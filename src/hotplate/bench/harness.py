"""Runs each measurement in a new process, so that no contender warms up or slows down another."""

import contextlib
import pickle
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from hotplate.bench.process import WorkerProcess
from hotplate.bench.results import Figures, Row
from hotplate.bench.settings import BenchJob, Settings
from hotplate.bench.worker import PAUSE
from hotplate.errors import HotplateError
from hotplate.sizes import Share

# It is pickled by name, so it is a module's function or a `functools.partial` of one. Besides
# figures it may yield {"note": text}, and save an array in the job's `output_file`.
Measurement = Callable[[BenchJob], Iterable[Figures]]


class LiveJob:
    """A job whose worker may be asleep between turns, and the row that it fills in."""

    def __init__(self, measurement: Measurement, job: BenchJob, row: Row, title: str) -> None:
        """Start the worker, and wait for its first pause or its end."""
        self.row, self.is_paused, self._output_file = row, False, job.output_file
        self._output_file.unlink(missing_ok=True)
        self._worker = WorkerProcess(pickle.dumps((measurement, job)), job, title)
        row.figures |= self._resume(None)

    def take_turn(self) -> Figures:
        """Return the figures of one turn, which are not added to the row."""
        return self._resume(True) if self.is_paused else {}

    def finish(self) -> None:
        """Let the measurement run to its end, with no more turns."""
        while self.is_paused:
            self.row.figures |= self._resume(False)

    def fail(self, reason: str) -> None:
        """Stop the job, and drop the figures that it has."""
        self.stop()
        self.row.figures, self.row.reason = {}, reason

    def stop(self) -> None:
        self.is_paused = False
        self._worker.stop()

    def _resume(self, again: bool | None) -> Figures:
        row, figures, last = self.row, dict[str, Any](), None
        try:
            for last in self._worker.resume(again):
                figures |= {} if last == PAUSE else last
                if "note" in figures:
                    row.notes.append(figures.pop("note"))
                reason = figures.pop("reason", None)
                row.reason = row.reason or reason  # the first is the cause
            self.is_paused = last == PAUSE
        except BaseException:
            self.stop()
            raise
        if not self.is_paused:
            self.stop()
        with contextlib.suppress(OSError, ValueError, EOFError):  # none, or cut short by a timeout
            row.output = np.load(self._output_file)
        self._output_file.unlink(missing_ok=True)
        return figures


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

    @property
    def weight_bytes(self) -> int:
        """The size of the denoiser's weights."""
        width = self.settings.dtype.itemsize if self.settings.weights == "float" else 1
        return self.facts["denoiser"]["parameters"] * width

    def budgets(self, weight_bytes: int | None = None) -> list[int]:
        """Those of `--memory`; else half of `weight_bytes`, which are the denoiser's by default."""
        half = (weight_bytes or self.weight_bytes) // 2
        total, given = self.facts["hardware"]["device_bytes"], self.settings.memory or [half]
        return [int(size.fraction * total) if isinstance(size, Share) else size for size in given]

    def job(
        self, contender: str, memory: int | None = None, options: dict[str, Any] | None = None
    ) -> BenchJob:
        return BenchJob(self.settings, self.folder, contender, memory, options or {})

    def measure(
        self, measurement: Measurement, contender: str, memory: int | None = None, **how: Any
    ) -> Row:
        """Run `measurement` to its end, and return its row. The arguments are those of `start`."""
        job = self.start(measurement, contender, memory, **how)
        job.finish()
        return job.row

    def start(
        self,
        measurement: Measurement,
        contender: str,
        memory: int | None = None,
        *,
        options: dict[str, Any] | None = None,
        case: str | None = None,
        title: str | None = None,
    ) -> LiveJob:
        """Run `measurement` in a worker until it pauses. A failure becomes the row's reason.

        `options` override those that the settings give to `accelerate`. `title` names the job in
        the progress lines and the log, where the default is the measurement's module.
        """
        job, row = self.job(contender, memory, options), Row(contender, memory, case=case)
        module = getattr(measurement, "func", measurement).__module__
        title = f"{title or module.rpartition('.')[2]}: {row.label}"
        print(title, file=sys.stderr, flush=True)
        return LiveJob(measurement, job, row, title)


def remove_folder(folder: Path) -> None:
    """Remove it if it exists. Any other error is raised, or a warm cache would pass for cold."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(folder)


def _preflight(job: BenchJob) -> Iterable[Figures]:
    # Imported late, since the start suite's workers import this module and time diffusers' import.
    from hotplate.bench import preflight

    return preflight.measure(job)
