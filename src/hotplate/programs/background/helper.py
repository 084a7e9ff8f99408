"""The helper's work: building a batch of orders into the disk cache, as any process would."""

import time
from collections.abc import Callable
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
