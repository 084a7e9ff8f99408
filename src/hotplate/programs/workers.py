"""The pool of build processes."""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

from hotplate import forks
from hotplate.programs.arguments import Uncompilable
from hotplate.programs.job import Job
from hotplate.programs.toolchain import build_environment
from hotplate.weights.host import ram, usable_cores

# A worker and its C++ compiler in RAM, and its context and examples on a GPU.
_WORKER_BYTES = 2 << 30


class Workers:
    """Started with `python -m`, since `multiprocessing` would run an unguarded script again."""

    def __init__(self, device: torch.device, toolchain_folder: Path) -> None:
        needed = build_environment(device.type, toolchain_folder)
        self._scratch = forks.TemporaryFolder()
        self._environment = os.environ | needed
        self._environment |= {
            # The parent may have found hotplate by a path that only it knows.
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "TORCHINDUCTOR_CACHE_DIR": self._scratch.name,
        }
        self._device = device
        self._threads = ThreadPoolExecutor(1, "hotplate-build")
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._processes: list[subprocess.Popen[bytes]] = []

    def expect(self, jobs: int) -> None:
        """Start processes now, so that they import the compiler while the jobs are traced."""
        # Each component builds in its turn, and the weights of those before it have taken memory.
        size = _capacity(self._device)
        self._threads.shutdown()
        self._threads = ThreadPoolExecutor(size, "hotplate-build")
        while len(self._processes) < min(jobs, size):
            self._idle.put(self._start())

    def _start(self) -> subprocess.Popen[bytes]:
        verbose = os.environ.get("HOTPLATE_BUILD_LOG")
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "hotplate.programs.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if verbose else subprocess.DEVNULL,
            env=self._environment,
        )
        self._processes.append(process)
        return process

    def submit(self, job: Job, folder: Path) -> Future[list[str]]:
        return self._threads.submit(self._build, job, folder)

    def _build(self, job: Job, folder: Path) -> list[str]:
        try:
            process = self._idle.get_nowait()
        except queue.Empty:
            process = self._start()
        assert process.stdin and process.stdout
        try:
            pickle.dump((job, folder), process.stdin)
            process.stdin.flush()
            reply = pickle.load(process.stdout)
        except (OSError, EOFError, ValueError, pickle.UnpicklingError) as error:
            raise Uncompilable(f"its build process died with status {process.wait()}") from error
        if isinstance(reply, str) and job.inputs.device.type == "cuda":
            process.kill()  # compiling runs the kernels, and a fault in one spoils its context
        else:
            self._idle.put(process)
        if isinstance(reply, str):
            raise Uncompilable(reply)
        return reply

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                for compiler in psutil.Process(process.pid).children(recursive=True):
                    compiler.kill()
            process.kill()
        self._threads.shutdown()
        for process in self._processes:
            process.kill()
            with contextlib.suppress(OSError), process:  # closes its pipes and waits for it
                pass
        self._scratch.cleanup()


def _capacity(device: torch.device) -> int:
    free = ram()[0]
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what this process has freed is of no use to others until then
        free = min(free, torch.cuda.mem_get_info(device)[0])
    return max(1, min(usable_cores(), free // _WORKER_BYTES))
