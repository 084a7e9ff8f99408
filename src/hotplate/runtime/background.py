"""When background builds run, and the device memory that they get.

A call only orders programs. The helper starts once calls pause, or have had a head start, and what
it has finished is adopted when the next call begins.
"""

import contextlib
import weakref
from pathlib import Path
from time import monotonic

from hotplate import forks
from hotplate.programs.background.orders import Destination
from hotplate.programs.background.process import HelperProcess
from hotplate.programs.background.queue import BuildQueue
from hotplate.programs.compile_pool import WORKER_BYTES
from hotplate.programs.program_cache import ProgramCache
from hotplate.residency import budget
from hotplate.residency.manager import Manager
from hotplate.runtime.library import ModelLibrary

# A first image has set-up to pay for, so a short one gets the machine to itself.
_HEAD_START_SECONDS = 15.0
_PAUSE_SECONDS = 0.5  # a shorter one may lie between the steps of a lone model
_MAX_WORKERS = 4
_HELPER_BYTES = WORKER_BYTES // 2  # tracing for a GPU opens a context there

# Weak, so that builds end once no model wants them.
_all: "weakref.WeakValueDictionary[ProgramCache, BackgroundBuilds]" = weakref.WeakValueDictionary()
_creation = forks.Lock()


class BackgroundBuilds:
    """The builds for all models that share a program cache. Hold the manager's lock to use it."""

    def __init__(
        self, programs: ProgramCache, cache: Path, manager: Manager, library: ModelLibrary
    ) -> None:
        self.manager = manager
        self.process = HelperProcess(Destination(cache.absolute(), programs.device))
        self.queue = BuildQueue(programs, self.process, library.switched)
        self._starts_at = monotonic() + _HEAD_START_SECONDS  # at the latest
        self._has_given_way = False
        forks.finalize(self, self.process.stop)  # at exit too

    def before_call(self) -> None:
        self.queue.adopt()
        if not self.process.has_orders:
            self._starts_at = monotonic() + _HEAD_START_SECONDS
        self.process.not_before, self._has_given_way = self._starts_at, False

    def before_forward(self) -> None:
        """Start in the course of a long call, unless weights would have to make room."""
        if self._is_due and not self._has_given_way and monotonic() > self._starts_at:
            memory = self.manager.backend.memory()
            if memory is None or _spare_workers(memory) > 0:
                self._start()

    def after_call(self) -> None:
        self.process.not_before = min(self._starts_at, monotonic() + _PAUSE_SECONDS)
        self._start()

    def _start(self) -> None:
        """Start the helper if it has work, and keep the device memory free that it needs."""
        if not self._is_due:
            return
        workers = _MAX_WORKERS
        if memory := self.manager.backend.memory():
            workers = max(1, min(workers, _spare_workers(memory)))
            if not any(each.process.is_running for each in _on(self.manager)):
                self.manager.lend(_HELPER_BYTES + workers * WORKER_BYTES)
        self.process.start(workers)

    def stop(self) -> None:
        """End the helper until this call is over."""
        self._has_given_way = True
        self.process.stop()

    def finish(self) -> None:
        """Wait for all that has been ordered, and adopt it."""
        self.process.not_before = 0.0
        while self.process.has_orders:
            self._start()
            self.process.wait()
        self.queue.adopt()

    @property
    def _is_due(self) -> bool:
        return self.process.has_orders and not self.process.is_running


def _spare_workers(memory: budget.Memory) -> int:
    """Return how many workers fit on a device without making it tight."""
    return (budget.before_tight(memory) - _HELPER_BYTES) // WORKER_BYTES


def builds_for(
    programs: ProgramCache, cache: Path, manager: Manager, library: ModelLibrary
) -> BackgroundBuilds:
    with _creation:
        builds = _all.get(programs) or BackgroundBuilds(programs, cache, manager, library)
        _all[programs] = builds
        return builds


def _on(manager: Manager) -> list[BackgroundBuilds]:
    every = (reference() for reference in _all.valuerefs())  # other threads may add some
    return [each for each in every if each and each.manager is manager]


def before_call(manager: Manager) -> None:
    """Adopt the programs that are ready, and take the device's memory back if all are."""
    builds = _on(manager)
    for each in builds:
        each.before_call()
    if not any(each.process.is_running for each in builds):
        manager.lend(0)


def after_call(manager: Manager) -> None:
    for each in _on(manager):
        # A device that the call has broken, or a process that is exiting, has no use for builds.
        with contextlib.suppress(RuntimeError):
            each.after_call()


def stop_all() -> None:
    """Stop every helper, in a process that will end without running its exit handlers."""
    for builds in list(_all.values()):
        builds.stop()


def give_way(manager: Manager) -> bool:
    """Stop the helpers that hold memory on the device, as a last resort. Say if there were any."""
    running = [each for each in _on(manager) if each.process.is_running]
    if not running or not manager.backend.counts_activations:
        return False
    for each in running:
        each.stop()
    manager.lend(0)
    return True
