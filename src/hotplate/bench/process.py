"""A worker process, as the harness sees it."""

import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator

import psutil

from hotplate.bench.results import Figures
from hotplate.bench.settings import BenchJob
from hotplate.bench.worker import PAUSE

# Inductor keeps its precompiled headers in the temp folder, whatever its cache folder is.
_CACHE_VARIABLES = ("HOTPLATE_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR")
_POLL_SECONDS = 0.05
_MOST_SETTLING_SECONDS = 20


class WorkerProcess:
    """Runs a pickled measurement, with the contender's own caches, from one pause to the next."""

    def __init__(self, pickled: bytes, job: BenchJob, title: str) -> None:
        self._pickled, self._timeout = pickled, job.settings.timeout
        self._connection, theirs = multiprocessing.Pipe()
        with theirs, (job.folder / "workers.log").open("a") as log:
            print(f"--- {title}", file=log, flush=True)
            self._process = subprocess.Popen(
                [sys.executable, "-m", "hotplate.bench.worker", str(theirs.fileno())],
                env=_environment(job),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def resume(self, again: bool | None) -> Iterator[Figures]:
        """Yield figures up to the next `PAUSE` or the end. `again` is None for the first call."""
        deadline = time.monotonic() + self._timeout
        with contextlib.suppress(OSError, EOFError):  # it has gone, and its status says why
            if again is None:
                self._connection.send_bytes(self._pickled)
            else:
                self._connection.send(again)
            while self._has_more(deadline):
                yield (figures := json.loads(self._connection.recv_bytes()))
                if figures == PAUSE:
                    self._wait_until_idle()
                    return
        if fault := self._fault(deadline):
            yield {"reason": fault}

    def stop(self) -> None:
        """End the whole process group: compilers that it started would slow the next contender."""
        if not self._connection.closed:
            self._connection.close()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _has_more(self, deadline: float) -> bool:
        # A child of a worker that has crashed may still hold the connection open.
        while time.monotonic() < deadline and self._process.poll() is None:
            if self._connection.poll(1):
                return True
        return self._connection.poll()

    def _fault(self, deadline: float) -> str | None:
        """Wait for the end, and return what was wrong with it."""
        try:
            status = self._process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return f"not done after {self._timeout} s; raise --timeout"
        if status < 0:
            return f"ended by a signal: {signal.strsignal(-status)}"
        return f"exited with status {status}" if status else None

    def _wait_until_idle(self) -> None:
        """Let spinning threads and starting compile workers stop, before the next one is timed."""
        deadline, spent = time.monotonic() + _MOST_SETTLING_SECONDS, self._cpu_seconds()
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            before, spent = spent, self._cpu_seconds()
            if spent == before:
                return

    def _cpu_seconds(self) -> float:
        total = 0.0
        with contextlib.suppress(psutil.Error):
            worker = psutil.Process(self._process.pid)
            for process in (worker, *worker.children(recursive=True)):
                times = process.cpu_times()
                total += times.user + times.system
        return total


def _environment(job: BenchJob) -> dict[str, str]:
    caches = {name: job.cache_folder / name.lower() for name in _CACHE_VARIABLES}
    for cache in caches.values():
        cache.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {name: str(cache) for name, cache in caches.items()}
    if job.contender == "compile-tuned":
        # Only as constants are weights packed for oneDNN, and projections joined. The tracer
        # reads this switch too, so an option of `torch.compile` would come too late.
        environment["TORCHINDUCTOR_FREEZING"] = "1"
    return environment
