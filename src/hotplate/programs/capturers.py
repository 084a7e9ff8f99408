"""What `Graphs` needs in order to capture, and the capturer for a device's own graphs.

The other capturer is `cpu_graph.Recorder`.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch

from hotplate.programs.first_use import FirstUseChecker

Replay = Callable[[], None]


class GraphBackend(Protocol):
    """A device's backend, as far as graphs need it."""

    torch_device: torch.device

    def capture(self, run: Callable[[], Any]) -> tuple[Replay, Any]:
        """Record the work of `run`. Return what replays it, and the outputs that a replay fills."""

    def synchronize(self) -> None:
        """Block until all queued work is done."""


class Capturer(GraphBackend, Protocol):
    """A way to capture graphs, with all in which those ways differ."""

    replays_on_device: bool  # a replay is only queued, and its graph holds device memory
    sees_all_writes: bool  # even one through `.data`, which raises no version counter
    max_forward_seconds: float  # a longer forward is not worth capturing


class WatchedCapturer:
    """Captures on a device, with a crash marker around each capture and its first replay.

    All graphs of one `name` share that marker, so after a crash none of them is tried.
    """

    replays_on_device = True
    sees_all_writes = False
    max_forward_seconds = math.inf

    def __init__(
        self,
        backend: GraphBackend,
        checker: FirstUseChecker,
        name: str,
        warn: Callable[[str], None],
    ) -> None:
        self._backend, self._checker, self._name, self._warn = backend, checker, name, warn
        self.torch_device = backend.torch_device

    def synchronize(self) -> None:
        self._backend.synchronize()

    def capture(self, run: Callable[[], Any]) -> tuple[Replay, Any]:
        if ban := self._checker.records.ban(self._name, "graph"):
            self._warn(ban.reason)
            raise RuntimeError(ban.reason)
        with self._checker.watching([self._name], "graph"):
            replay, outputs = self._backend.capture(run)
        has_run = False

        def watched() -> None:
            nonlocal has_run
            if has_run:
                return replay()
            has_run = True
            with self._checker.watching([self._name], "graph"):
                return replay()

        return watched, outputs
