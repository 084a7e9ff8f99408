"""The backend for CUDA and ROCm: an accelerator that also pins memory and captures graphs."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hotplate import garbage
from hotplate.residency.backends.accelerator import AcceleratorBackend
from hotplate.residency.backends.base import GraphKind
from hotplate.torch_private import own_cublas_workspace


class CudaBackend(AcceleratorBackend):
    """Drives one GPU."""

    compiles = torch.version.hip is None
    graph_kind = GraphKind.DEVICE
    convolutions_copy = True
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
        """Run on the capture stream, and put off all unpinning until the end."""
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
    """Raise at the end if the code inside has waited for the GPU, which a capture forbids."""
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
