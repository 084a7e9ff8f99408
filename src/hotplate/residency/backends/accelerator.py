"""The backend for devices that `torch.accelerator` drives, such as Intel's GPUs."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from hotplate import forks
from hotplate.residency.backends.allocator import Allocator
from hotplate.residency.backends.streaming import StreamingBackend
from hotplate.residency.budget import Memory
from hotplate.residency.copies import Transfer


class AcceleratorBackend(StreamingBackend):
    """Uploads weights on a copy stream, and orders that against the compute stream by events."""

    def __init__(self, torch_device: torch.device) -> None:
        super().__init__(torch_device)
        self._allocator = Allocator(lambda: torch.accelerator.memory_stats(torch_device))
        self._copy_stream = torch.Stream(torch_device)
        self._compute_stream = torch.accelerator.current_stream(torch_device)
        # The helper thread stays on the copy stream, since what `with stream` restores is shared
        # between threads.
        self._copier = forks.Worker(
            "hotplate-copy", functools.partial(torch.accelerator.set_stream, self._copy_stream)
        )

    def memory(self) -> Memory:
        return self._allocator.memory(*torch.accelerator.get_memory_info(self.torch_device))

    def reset_peak(self) -> None:
        torch.accelerator.reset_peak_memory_stats(self.torch_device)

    def upload(self, destination: torch.Tensor, source: torch.Tensor) -> Transfer:
        # Queued kernels may still be reading what `destination` held before.
        queued = torch.accelerator.current_stream(self.torch_device).record_event()

        def copy() -> torch.Event:
            self._copy_stream.wait_event(queued)
            destination.copy_(source, non_blocking=True)
            return self._copy_stream.record_event()

        if not source.is_pinned():
            # The driver stages such a copy while its caller waits, so another thread has to ask.
            return _StreamTransfer(self._copier.submit(copy), self.torch_device)
        with self._copy_stream:
            event = copy()
        return _StreamTransfer(lambda: event, self.torch_device)

    def synchronize(self) -> None:
        self._copier.submit(int)()
        torch.accelerator.synchronize(self.torch_device)

    def release(self) -> None:
        torch.accelerator.empty_cache()

    def current(self) -> contextlib.AbstractContextManager[Any]:
        # Slots and freed memory are ordered against one stream, and callers may bring their own.
        if (stream := torch.accelerator.current_stream(self.torch_device)) != self._compute_stream:
            self.synchronize()
            self._compute_stream = stream
        return torch.accelerator.device_index(self.torch_device.index)

    def failed_allocations(self) -> int:
        return torch.accelerator.memory_stats(self.torch_device).get("num_ooms", 0)


@dataclass(frozen=True)
class _StreamTransfer:
    """An upload on the copy stream. `event` may block until the helper thread has queued it."""

    event: Callable[[], torch.Event]
    device: torch.device

    def wait(self) -> None:
        torch.accelerator.current_stream(self.device).wait_event(self.event())

    def synchronize(self) -> None:
        self.event().synchronize()
