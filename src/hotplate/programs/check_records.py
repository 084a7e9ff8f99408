"""Records what each program has done on this machine: passed its check, failed, or crashed.

    checks/MACHINE/PROGRAM.result    why it must not run, or empty once it has passed
    checks/MACHINE/PROGRAM.started   a crash marker, left only by a process that died in its run

These belong to the cache, so a bundle's programs are checked on every machine that they reach. A
read-only cache keeps none, and each process then checks for itself.
"""

import contextlib
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from hotplate.folders import write_text

# A kill from outside looks like a crash, so a program gets another chance, later after each death.
_PAUSE_HOURS = (1, 24, 30 * 24, 365 * 24)
# Long enough for another reader to let go of a marker's lock. One who holds on is running it.
_READING_SECONDS = 0.25


class Ban(NamedTuple):
    """Why some code must not run, and until when."""

    reason: str
    until: float = math.inf


class CheckRecords:
    """The records in one folder, which any number of processes share."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._results: dict[str, str] = {}

    def has_passed(self, program: str) -> bool:
        return self._result(program) == ""

    def ban(self, program: str, kind: str = "program") -> Ban | None:
        """Return why `program` must not run, if so. `kind` is what the reason calls it."""
        if result := self._result(program):
            return Ban(result)
        if self._deaths(program)[1] < time.time():
            return None
        with contextlib.ExitStack() as held:
            try:
                held.enter_context(self._lock(program, _READING_SECONDS))
            except Timeout:
                return None
            except OSError:  # in a read-only cache nobody is writing markers
                pass
            until = self._deaths(program)[1]
        if until < time.time():
            return None
        day = time.strftime("%Y-%m-%d %H:%M", time.localtime(until))
        return Ban(
            f"an earlier process died during its {kind}'s first run; that is tried again after "
            f"{day}, or once {self._file(program, 'started')} is deleted",
            until,
        )

    def record(self, program: str, fault: str) -> str:
        """Keep the outcome of a check. Return the fault, if there is one, with its remedy."""
        file = self._file(program, "result")
        result = self._results[program] = fault and f"{fault}; delete {file} to check it again"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_text(file, result)
        except OSError:
            result = self._results[program] = fault
        return result

    @contextlib.contextmanager
    def crash_marker(self, program: str) -> Iterator[None]:
        """Leave a marker if the process dies inside. An exception, as from Ctrl-C, leaves none."""
        with contextlib.ExitStack() as held:
            # Where another process holds the lock, its marker speaks for both.
            with contextlib.suppress(OSError):
                self._folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(self._lock(program, 0))
                deaths, until = self._deaths(program)
                held.callback(self._mark, program, deaths, until)
                hours = _PAUSE_HOURS[min(deaths, len(_PAUSE_HOURS) - 1)]
                self._mark(program, deaths + 1, time.time() + 3600 * hours)
            yield

    def _result(self, program: str) -> str | None:
        if program not in self._results:
            with contextlib.suppress(OSError, ValueError):
                self._results[program] = self._file(program, "result").read_text("utf-8")
        return self._results.get(program)

    def _deaths(self, program: str) -> tuple[int, float]:
        """Return how many processes have died in `program`, and until when it is banned."""
        try:
            deaths, until = json.loads(self._file(program, "started").read_text())
            return max(0, int(deaths)), float(until)
        except (OSError, ValueError, TypeError):
            return 0, 0.0

    def _mark(self, program: str, deaths: int, until: float) -> None:
        marker = self._file(program, "started")
        with contextlib.suppress(OSError):
            if deaths:
                write_text(marker, json.dumps([deaths, until]))
            else:
                marker.unlink()

    def _lock(self, program: str, seconds: float) -> FileLock:
        """Lock a marker. The system frees the lock when its holder dies, in any container."""
        return FileLock(self._file(program, "lock"), timeout=seconds)

    def _file(self, program: str, kind: str) -> Path:
        return self._folder / f"{program}.{kind}"
