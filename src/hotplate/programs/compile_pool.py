"""The pool of build processes."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

from hotplate import forks
from hotplate.options import build_timeout
from hotplate.programs import script
from hotplate.programs.failures import BuildFailed, Cause, cause_in
from hotplate.programs.job import CompileJob
from hotplate.programs.toolchain import build_environment
from hotplate.weights.host import ram, usable_cores

# A worker and its C++ compiler in RAM, and its context and examples on a GPU.
WORKER_BYTES = 2 << 30
_WORKERS_WORTH_EVICTING_FOR = 4
# `multiprocessing` would run an unguarded script again.
# Collecting garbage would take a fifth of its imports' time.
_START = "import gc; gc.disable(); from hotplate.programs.worker import main; main()"
_COMMAND = [sys.executable, "-P", "-c", _START]
_KEPT_LOGS = 50
_KILLS = {-each for each in signal.Signals if each.name[3:] in ("KILL", "TERM", "INT", "HUP")}


class _Process:
    """One worker. What it and its compilers print goes to a file."""

    def __init__(self, environment: dict[str, str], scratch: str) -> None:
        descriptor, name = tempfile.mkstemp(dir=scratch)
        self._output, self._read = Path(name), 0
        self._late = ""
        with os.fdopen(descriptor, "wb") as output:
            pipe = subprocess.PIPE
            self._popen = subprocess.Popen(
                _COMMAND, stdin=pipe, stdout=pipe, stderr=output, env=environment
            )

    @property
    def is_alive(self) -> bool:
        return self._popen.poll() is None

    def build(self, job: CompileJob, folder: Path, seconds: float) -> list[str]:
        """Return the guards that compiling has added."""
        assert self._popen.stdin and self._popen.stdout
        timer = threading.Timer(seconds, self._stop_for_time)
        timer.daemon = True
        timer.start()
        try:
            pickle.dump((job, folder), self._popen.stdin)
            self._popen.stdin.flush()
            reply = pickle.load(self._popen.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            reply = f"its build process died with status {self._popen.wait()}"
        finally:
            timer.cancel()
        output = self._new_output()
        if not isinstance(reply, str):
            return reply
        if self._late:
            reason = f"its build took over {seconds} s, which HOTPLATE_BUILD_TIMEOUT can extend"
            raise BuildFailed(reason, Cause.PASSING, output + self._late)
        was_killed = self._popen.poll() in _KILLS
        raise BuildFailed(reply, Cause.CROWDING if was_killed else cause_in(reply + output), output)

    def _new_output(self) -> str:
        data = self._output.read_bytes()[self._read :]
        self._read += len(data)
        output = data.decode(errors="replace")
        if os.environ.get("HOTPLATE_BUILD_LOG"):
            sys.stderr.write(output)
        return output

    def _stop_for_time(self) -> None:
        self._late = "\nStopped, with these processes running:\n"
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                self._late += f"{' '.join(process.cmdline())}\n"
        self.kill()

    def _family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            if self.is_alive:  # or its number may be another's by now
                worker = psutil.Process(self._popen.pid)
                return [worker, *worker.children(recursive=True)]
        return []

    def kill(self) -> None:
        for process in self._family():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(OSError), self._popen:  # closes its pipes and waits for it
            pass


class CompilePool:
    """Builds jobs in parallel. Failures go to one log in the cache, which their reasons name."""

    def __init__(self, device: torch.device, cache: Path) -> None:
        needed = build_environment(device.type, cache / "toolchain")
        self._seconds = build_timeout()
        self._scratch = forks.TemporaryFolder()
        self._environment = os.environ | needed
        self._environment |= {
            # The parent may have found hotplate by a path that only it knows.
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "TORCHINDUCTOR_CACHE_DIR": self._scratch.name,
            "PYTHONFAULTHANDLER": "1",
            "SYMPY_CACHE_SIZE": "100000",  # a graph's expressions overflow the usual 1000
        }
        self._device = device
        self._log = cache / "logs" / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
        self._size, self._threads = 1, ThreadPoolExecutor(1, "hotplate-build")
        self._futures: list[Future[list[str]]] = []
        self._idle: queue.SimpleQueue[_Process] = queue.SimpleQueue()
        self._processes: list[_Process] = []
        self._is_closed = False
        self._probing = threading.Lock()  # only the pool's threads take it, and a child has none
        # By a job's formats: the failure that every such job would meet, or None if there is none.
        self._general: dict[frozenset[torch.dtype], BuildFailed | None] = {}

    def expect(self, jobs: int, max_workers: int | None = None) -> None:
        """Start processes now, so that they import the compiler while the jobs are traced."""
        if all(future.done() for future in self._futures):
            # Weights that have reached the device since the last round have taken memory.
            self._size = min(_capacity(self._device), max_workers or sys.maxsize)
            self._threads.shutdown()
            self._threads = ThreadPoolExecutor(self._size, "hotplate-build")
        while len(self._processes) < min(jobs, self._size):
            self._idle.put(self._start())

    def _start(self) -> _Process:
        process = _Process(self._environment, self._scratch.name)
        self._processes.append(process)
        return process

    def submit(self, job: CompileJob, folder: Path) -> Future[list[str]]:
        if job.script:
            return _written(job, folder)
        self._futures.append(future := self._threads.submit(self._build, job, folder))
        return future

    def _build(self, job: CompileJob, folder: Path) -> list[str]:
        if general := self._general.get(job.formats):
            raise general
        try:
            return self._run(job, folder)
        except BuildFailed as error:
            if error.cause is Cause.CROWDING:  # the next job may find room
                raise
            raise self._general_failure(job, error) or error from None

    def _general_failure(self, job: CompileJob, error: BuildFailed) -> BuildFailed | None:
        """If not even a sum can be built in the job's formats, the fault is the machine's."""
        with self._probing:
            if job.formats not in self._general:
                try:
                    self._run(job.simplest(), Path(self._scratch.name, "probe"))
                    self._general[job.formats] = None
                except BuildFailed:
                    self._general[job.formats] = BuildFailed(str(error), Cause.PASSING)
            return self._general[job.formats]

    def _run(self, job: CompileJob, folder: Path) -> list[str]:
        if self._is_closed:
            raise BuildFailed("its build was interrupted", Cause.CROWDING)
        try:
            process = self._idle.get_nowait()
        except queue.Empty:
            process = self._start()
        try:
            return process.build(job, folder, self._seconds)
        except BuildFailed as error:
            if job.inputs.device.type == "cuda":
                process.close()  # compiling runs the kernels, and a fault in one spoils its context
            raise BuildFailed(self._logged(error), error.cause) from None
        finally:
            if process.is_alive:
                self._idle.put(process)

    def _logged(self, error: BuildFailed) -> str:
        """Return the reason, with where to read more."""
        with contextlib.suppress(OSError):  # the disk may be full
            if not self._is_closed:
                self._log.parent.mkdir(exist_ok=True)
                for old in sorted(self._log.parent.glob("*.log"))[:-_KEPT_LOGS]:
                    old.unlink(missing_ok=True)
                with self._log.open("a", encoding="utf-8") as log:
                    log.write(f"=== {error} (torch {torch.__version__})\n{error.output}\n")
                return f"{error}; see {self._log}"
        return str(error)

    def close(self) -> None:
        self._is_closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.kill()
        self._threads.shutdown()
        for process in self._processes:
            process.close()
        self._scratch.cleanup()


def _written(job: CompileJob, folder: Path) -> Future[list[str]]:
    """Finish a graph program at once, so that it waits for no worker."""
    done: Future[list[str]] = Future()
    try:
        script.write(folder, job.script)
        done.set_result([])
    except OSError as error:
        done.set_exception(error)
    return done


def bytes_for_workers() -> int:
    """The device memory that is worth taking from weights before a round of builds."""
    return min(usable_cores(), _WORKERS_WORTH_EVICTING_FOR) * WORKER_BYTES


def _capacity(device: torch.device) -> int:
    free = ram()[0]
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what this process has freed is of no use to others until then
        free = min(free, torch.cuda.mem_get_info(device)[0])
    return max(1, min(usable_cores(), free // WORKER_BYTES))
