"""The helper process: builds each batch of orders into the disk cache, as any process would."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from hotplate.programs.background import portable
from hotplate.programs.background.orders import CopyDiffers, Destination, Order, Reply
from hotplate.programs.disk_cache import DiskCache
from hotplate.programs.program import BuildStats, NoProgram
from hotplate.programs.program_cache import ProgramCache
from hotplate.programs.variants import TOO_MANY_VARIANTS


def build(
    destination: Destination,
    staging: Path | None,
    max_workers: int,
    batch: dict[int, bytes],
    send: Callable[[Reply], None],
) -> None:
    """Build the pickled orders in `batch`, and reply to each as soon as its outcome is known."""
    waiting: dict[int, Order] = {}
    for number, data in batch.items():
        try:
            waiting[number] = portable.loads(data)
        except Exception:  # such as for a weight format of the user's
            send(Reply(number))
    orders = {id(order.request): order for order in waiting.values()}
    # A new one for each batch, which may bring the trace for a request that has failed without.
    programs = ProgramCache(
        DiskCache(destination.cache, staging=staging),
        destination.device,
        bundled_cache=None,
        autotune=False,
        graph_backend=None,
        tracer=lambda request, _: orders[id(request)].trace(),
        loads=False,
        max_workers=max_workers,
    )
    stats, since = BuildStats(), time.perf_counter()

    def reply(is_last: bool = False) -> None:
        nonlocal since
        for number, order in list(waiting.items()):
            program = programs.find(order.request, BuildStats())
            # The first variants of a closed family may still be compiling.
            if program is None or (program is TOO_MANY_VARIANTS and not is_last):
                continue
            failure = program if isinstance(program, NoProgram) else None
            if failure and failure.reason == CopyDiffers.REASON:
                failure = None
            now = time.perf_counter()
            send(Reply(number, failure, stats.built, now - since))
            stats.built, since = 0, now
            del waiting[number]

    try:
        programs.build([order.request for order in waiting.values()], stats, reply)
        reply(is_last=True)
    finally:
        programs.stop_workers()


def _die_with(supervisor: int) -> None:
    """Leave no orphans if the supervisor is killed outright, as Ray kills a replica's children."""
    while os.getppid() == supervisor:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    """Serve batches on the socket that is standard input. None asks for the next."""
    supervisor, staging = int(sys.argv[1]), Path(sys.argv[2])
    threading.Thread(target=_die_with, args=[supervisor], daemon=True).start()
    caller = Connection(os.dup(0))
    os.close(0)
    os.open(os.devnull, os.O_RDONLY)  # in its place, or compilers would inherit the socket
    os.set_inheritable(0, True)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            caller.send(None)
            destination, max_workers, batch = caller.recv()
            build(destination, staging, max_workers, batch, caller.send)
    os._exit(0)  # the supervisor cleans up, and torch takes a second to say goodbye


if __name__ == "__main__":
    main()
