"""The builds for one program: its plain graph, and each rewritten one."""

import shutil
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from hotplate.programs.failures import reason_for
from hotplate.programs.guards import Guards
from hotplate.programs.trace import Traced
from hotplate.programs.verdicts import PLAIN, blame
from hotplate.programs.workers import Workers


class Builds:
    def __init__(self, traced: Traced, folder: Path, workers: Workers) -> None:
        self.traced, self._folder = traced, folder
        self._plain = workers.submit(traced.job, folder / PLAIN)
        self._rivals = {
            f"rival-{index}": (candidate, workers.submit(candidate.job, folder / f"rival-{index}"))
            for index, candidate in enumerate(traced.candidates)
        }

    @property
    def futures(self) -> list[Future[list[str]]]:
        return [self._plain, *(future for _, future in self._rivals.values())]

    def gather(self, sizes: list[int]) -> tuple[Path, Guards, dict[str, Any]]:
        """Return what to publish, for a call with `sizes`. Raise if the plain build has failed.

        The guards hold for every rival, so a verdict never changes which calls a program takes.
        """
        guards = self.traced.guards.sizes + self._plain.result()
        rivals, lost = [], self.traced.interface["lost"]
        for name, (candidate, future) in self._rivals.items():
            error = future.exception()
            if error is None and Guards({}, future.result()).accept_sizes(sizes):
                guards += future.result()
                rivals.append(
                    {"folder": name, "rewrites": candidate.rewrites, "stacks": candidate.stacks}
                )
                continue
            reason = reason_for(error, "compiling") if error else "it cannot handle these sizes"
            lost = blame(lost, candidate.rewrites, reason)
            shutil.rmtree(self._folder / name, ignore_errors=True)
        return (
            self._folder if rivals else self._folder / PLAIN,
            Guards(self.traced.guards.reads, list(dict.fromkeys(guards))),
            self.traced.interface | {"rivals": rivals, "lost": lost},
        )
