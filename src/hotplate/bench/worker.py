"""The process that runs one job: `python -m hotplate.bench.worker DESCRIPTOR`.

The descriptor is a connection to the harness. It brings the job, and takes the figures as they
come, so that a crash or a timeout loses only the later ones.
"""

import json
import pickle
import sys
from collections.abc import Generator, Iterator
from multiprocessing.connection import Connection

import torch

from hotplate.bench.results import Figures
from hotplate.errors import HotplateError

# A measurement that yields this sleeps. The `yield` then says whether it gets another turn.
PAUSE: Figures = {"pause": True}

Running = Generator[Figures, bool | None, None]


def main(descriptor: int) -> None:
    harness = Connection(descriptor)
    running, again = start(harness.recv_bytes()), None
    while True:
        figures = None
        for figures in until_pause(running, again):
            harness.send_bytes(json.dumps(figures).encode())
        if figures != PAUSE:
            return
        again = harness.recv()


def start(pickled: bytes) -> Running:
    """Run a pickled `(measurement, job)`."""
    measurement, job = pickle.loads(pickled)
    if job.settings.device.type in ("cuda", "xpu"):
        torch.accelerator.set_device_index(job.settings.device)
    yield from measurement(job)


def until_pause(running: Running, again: bool | None) -> Iterator[Figures]:
    """Yield figures up to and including the next `PAUSE`, or the reason of a failure."""
    try:
        with torch.no_grad():
            yield (figures := running.send(again))
            while figures != PAUSE:
                yield (figures := next(running))
    except StopIteration:
        return
    except Exception as error:
        kind = "" if isinstance(error, HotplateError) else f"{type(error).__name__}: "
        yield {"reason": kind + str(error).strip().partition("\n")[0]}
        raise


if __name__ == "__main__":
    main(int(sys.argv[1]))
