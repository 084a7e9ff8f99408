"""Starts the helper at low priority, and leaves nothing of it behind, however the caller ends.

The helper could not do that itself: it may be starved or inside native code, and it has to be dead
before its files go, or it might record their loss as a failed build. This process imports no torch.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

# At 19, a machine that never idles would all but starve the builds. At 0, the one OpenMP thread
# that shares a core with a compiler would hold up its whole team.
NICENESS = 10
# How much longer than usual a build may then take.
SLOWDOWN = 10

_COMMAND = [sys.executable, "-P", "-m", "hotplate.programs.background"]
_POLL_SECONDS = 0.05
_DYING_SECONDS = 5.0


def supervise(lock: Path, staging: Path, is_wanted: Callable[[], bool]) -> int:
    """Run the helper for as long as it `is_wanted`, and return its exit status."""
    with contextlib.ExitStack() as stack:
        # Processes that share a cache take turns, and the later ones find most programs built.
        while is_wanted():
            try:
                stack.enter_context(FileLock(lock, timeout=_POLL_SECONDS))
            except Timeout:
                continue
            except (OSError, NotImplementedError):  # a file system without locks
                pass
            break
        else:
            return 0
        # Where the cache's own trimming finds it, should this process be killed as well.
        folder = Path(tempfile.mkdtemp(prefix="background-", dir=staging))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        folder.chmod(staging.stat().st_mode)  # entries are made in it, for every user of the cache
        helper = subprocess.Popen(
            [*_COMMAND, str(os.getpid()), folder],
            env=os.environ | {"TMPDIR": str(folder)},
            process_group=0,  # a session of its own would get a full share of the CPU
            preexec_fn=lambda: os.nice(NICENESS),
        )
        stack.callback(_kill_group, helper)
        while is_wanted() and helper.poll() is None:
            time.sleep(_POLL_SECONDS)
        return helper.returncode or 0


def _kill_group(helper: "subprocess.Popen[bytes]") -> None:
    """Kill the helper, its workers and their compilers at once, and wait until they are dead."""
    family = []
    with contextlib.suppress(psutil.Error):
        family = psutil.Process().children(recursive=True)
    with contextlib.suppress(ProcessLookupError, PermissionError):  # all have ended
        os.killpg(helper.pid, signal.SIGKILL)
    helper.wait()
    deadline = time.monotonic() + _DYING_SECONDS
    while any(map(_is_alive, family)) and time.monotonic() < deadline:
        time.sleep(0.005)


def _is_alive(process: psutil.Process) -> bool:
    try:  # in a container, nobody may ever collect an orphan
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def main() -> int:
    caller, lock, staging = int(sys.argv[1]), Path(sys.argv[2]), Path(sys.argv[3])
    signals: list[int] = []
    for each in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(each, lambda number, _: signals.append(number))
    # Not the end of a pipe, which a child of the caller could hold open.
    status = supervise(lock, staging, lambda: not signals and os.getppid() == caller)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())
