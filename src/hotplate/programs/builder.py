"""Builds missing programs in rounds: traces each, compiles all in parallel, and stores them."""

import contextlib
import dataclasses
import functools
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm.auto import tqdm

from hotplate import forks
from hotplate.errors import CacheError, HotplateError
from hotplate.options import cache_limit
from hotplate.programs.agreement import tolerance_for
from hotplate.programs.compile_pool import CompilePool
from hotplate.programs.disk_cache import PLAIN_FOLDER, DiskCache, Entry, EntryKind
from hotplate.programs.failures import BuildFailed, reason_for
from hotplate.programs.finder import Finder
from hotplate.programs.guards import Guards
from hotplate.programs.interface import BuiltCandidate, Interface, Losses, add_loss
from hotplate.programs.job import CompileJob
from hotplate.programs.program import BuildStats, Request
from hotplate.programs.shadow import fake_mode_lock
from hotplate.programs.shared_kernel import SharedKernel
from hotplate.programs.target import compiles_on_device
from hotplate.programs.trace import Traced, TraceFailed, trace
from hotplate.programs.variants import Variants

# Traces the requests that lack a program, and starts their builds.
Submit = Callable[[Sequence[Request], BuildStats], None]
# Given a request and whether to add candidates, it returns what to compile or raises `TraceFailed`.
Tracer = Callable[[Request, bool], Traced]


def trace_request(request: Request, autotunes: bool) -> Traced:
    """The usual `Tracer`, for a request that holds its block."""
    with fake_mode_lock():
        return trace(request.block, request.call, autotunes)


class _Compilation(NamedTuple):
    """One graph in a worker's hands."""

    guards: Future[list[str]]  # those that compiling adds
    folder: Path


@dataclass(eq=False)
class _KernelBuild:
    """The build of one shared kernel."""

    kernel: SharedKernel
    stats: BuildStats
    plain: _Compilation

    @property
    def futures(self) -> list[Future[list[str]]]:
        return [self.plain.guards]


@dataclass(eq=False)
class _Build:
    """All that is compiled for one request: its plain graph, and each candidate's."""

    request: Request
    stats: BuildStats
    traced: Traced
    autotunes: bool
    folder: Path  # where its entry is assembled
    plain: _Compilation
    candidates: list[_Compilation]  # in the order of `traced.candidates`
    kernels: list[_KernelBuild]  # those that it needs, and that were missing

    @property
    def futures(self) -> list[Future[list[str]]]:
        kernels = (each.plain for each in self.kernels)
        return [each.guards for each in (self.plain, *self.candidates, *kernels)]


class _StagedEntry(NamedTuple):
    """What a finished build has to publish."""

    folder: Path
    guards: Guards
    interface: Interface
    kind: EntryKind


class _Round:
    """The builds that run together, and the staging folder that they write to."""

    def __init__(self, disk_cache: DiskCache, on_progress: Callable[[], None]) -> None:
        self.on_progress = on_progress  # called whenever the finder may have new answers
        self.builds: list[_Build] = []
        self.kernels: dict[str, _KernelBuild] = {}
        self._disk_cache = disk_cache
        self._taken: set[_Build | _KernelBuild] = set()
        self._staging: Path | None = None
        self._jobs: list[tuple[CompileJob, _Compilation]] = []

    def covers(self, request: Request) -> bool:
        """Whether a program that is being built is expected to fit `request`."""
        same_key = (each for each in self.builds if each.request.key == request.key)
        return any(request.fits(each.traced.guards) for each in same_key)

    def new_folder(self, name: str) -> Path:
        self._staging = self._staging or self._disk_cache.stage()
        return self._staging / f"{name}-{uuid.uuid4().hex}"

    def compile(self, pool: CompilePool, job: CompileJob, name: str) -> _Compilation:
        """Start `job`, unless an equal one runs: tracing removes some differences of blocks."""
        for earlier, compilation in self._jobs:
            if earlier == job:
                return compilation
        folder = self.new_folder(name)
        self._jobs.append((job, compilation := _Compilation(pool.submit(job, folder), folder)))
        return compilation

    def take_finished(self) -> Iterator[_Build | _KernelBuild]:
        """Yield, once, each build whose graphs have compiled or failed, after its kernels."""
        done = {future for future in self._futures() if future.done()}
        for build in self._builds():
            if build not in self._taken and done.issuperset(build.futures):
                self._taken.add(build)
                yield build

    def as_finished(self) -> Iterator[_Build | _KernelBuild]:
        """Wait for the remaining builds, and take each as it finishes."""
        for _ in as_completed(self._futures()):
            yield from self.take_finished()

    def remaining(self) -> int:
        return len(self._builds()) - len(self._taken)

    def _builds(self) -> list[_Build | _KernelBuild]:
        return [*self.kernels.values(), *self.builds]

    def _futures(self) -> set[Future[list[str]]]:
        return {future for build in self._builds() for future in build.futures}

    def close(self) -> None:
        if self._staging:
            shutil.rmtree(self._staging, ignore_errors=True)


class Builder:
    """Owns the build processes, and tells `finder` what becomes of each request."""

    def __init__(
        self,
        finder: Finder,
        device: torch.device,
        new_pool: Callable[[], CompilePool],
        tracer: Tracer,
        max_workers: int | None,
    ) -> None:
        self._finder, self._disk_cache = finder, finder.disk_cache
        self._device, self._new_pool = device, new_pool
        self._pool: CompilePool | None = None
        self._tracer, self._max_workers, self._variants = tracer, max_workers, Variants()
        forks.in_child(self, Builder._disown_workers)

    @contextlib.contextmanager
    def round(self, stats: BuildStats, on_progress: Callable[[], None]) -> Iterator[Submit]:
        """Trace what is submitted at once, and wait for all the builds on leaving."""
        with self._round(stats, on_progress) as current:
            yield functools.partial(self._submit, current)

    def build_kernels(self, names: Sequence[str], stats: BuildStats) -> None:
        """Build those of these shared kernels that are missing, in a round of their own."""
        with self._round(stats, lambda: None) as current:
            self._submit_kernels(current, names, stats)

    @contextlib.contextmanager
    def _round(self, stats: BuildStats, on_progress: Callable[[], None]) -> Iterator[_Round]:
        current, began = _Round(self._disk_cache, on_progress), time.perf_counter()
        try:
            with (
                contextlib.closing(current),
                tqdm(desc="compiling", unit="program", leave=False) as bar,
            ):
                yield current
                bar.total = current.remaining()
                for build in current.as_finished():
                    self._finish(current, build)
                    bar.update()
        except BaseException:
            self.stop_workers()
            raise
        stats.build_seconds += time.perf_counter() - began  # a failure takes as long
        if compiles_on_device(self._device):  # a worker holds device memory for as long as it lives
            self.stop_workers()
        if current.builds:
            self._disk_cache.trim(cache_limit(), keep=self._finder.opened)

    def _submit(self, current: _Round, requests: Sequence[Request], stats: BuildStats) -> None:
        def is_missing(request: Request) -> bool:
            return not current.covers(request) and not self._finder.find(request, stats)

        if not (keys := {request.key for request in requests if is_missing(request)}):
            return
        try:
            pool = self._pool_for(len(current.builds) + len(keys))
            for request in filter(is_missing, requests):  # each build may cover later requests
                autotunes = self._finder.autotunes(request)
                if traced := self._trace(request, autotunes):
                    # First, since they take longest.
                    kernels = self._submit_kernels(current, traced.interface.kernels, stats)
                    folder = current.new_folder("entry")
                    plain = current.compile(pool, traced.job, PLAIN_FOLDER)
                    others = [current.compile(pool, c.job, "candidate") for c in traced.candidates]
                    build = _Build(
                        request, stats, traced, autotunes, folder, plain, others, kernels
                    )
                    current.builds.append(build)
                # Not only once all are traced: a process that is stopped would lose them.
                for finished in current.take_finished():
                    self._finish(current, finished)
        except HotplateError as error:
            for request in filter(is_missing, requests):
                self._finder.add_failure(request, str(error))

    def _submit_kernels(
        self, current: _Round, names: Sequence[str], stats: BuildStats
    ) -> list[_KernelBuild]:
        """Start the builds that these kernels need, and return all that are under way for them."""
        finder, before = self._finder.kernels, self._finder.kernels.loaded
        for kernel in finder.missing(name for name in names if name not in current.kernels):
            pool = self._pool_for(len(current.builds) + len(current.kernels) + 1)
            compilation = current.compile(pool, kernel.job(), kernel.key)
            current.kernels[kernel.name] = _KernelBuild(kernel, stats, compilation)
        stats.loaded += finder.loaded - before
        return [current.kernels[name] for name in names if name in current.kernels]

    def _trace(self, request: Request, autotunes: bool) -> Traced | None:
        """Return what to compile, or None after telling the finder why there is nothing."""
        try:
            traced = self._tracer(request, autotunes)
        except TraceFailed as error:
            self._finder.add_failure(request, str(error), error.guards)
            return None
        if not self._variants.admit(request, traced.guards):
            self._finder.close_family(request)
            return None
        return traced

    def _finish(self, current: _Round, build: _Build | _KernelBuild) -> None:
        if isinstance(build, _KernelBuild):
            self._finish_kernel(build)
        else:
            self._finish_program(build)
        current.on_progress()

    def _finish_program(self, build: _Build) -> None:
        """Publish a build, or its failure if that would happen again."""
        request, traced = build.request, build.traced
        try:
            staged, faults = _assemble(build)
            entry = self._publish(request.key, staged)
        except Exception as error:
            failed = _StagedEntry(build.folder, traced.guards, traced.interface, EntryKind.FAILED)
            reason = self._record_failure(request.key, failed, error)
            self._finder.add_failure(request, reason, traced.guards)
        else:
            build.stats.built += 1
            self._finder.add_built(request, entry, faults)

    def _finish_kernel(self, build: _KernelBuild) -> None:
        kernel, (guards, built) = build.kernel, build.plain
        # A folder of its own, since kernels with equal jobs share a compilation.
        folder = built.with_name(f"entry-{kernel.key}")
        interface = Interface((), tolerance_for(()))
        staged = _StagedEntry(folder, Guards({}, []), interface, EntryKind.FAILED)
        try:
            finished = staged._replace(guards=Guards({}, guards.result()), kind=EntryKind.PLAIN)
            shutil.copytree(built, folder)
            entry = self._publish(kernel.key, finished)
        except Exception as error:
            reason = self._record_failure(kernel.key, staged, error)
            self._finder.kernels.add_failure(kernel, reason)
        else:
            build.stats.built += 1
            self._finder.kernels.add_built(kernel, entry)

    def _record_failure(self, key: str, failed: _StagedEntry, error: Exception) -> str:
        """Return the reason for `error`, and publish `failed` with it if it would happen again."""
        reason = str(error) if isinstance(error, HotplateError) else reason_for(error, "compiling")
        if isinstance(error, BuildFailed) and error.is_lasting:
            interface = dataclasses.replace(failed.interface, failure=reason)
            with contextlib.suppress(CacheError, OSError):
                failed.folder.mkdir(parents=True)
                self._publish(key, failed._replace(interface=interface))
        return reason

    def _publish(self, key: str, staged: _StagedEntry) -> Entry:
        interface = dataclasses.replace(staged.interface, toolchain=self._finder.toolchain())
        return self._disk_cache.publish(
            staged.folder, self._finder.target, key, staged.guards, interface, staged.kind
        )

    # The build processes

    def start_worker(self) -> None:
        with contextlib.suppress(HotplateError):  # the round meets it again, and reports it
            self._pool_for(1)

    def stop_workers(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            pool.close()

    def _pool_for(self, jobs: int) -> CompilePool:
        """Return the pool, with processes for `jobs`. Raise if their results could not be used."""
        self._disk_cache.require_writable()
        if reason := self._disk_cache.why_noexec():
            raise CacheError(reason)
        if self._pool is None:
            self._pool = self._new_pool()
        self._pool.expect(jobs, self._max_workers)
        return self._pool

    def _disown_workers(self) -> None:
        """After a fork they are the parent's, to use and to stop."""
        self._pool = None


def _assemble(build: _Build) -> tuple[_StagedEntry, Losses]:
    """Gather a build's files into one entry. Also return the rewrites that failed to compile.

    It raises if the plain graph has failed. The entry's guards hold for every candidate, so that
    autotuning never changes which calls a program takes.
    """
    traced, plain_folder = build.traced, build.folder / PLAIN_FOLDER
    plain_guards = guards = traced.guards.with_sizes(build.plain.guards.result())
    shutil.copytree(build.plain.folder, plain_folder)
    built, lost, faults = [], traced.interface.lost, dict[str, str]()
    is_complete = build.autotunes
    for index, (future, folder) in enumerate(build.candidates):
        candidate, name = traced.candidates[index], f"candidate-{index}"
        if error := future.exception():
            reason = reason_for(error, "compiling")
            lost = add_loss(lost, candidate.rewrites, reason)
            faults = add_loss(faults, candidate.rewrites, reason)
            is_complete &= not isinstance(error, BuildFailed) or error.is_lasting
        elif Guards({}, future.result()).accept_sizes(build.request.call.sizes):
            guards = guards.with_sizes(future.result())
            shutil.copytree(folder, build.folder / name)
            built.append(BuiltCandidate(name, candidate.rewrites, candidate.stacks))
        else:
            lost = add_loss(lost, candidate.rewrites, "it cannot handle these sizes")
    if not is_complete:  # a result would hold for good, and a later process may build them all
        return _StagedEntry(plain_folder, plain_guards, traced.interface, EntryKind.PLAIN), faults
    interface = dataclasses.replace(traced.interface, candidates=built, lost=lost)
    if built:
        return _StagedEntry(build.folder, guards, interface, EntryKind.CANDIDATES), faults
    return _StagedEntry(plain_folder, guards, interface, EntryKind.TUNED), faults
