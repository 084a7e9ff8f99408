"""The helper process: serves batches of orders on the socket that is its standard input."""

import contextlib
import os
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path

# Given this process group and its folder. Files must not go while a build could notice it.
_CLEAN_UP = 'kill -s KILL -- "-$0"; sleep 1; rm -rf "$1"'


def _clean_up_if_orphaned(supervisor: int, staging: Path) -> None:
    """Do the supervisor's job if it has been killed outright. Then this does not return."""
    if os.getppid() != supervisor:
        subprocess.run(["sh", "-c", _CLEAN_UP, str(os.getpid()), staging], process_group=0)


def _watch(supervisor: int, staging: Path) -> None:
    while True:
        _clean_up_if_orphaned(supervisor, staging)
        time.sleep(0.2)


def main() -> None:
    supervisor, staging = int(sys.argv[1]), Path(sys.argv[2])
    caller = Connection(os.dup(0))
    with Path(os.devnull).open("rb") as nothing:  # or compilers would inherit the socket
        os.dup2(nothing.fileno(), 0)
    threading.Thread(target=_watch, args=[supervisor, staging], daemon=True).start()
    from hotplate.programs.background import helper  # only now, since it takes long

    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            caller.send(None)  # asks for the next batch
            destination, max_workers, batch = caller.recv()
            helper.build(destination, staging, max_workers, batch, caller.send)
    _clean_up_if_orphaned(supervisor, staging)
    os._exit(0)  # a normal exit would take torch a second


if __name__ == "__main__":
    main()
