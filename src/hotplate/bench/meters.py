"""Measuring time and memory."""

import gc
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
from torch.nn import functional

from hotplate.bench.settings import Settings

# CUDA graphs, ours and torch.compile's, are captured during the first few steps.
WARM_UP_STEPS = 5
_MOST_CPU_WARM_UP_SECONDS = 3


def seconds(device: torch.device, work: Callable[[], object], times: int = 1) -> float:
    """The mean time of `work`. Only the ends wait for the device, as in a denoising loop."""
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(times):
        work()
    _synchronize(device)
    return (time.perf_counter() - start) / times


def median_seconds(
    device: torch.device, work: Callable[[], object], rounds: int, times: int = 1
) -> float:
    """The median of `rounds` timings, each the mean of `times` calls."""
    return statistics.median(seconds(device, work, times) for _ in range(rounds))


def warm_up(device: torch.device, step: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Return the output of the last step. A CPU's long steps have little to warm, and end early."""
    deadline = time.perf_counter() + _MOST_CPU_WARM_UP_SECONDS
    for _ in range(WARM_UP_STEPS):
        output = step()
        if device.type == "cpu" and time.perf_counter() > deadline:
            break
    return output


def steady_seconds(device: torch.device, step: Callable[[], object], settings: Settings) -> float:
    """Warm up, and return the median time of a step."""
    seconds(device, step, WARM_UP_STEPS)
    return median_seconds(device, step, settings.rounds, settings.round_steps)


def link_speed(device: torch.device) -> float:
    """Bytes per second from pinned memory to the device. On a CPU, those of memcpy."""
    size = 256 << 20  # past any processor's cache
    source = torch.ones(size, dtype=torch.uint8, pin_memory=device.type in ("cuda", "xpu"))
    destination = torch.zeros(size, dtype=torch.uint8, device=device)

    def copy() -> None:
        if device.type == "cpu":  # torch would copy on every core
            destination.numpy()[...] = source.numpy()
        else:
            destination.copy_(source, non_blocking=True)

    return size / min(seconds(device, copy, 2) for _ in range(4))


class PeakMemory:
    """The most device memory that was allocated since this object was made."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.is_counted = device.type in ("cuda", "xpu")  # their allocators keep statistics
        self.allocated = self.reserved = 0
        if self.is_counted:
            torch.accelerator.empty_cache()
            torch.accelerator.reset_peak_memory_stats(device)

    def read(self) -> None:
        """Update the figures. Call it often: hotplate resets the peak to measure activations."""
        if self.is_counted:
            peak = torch.accelerator.max_memory_allocated(self._device)
            self.allocated = max(self.allocated, peak)
            self.reserved = torch.accelerator.memory_reserved(self._device)


def host_bytes() -> int:
    """The resident size of this process."""
    gc.collect()
    return psutil.Process().memory_info().rss


def peak_host_bytes() -> int:
    """The largest resident size so far. `getrusage` would count the parent's peak too."""
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) << 10 if found else host_bytes()


def library_bytes(device: torch.device, dtype: torch.dtype) -> int:
    """Host RAM with the device's kernel libraries loaded, which no contender is charged for."""
    sample = torch.ones(8, 8, 64, 64, device=device, dtype=dtype)
    functional.linear(sample, sample[0, 0])
    functional.conv2d(sample, sample[:, :, :3, :3])
    functional.scaled_dot_product_attention(sample, sample, sample)
    return host_bytes()


def weight_bytes(module: torch.nn.Module) -> int:
    return sum(map(_stored_bytes, [*module.parameters(), *module.buffers()]))


def _stored_bytes(tensor: torch.Tensor) -> int:
    # A torchao tensor's `nbytes` is that of the floats that it stands for.
    if not hasattr(tensor, "__tensor_flatten__"):
        return tensor.nbytes
    return sum(_stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
