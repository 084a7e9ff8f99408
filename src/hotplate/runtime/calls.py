"""The scope of an outermost call: a pipeline's, or that of a model that is called on its own.

It holds the device, and what the forwards of one image have in common.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from hotplate import forks
from hotplate.programs.program_cache import ProgramCache
from hotplate.residency.manager import Manager
from hotplate.runtime import background
from hotplate.runtime.activations.estimator import Estimator
from hotplate.runtime.stats import Stats

# Given `forward(args, kwargs)` and the arguments of a step, it returns the step's output.
StepWrapper = Callable[[Callable[[Any, Any], Any], Any, Any], Any]

_finds_all_programs = contextvars.ContextVar("finds_all_programs", default=False)


@dataclass(eq=False)
class CallScope:
    """What a pipeline tells the forwards inside its call. A lone model's has the defaults."""

    stats: Stats | None = None  # of the pipeline
    has_callback: bool = False  # which may change anything between two steps
    is_stock: Callable[[], bool] = lambda: False  # whether all its code is the libraries' own
    step_caches: Mapping[nn.Module, StepWrapper] = field(default_factory=dict)
    dry_run: Callable[[Estimator], Any] | None = None  # takes the place of every forward
    building: set[ProgramCache] = field(default_factory=set)  # whose workers were started
    finds_all_programs: bool = field(default_factory=_finds_all_programs.get)
    thread: int = field(default_factory=threading.get_ident)

    @property
    def is_pipeline_call(self) -> bool:
        return self.stats is not None

    @contextlib.contextmanager
    def dry_running(self, stand_in: Callable[[Estimator], Any]) -> Iterator[None]:
        """Have each forward return `stand_in(estimator)`, and compute nothing."""
        try:
            self.dry_run = stand_in
            yield
        finally:
            self.dry_run = None

    @contextlib.contextmanager
    def caching_steps(self, caches: Mapping[nn.Module, StepWrapper]) -> Iterator[None]:
        """Send the steps of each model in `caches` through its cache."""
        outer = self.step_caches  # a callback may call its own pipeline
        try:
            self.step_caches = caches
            yield
        finally:
            self.step_caches = outer

    def stop_building(self) -> None:
        """End the build workers, which hold RAM and device memory."""
        for programs in self.building:
            programs.stop_workers()


_running: dict[Manager, CallScope] = {}


@forks.contextmanager
def call_scope(
    manager: Manager, stats: Stats | None = None, own_bytes: int = 0
) -> Iterator[CallScope]:
    """Hold the device for a call, or join the call that this thread is in.

    Calls from other threads wait, and so give what they would give alone. A pipeline passes its
    `stats`, and the `own_bytes` that its own code may allocate on the device.
    """
    with manager.lock, forks.interruptible():
        outer = _running.get(manager)
        if outer is not None and (stats is None or stats is outer.stats):
            yield outer
            return
        call, backend = CallScope(stats), manager.backend
        try:
            _running[manager] = call
            with backend.current():
                if outer is None:
                    background.before_call(manager)
                before = manager.begin_call(own_bytes) if outer is None else None
                yield call
                after = backend.memory() if stats and before else None
                if stats and before and after and after.peak > before.peak:
                    stats.add_peak(after.peak)
        finally:
            if outer is None:
                _running.pop(manager, None)
            else:
                _running[manager] = outer
            call.stop_building()
            if outer is None and manager.park_offloaded():
                backend.release()
            # After a fork, the calls of threads that are gone end on another thread.
            if outer is None and call.thread == threading.get_ident():
                background.after_call(manager)


@contextlib.contextmanager
def finding_all_programs() -> Iterator[None]:
    """Make calls look up every program that their fake runs name, even on a warm cache.

    Otherwise only a miss does that, and a bundle would lack the programs for other padding masks.
    """
    token = _finds_all_programs.set(True)
    try:
        yield
    finally:
        _finds_all_programs.reset(token)


@contextlib.contextmanager
def freeing_the_device(manager: Manager) -> Iterator[None]:
    """Leave the device free after an outermost call, even if Ctrl-C has struck in its clean-up."""
    is_outermost = not manager.lock.is_held()
    try:
        yield
    except KeyboardInterrupt:
        if is_outermost:
            if current_call(manager):
                del _running[manager]
            manager.lock.abandon()
        raise


def current_call(manager: Manager) -> CallScope | None:
    """Return the call that this thread is making on `manager`'s device."""
    call = _running.get(manager)
    return call if call and call.thread == threading.get_ident() else None
