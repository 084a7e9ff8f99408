"""Waits for a device, and compares the speed of functions on it."""

import math
from collections.abc import Callable, Sequence
from time import perf_counter

import torch

_ROUNDS = 5
_SAMPLE_SECONDS = 3e-3  # long beside the wait for the device
_MOST_REPEATS = 50


def seconds(runs: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """Return each run's best time. They take turns, so a change of clock speed hits all alike."""
    estimate = max(_time(run, 1, device) for run in runs)
    repeats = min(_MOST_REPEATS, math.ceil(_SAMPLE_SECONDS / estimate))
    rounds = [[_time(run, repeats, device) for run in runs] for _ in range(_ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def _time(run: Callable[[], object], repeats: int, device: torch.device) -> float:
    wait(device)
    start = perf_counter()
    for _ in range(repeats):
        run()
    wait(device)
    return (perf_counter() - start) / repeats


def wait(device: torch.device) -> None:
    """Wait for the compute stream alone, since weights may be arriving on another."""
    if is_accelerator(device):
        torch.accelerator.current_stream(device).synchronize()


def is_accelerator(device: torch.device) -> bool:
    """Whether `torch.accelerator` drives `device`, which then has streams and an allocator."""
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type
