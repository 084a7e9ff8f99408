"""Comparing the speed of functions on a device."""

import contextlib
import math
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from hotplate.programs.graphs import Capturer

_ROUNDS = 5
_SAMPLE_SECONDS = 3e-3  # long beside the wait for the device
_MOST_REPEATS = 50


def seconds(runs: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """Each one's best time. They take turns, so that a change of clock speed hits all alike."""
    estimate = max(_time(run, 1, device) for run in runs)
    repeats = min(_MOST_REPEATS, math.ceil(_SAMPLE_SECONDS / estimate))
    rounds = [[_time(run, repeats, device) for run in runs] for _ in range(_ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def as_replays(
    runs: Sequence[Callable[[], object]], capturer: "Capturer | None"
) -> Sequence[Callable[[], object]]:
    """Each as a captured graph, as in a real step, where launching its kernels costs nothing."""
    if capturer and not capturer.is_host:
        # Each graph keeps its activations. Blocks too large for that outlast their launches anyway.
        with contextlib.suppress(RuntimeError):
            return [capturer.capture(run)[0] for run in runs]
    return runs


def _time(run: Callable[[], object], repeats: int, device: torch.device) -> float:
    wait(device)
    start = perf_counter()
    for _ in range(repeats):
        run()
    wait(device)
    return (perf_counter() - start) / repeats


def wait(device: torch.device) -> None:
    """For computation alone: weights may be arriving on another stream."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
