"""What residency needs from a device: memory figures, copies, and captured graphs."""

import contextlib
import functools
import mmap
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from hotplate import forks, garbage
from hotplate.errors import OptionError
from hotplate.residency.allocator import Allocator, Memory
from hotplate.torch_private import own_cublas_workspace
from hotplate.weights.host import ram, usable_cores

_WORTH_A_THREAD = 16 << 20


class Transfer(Protocol):
    """A copy in flight. `torch.Event` is one."""

    def wait(self) -> None:
        """Make the work that is queued from now on wait for the copy."""

    def synchronize(self) -> None:
        """Block until the copy has read its source."""


class Device:
    """Any device that torch can copy a tensor to. It has no streams, and tells us nothing."""

    compiles = False
    streams = False  # True: `upload` works, and a byte buffer can be viewed as any dtype
    captures = False
    is_host = False
    workspace_bytes = 0  # what libraries may allocate for themselves in any pass

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device

    def memory(self) -> Memory | None:
        return None

    def reset_peak(self) -> None:
        """Start `Memory.peak` afresh."""

    def upload(self, destination: torch.Tensor, source: torch.Tensor) -> Transfer | None:
        """Start a copy that follows the work queued so far. None means that it is done."""
        raise NotImplementedError

    def read_ahead(self, buffer: torch.Tensor) -> Transfer | None:
        """Start bringing in a file's pages, on a device that computes with them where they are."""
        raise NotImplementedError

    def pin(self, buffer: torch.Tensor) -> Callable[[], None] | None:
        """Page-lock `buffer` in place. Return what undoes that, or None if it was refused."""
        return None

    def capture(self, run: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Record the device work of `run`. Return what replays it, and the outputs it fills."""
        raise NotImplementedError

    def synchronize(self) -> None:
        """Block until all queued work is done."""

    def release(self) -> None:
        """Hand freed memory back, so that other processes can use it."""

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """Make this the device that kernels are launched on."""
        return contextlib.nullcontext()

    def failed_allocations(self) -> int:
        """A count that rises when memory runs out, even if native code hides the cause."""
        return 0


class _ThreadTransfer:
    def __init__(self, worker: forks.Worker, copy: Callable[[], Any]) -> None:
        self.wait = self.synchronize = worker.submit(copy)


class Cpu(Device):
    """Under a budget, the weights' pages that are in this process stand for the device."""

    compiles = streams = is_host = True

    def __init__(self, torch_device: torch.device) -> None:
        super().__init__(torch_device)
        self._copier = forks.Worker("hotplate-copy")

    def memory(self) -> Memory:
        return Memory(0, *ram(), 0)

    def upload(self, destination: torch.Tensor, source: torch.Tensor) -> Transfer | None:
        if torch.get_num_threads() >= usable_cores():  # a thread would only get in compute's way
            destination.copy_(source)
            return None
        # numpy copies on this thread alone; torch would start a second team of OpenMP threads.
        into, data = destination.numpy(), source.numpy()
        return _ThreadTransfer(self._copier, lambda: into.__setitem__(..., data))

    def read_ahead(self, buffer: torch.Tensor) -> Transfer | None:
        if buffer.nbytes < _WORTH_A_THREAD:
            return None
        # One byte of each page, since MADV_WILLNEED reads only the start of a long range.
        return _ThreadTransfer(self._copier, buffer.numpy()[:: mmap.PAGESIZE].max)

    def synchronize(self) -> None:
        self._copier.submit(int)()


class Accelerator(Device):
    """A device that `torch.accelerator` drives, with a copy stream."""

    streams = True

    def __init__(self, torch_device: torch.device) -> None:
        super().__init__(torch_device)
        self._allocator = Allocator(lambda: torch.accelerator.memory_stats(torch_device))
        self._copy_stream = torch.Stream(torch_device)
        self._compute_stream = torch.accelerator.current_stream(torch_device)
        # It stays on that stream. What `with stream` restores is shared between threads.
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
    event: Callable[[], torch.Event]
    device: torch.device

    def wait(self) -> None:
        torch.accelerator.current_stream(self.device).wait_event(self.event())

    def synchronize(self) -> None:
        self.event().synchronize()


class Cuda(Accelerator):
    compiles = torch.version.hip is None
    captures = True
    workspace_bytes = 40 << 20  # cuBLAS, for each new thread and stream

    def __init__(self, torch_device: torch.device) -> None:
        super().__init__(torch_device)
        self._capture_stream = torch.Stream(torch_device)
        self._deferred: list[Callable[[], None]] | None = None  # a list while capturing

    def pin(self, buffer: torch.Tensor) -> Callable[[], None] | None:
        # torch's pinned allocator is 8 times slower than this, and rounds sizes up.
        runtime, address = torch.cuda.cudart(), buffer.data_ptr()
        portable = 1  # cudaHostRegisterPortable: pinned for every GPU of the process
        if int(runtime.cudaHostRegister(address, buffer.nbytes, portable)) != 0:
            # The runtime reports a refusal again at the next kernel launch. Let that be this one.
            with contextlib.suppress(RuntimeError):
                torch.zeros(1, device=self.torch_device).add_(1)
            return None

        def unpin() -> None:
            # Another thread may drop a model at any time, and a capture would not survive this.
            if (deferred := self._deferred) is not None:
                deferred.append(unpin)
                return
            self._copy_stream.synchronize()
            runtime.cudaHostUnregister(buffer.data_ptr())

        return unpin

    def capture(self, run: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        graph = torch.cuda.CUDAGraph()
        with self._side_stream():
            # cuBLAS and cuDNN set up per stream, which they cannot do while captured. And before
            # torch 2.14 a capture that fails leaves the allocator and the generator disturbed.
            with _refusing_synchronization():
                run()
            # A collection might destroy an old graph or program, which a capture forbids.
            with own_cublas_workspace(), garbage.paused():
                self.release()  # a capture that is short of memory cannot do this itself
                with self._allocator.capturing(graph):
                    graph.capture_begin(capture_error_mode="thread_local")
                    try:
                        outputs = run()
                    finally:
                        graph.capture_end()
        return graph.replay, outputs

    @contextlib.contextmanager
    def _side_stream(self) -> Iterator[None]:
        # The default stream cannot be captured, and `torch.cuda.graph` stays on its side stream
        # when a capture fails.
        self.synchronize()
        deferred: list[Callable[[], None]] = []
        try:
            self._deferred = deferred
            with self._capture_stream:
                yield
        finally:
            self._deferred = None
            self.synchronize()
            for unpin in deferred:
                unpin()


@contextlib.contextmanager
def _refusing_synchronization() -> Iterator[None]:
    # Warnings rather than errors, since the mode holds for every thread.
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            torch.cuda.set_sync_debug_mode("warn")
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        raise RuntimeError("its code waits for the GPU")


# The class that drives each type of device. Any other type gets plain copies.
DRIVERS: dict[str, type[Device]] = {"cpu": Cpu, "cuda": Cuda, "xpu": Accelerator}


def best_device() -> torch.device:
    return resolve_device(torch.accelerator.current_accelerator(check_available=True) or "cpu")


def resolve_device(given: str | int | torch.device) -> torch.device:
    """Return the device as its tensors name it, index included. Raise if it cannot be used."""
    try:
        name = given.strip().lower() if isinstance(given, str) else given
        device = torch.device(int(name) if isinstance(name, str) and name.isdecimal() else name)
    except (RuntimeError, TypeError, ValueError) as error:
        raise OptionError(f"device={given!r} is not a device; {_choices()}") from error
    if device.type == "meta":
        raise OptionError(f"device={given!r} holds no data; {_choices()}")
    try:
        return torch.empty(0, device=device).device
    except Exception as error:  # each backend has its own way to say that it is absent
        cause = str(error).strip().splitlines()[0].split(". ")[0]
        raise OptionError(f"device={given!r} is not available ({cause}); {_choices()}") from error


def _choices() -> str:
    found = torch.accelerator.current_accelerator(check_available=True)
    present = (
        [f"{found.type}:{i}" for i in range(torch.accelerator.device_count())] if found else []
    )
    return f"use one that is present: {', '.join([*present, 'cpu'])}"
