"""The builds of a round, and those for one program: its plain graph, and each rewritten one."""

import shutil
import uuid
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from hotplate.programs.compile_pool import CompilePool
from hotplate.programs.disk_cache import Kind
from hotplate.programs.failures import BuildFailed, reason_for
from hotplate.programs.guards import Guards
from hotplate.programs.job import CompileJob
from hotplate.programs.trace import Traced
from hotplate.programs.verdicts import PLAIN, blame


class _Build(NamedTuple):
    guards: Future[list[str]]
    folder: Path


class Batch:
    """The jobs of one round. Blocks that differ only in ways that tracing removes share a build."""

    def __init__(self, workers: CompilePool, folder: Path) -> None:
        self._workers, self._folder = workers, folder
        self._jobs: list[tuple[CompileJob, _Build]] = []

    def submit(self, job: CompileJob, name: str) -> _Build:
        for earlier, build in self._jobs:
            if earlier == job:
                return build
        folder = self.new_folder(name)
        self._jobs.append((job, build := _Build(self._workers.submit(job, folder), folder)))
        return build

    def new_folder(self, name: str) -> Path:
        return self._folder / f"{name}-{uuid.uuid4().hex}"


class Builds:
    def __init__(self, traced: Traced, batch: Batch, tunes: bool) -> None:
        self.traced, self._folder, self._tunes = traced, batch.new_folder("entry"), tunes
        self.faults: dict[str, str] = {}  # the rewrites that failed to build, and why
        self._plain = batch.submit(traced.job, PLAIN)
        self._rivals = {
            f"rival-{index}": (candidate, batch.submit(candidate.job, "rival"))
            for index, candidate in enumerate(traced.candidates)
        }

    @property
    def futures(self) -> list[Future[list[str]]]:
        return [self._plain.guards, *(build.guards for _, build in self._rivals.values())]

    def emptied(self) -> Path:
        """A folder for an entry that holds no program."""
        (folder := self._folder / "nothing").mkdir(parents=True)
        return folder

    def gather(self, sizes: list[int]) -> tuple[Path, Guards, dict[str, Any], Kind]:
        """Return what to publish, for a call with `sizes`. Raise if the plain build has failed.

        The guards hold for every rival, so a verdict never changes which calls a program takes.
        """
        reads, interface = self.traced.guards.reads, self.traced.interface
        own = self.traced.guards.sizes + self._plain.guards.result()
        shutil.copytree(self._plain.folder, self._folder / PLAIN)
        guards, rivals, lost, is_final = list(own), [], interface["lost"], self._tunes
        for name, (candidate, (future, folder)) in self._rivals.items():
            error = future.exception()
            if error is None and Guards({}, future.result()).accept_sizes(sizes):
                guards += future.result()
                shutil.copytree(folder, self._folder / name)
                rivals.append(
                    {"folder": name, "rewrites": candidate.rewrites, "stacks": candidate.stacks}
                )
                continue
            reason = reason_for(error, "compiling") if error else "it cannot handle these sizes"
            lost = blame(lost, candidate.rewrites, reason)
            if error:
                self.faults = blame(self.faults, candidate.rewrites, reason)
            is_final &= not isinstance(error, BuildFailed) or error.is_lasting
        if not is_final:  # a verdict would hold for good, and a later process may build them all
            return self._folder / PLAIN, Guards(reads, _distinct(own)), interface, Kind.PLAIN
        return (
            self._folder if rivals else self._folder / PLAIN,
            Guards(reads, _distinct(guards)),
            interface | {"rivals": rivals, "lost": lost},
            Kind.PROVISIONAL if rivals else Kind.TUNED,
        )


def _distinct(guards: list[str]) -> list[str]:
    return list(dict.fromkeys(guards))
