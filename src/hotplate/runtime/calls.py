"""Where a call begins and ends: a pipeline's, or that of a module that is called on its own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from hotplate import forks
from hotplate.programs.program_cache import BuildStats, ProgramCache
from hotplate.residency.manager import Manager


@dataclass
class Stats(BuildStats):
    """What has been done for one pipeline or module."""

    peak_device_bytes: int = 0

    def note_peak(self, nbytes: int) -> None:
        self.peak_device_bytes = max(self.peak_device_bytes, nbytes)

    def credit(self, tally: BuildStats) -> None:
        self.built += tally.built
        self.loaded += tally.loaded
        self.build_seconds += tally.build_seconds
        self.used |= tally.used


@dataclass(eq=False)
class Call:
    ledger: Stats | None = None  # of the pipeline that is running, if one is
    has_callback: bool = False  # which may change anything between two steps
    libraries: set[ProgramCache] = field(default_factory=set)
    needs: list[int] | None = None  # a dry run computes nothing, and collects budgets here
    is_stock: Callable[[], bool] = lambda: False  # whether all parts are the libraries' own
    rehearser: Callable[..., Any] | None = None  # in a dry run for builds, it takes every pass

    def stop_building(self) -> None:
        """The build processes hold RAM and device memory."""
        for library in self.libraries:
            library.rest()


_running: dict[Manager, Call] = {}


@forks.contextmanager
def boundary(manager: Manager, ledger: Stats | None = None, own_bytes: int = 0) -> Iterator[Call]:
    """Hold the device. Calls from other threads wait, and so give what they would give alone."""
    with manager.lock, forks.interruptible():
        outer = _running.get(manager)
        if outer is not None and (ledger is None or ledger is outer.ledger):
            yield outer
            return
        call = Call(ledger)
        try:
            _running[manager] = call
            with manager.device.current():
                before = manager.begin_call(own_bytes) if outer is None else None
                yield call
                if (
                    ledger
                    and before
                    and (after := manager.device.memory())
                    and after.peak > before.peak
                ):
                    ledger.note_peak(after.peak)
        finally:
            if outer is None:
                _running.pop(manager, None)
            else:
                _running[manager] = outer
            call.stop_building()
            if outer is None and manager.park_offloaded():
                manager.device.release()


def in_pipeline_call(manager: Manager) -> bool:
    """Call with the device's lock held."""
    return manager in _running and _running[manager].ledger is not None
