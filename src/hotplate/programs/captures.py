"""Capturing a graph in such a way that a crash is remembered, as that of a program is."""

from collections.abc import Callable
from typing import Any

from hotplate.programs.graphs import Capturer
from hotplate.programs.verdicts import Judge


class WatchedCapturer:
    """Watches each capture and its first replay. All graphs of one `name` share their fate."""

    def __init__(
        self, device: Capturer, judge: Judge, name: str, warn: Callable[[str], None]
    ) -> None:
        self._device, self._judge, self._name, self._warn = device, judge, name, warn
        self.torch_device, self.is_host = device.torch_device, device.is_host

    def synchronize(self) -> None:
        self._device.synchronize()

    def capture(self, run: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        if objection := self._judge.checks.objection(self._name, "graph"):
            self._warn(objection.reason)
            raise RuntimeError(objection.reason)
        with self._judge.watching([self._name], "graph"):
            replay, outputs = self._device.capture(run)
        has_run = False

        def watched() -> None:
            nonlocal has_run
            if has_run:
                return replay()
            has_run = True
            with self._judge.watching([self._name], "graph"):
                return replay()

        return watched, outputs
