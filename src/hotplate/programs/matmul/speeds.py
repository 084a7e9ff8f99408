"""How fast each way to multiply matrices is on this CPU, as a multiple of float32's speed.

The choices that follow change an image by rounding. So a speed is measured once and stored, and the
first that is stored holds for every process that shares the cache:

    speeds/MACHINE/NAME    a number
"""

import contextlib
import functools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import thread_time

import torch
import torch.nn.functional as F

from hotplate.digests import digest
from hotplate.folders import draft_of
from hotplate.programs.convolution.direct import has_onednn
from hotplate.programs.matmul.algorithms import (
    DirectMatmul,
    IntegerMatmul,
    Matmul,
    StrassenMatmul,
)
from hotplate.programs.target import machine
from hotplate.torch_private import onednn_computes_in

STRASSEN_WIDTH = 1536  # of the square weight on which it is measured
_WIDTH, _ROWS = 768, 384
# Other work only ever adds time. So the best turn counts, once two more have come close to it.
_FEWEST_TURNS, _MOST_TURNS, _CLOSE = 5, 40, 1.03
_MOST_SECONDS = 1.0

_folder: Path | None = None


def store_in(records: Path) -> None:
    """From now on keep speeds in this folder of the cache."""
    global _folder
    _folder = records


def speed(name: str) -> float:
    """Return the speed of "bfloat16", "float16", "int8" or "strassen". 0 means very slow."""
    if has_onednn(torch.float32):
        if name.endswith("16") and not onednn_computes_in(getattr(torch, name)):
            return 0.0
    elif not name.endswith("16"):
        return 0.0
    return _stored(_folder, name) if _folder else _measured(name)


@functools.cache
def _stored(records: Path, name: str) -> float:
    hardware = digest(machine(torch.device("cpu")), torch.__version__)[:12]
    file = records / "speeds" / hardware / name
    if (found := _read(file)) is not None:
        return found
    measured = _measured(name)
    with contextlib.suppress(OSError):  # another process was first, or the cache is read-only
        file.parent.mkdir(parents=True, exist_ok=True)
        with draft_of(file) as draft:
            draft.write_text(repr(measured))
            try:
                os.link(draft, file)
            except OSError:
                if _read(file) is None:  # it is damaged, or this file system has no links
                    draft.replace(file)
    return measured if (found := _read(file)) is None else found


def _read(file: Path) -> float | None:
    with contextlib.suppress(OSError, ValueError):
        if 0 <= (number := float(file.read_text())) < math.inf:
            return number
    return None


@functools.cache
def _measured(name: str) -> float:
    """Measure the CPU time of one core. A team of threads would wait for other programs."""
    # The caller may be tracing. A new thread has none of its modes, and no autocast.
    with ThreadPoolExecutor(1) as racer, ThreadPoolExecutor(1) as other:
        usual = racer.submit(torch.get_num_threads).result()
        # This sets the count of the calling thread, and of those that start later.
        racer.submit(torch.set_num_threads, 1).result()
        other.submit(torch.set_num_threads, usual).result()
        return racer.submit(_race, name).result()


def _race(name: str) -> float:
    width = STRASSEN_WIDTH if name == "strassen" else _WIDTH
    # Not random, which would advance the user's generator.
    weight = torch.ones(width, width, dtype=torch.float32, device="cpu")
    x = weight[:_ROWS].clone()

    def prepared(kind: type[Matmul], dtype: torch.dtype = torch.float32) -> Callable[[], object]:
        matmul = kind(width, width)
        form = matmul.prepare(weight.to(dtype), _ROWS)
        return functools.partial(matmul.multiply, x.to(dtype), form, None)

    def plain(dtype: torch.dtype) -> Callable[[], object]:
        return functools.partial(F.linear, x.to(dtype), weight.to(dtype))

    if name == "strassen":
        run = prepared(StrassenMatmul)
    else:
        run = prepared(IntegerMatmul, torch.int8) if name == "int8" else plain(getattr(torch, name))
    return _ratio(
        prepared(DirectMatmul) if has_onednn(torch.float32) else plain(torch.float32), run
    )


def _ratio(*runs: Callable[[], object]) -> float:
    """Time two functions in turns, and return how many times as fast the second is."""
    times: list[list[float]] = [[], []]
    for turn in range(1, _MOST_TURNS + 1):
        for run, own in zip(runs, times, strict=True):
            start = thread_time()
            run()
            own.append(thread_time() - start)
            own.sort()
        is_steady = turn >= _FEWEST_TURNS and all(own[2] <= _CLOSE * own[0] for own in times)
        if is_steady or (turn > 1 and sum(map(sum, times)) > _MOST_SECONDS):
            break
    return round(times[0][0] / times[1][0], 3)
