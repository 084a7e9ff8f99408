"""The program cache: what the rest of hotplate asks for a block's program."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from hotplate.digests import digest
from hotplate.errors import CacheError
from hotplate.options import build_timeout, cache_limit, records_folder
from hotplate.programs.autotune import Autotuner
from hotplate.programs.builder import Builder, Submit, Tracer, trace_request
from hotplate.programs.capturers import Capturer, GraphBackend, WatchedCapturer
from hotplate.programs.check_records import CheckRecords
from hotplate.programs.compile_pool import CompilePool
from hotplate.programs.disk_cache import DiskCache, Entry, EntryKind
from hotplate.programs.finder import Finder
from hotplate.programs.first_use import FirstUseChecker
from hotplate.programs.matmul import speeds
from hotplate.programs.program import BuildStats, Program, Request, usage_of
from hotplate.programs.rewrites import autotunes
from hotplate.programs.script import load_program
from hotplate.programs.shared_kernel import SharedKernel, key_of
from hotplate.programs.target import machine, target
from hotplate.programs.toolchain import build_environment, fingerprint


@functools.cache
def program_cache_for(
    folder: Path,
    device: torch.device,
    bundled_cache: DiskCache | None = None,
    autotune: bool = False,
    graph_backend: GraphBackend | None = None,
) -> "ProgramCache":
    """Return the process's cache for these settings, so that models share loaded programs."""
    return ProgramCache(DiskCache(folder), device, bundled_cache, autotune, graph_backend)


class ProgramCache:
    """Finds programs, and builds those that are missing.

    Args:
        disk_cache: Where new programs are stored.
        bundled_cache: A bundle's programs, which are looked at first.
        autotune: Whether to build and time rewritten programs, on a device that has them. Without
            it, only the winners of earlier autotuning are used.
        graph_backend: Lets autotuning time candidates as captured graphs.
        tracer: Turns a request into a graph.
        loads: False in a process that builds for another, and runs no program.
        max_workers: The most build processes, if fewer than the machine has room for.
    """

    def __init__(
        self,
        disk_cache: DiskCache,
        device: torch.device,
        bundled_cache: DiskCache | None,
        autotune: bool,
        graph_backend: GraphBackend | None,
        *,
        tracer: Tracer = trace_request,
        loads: bool = True,
        max_workers: int | None = None,
    ) -> None:
        self.device, self._target = device, target(device)
        self._disk_cache, self._bundled_cache = disk_cache, bundled_cache
        self._autotunes = autotune and autotunes(device)
        self._precompiled: set[str] = set()

        speeds.store_in(records_folder(disk_cache.folder))  # traces ask for them
        records = CheckRecords(records_folder(disk_cache.folder) / "checks" / machine(device))
        load = (lambda at: load_program(at, device)) if loads else None
        self._checker = FirstUseChecker(records, device, load)
        autotuner = Autotuner(self._checker, device, graph_backend) if self._autotunes else None
        # Asked for only when it matters, since a warm start must not look for compilers.
        toolchain = functools.cache(lambda: fingerprint(device.type))
        self._finder = Finder(
            disk_cache, bundled_cache, self._target, toolchain, self._checker, autotuner
        )
        self._builder = Builder(
            self._finder,
            device,
            lambda: CompilePool(device, disk_cache.folder),
            tracer,
            max_workers,
        )

    def check(self) -> None:
        """Raise if no program can be had. A warm cache needs no compiler, and no writing."""
        cache_limit(), build_timeout()  # each raises for a bad setting
        if not self._disk_cache.has_programs(self._target):
            self._disk_cache.require_writable()
            build_environment(self.device.type, self._disk_cache.folder / "toolchain")

    def find(self, request: Request, stats: BuildStats) -> Program | None:
        """Return the answer that this process or the disk has. None means that it needs a build."""
        return self._finder.find(request, stats)

    def build(
        self,
        requests: Sequence[Request],
        stats: BuildStats,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """Build, in parallel, what `requests` lack. Afterwards `find` has an answer for each.

        `on_progress` is called after each build, whether it has succeeded or not.
        """
        # Compiling may add a guard that shuts out a request, which then needs another round.
        while missing := [request for request in requests if not self.find(request, stats)]:
            with self._builder.round(stats, on_progress) as submit:
                submit(missing, stats)

    def build_kernels(self, kernels: Sequence[SharedKernel], stats: BuildStats) -> str:
        """Build and load shared kernels apart from any program. Say why one fails, or return ""."""
        names = [kernel.name for kernel in kernels]
        self._builder.build_kernels(names, stats)
        return self._finder.kernels.obstacle(names)

    def building(self, stats: BuildStats) -> contextlib.AbstractContextManager[Submit]:
        """Open a round of builds, whose time goes to `stats`. Leaving it waits for all of them."""
        return self._builder.round(stats, lambda: None)

    def start_worker(self) -> None:
        """Start a build process, which imports the compiler while requests are being gathered."""
        self._builder.start_worker()

    def stop_workers(self) -> None:
        """Stop the build processes, which hold RAM and device memory."""
        self._builder.stop_workers()

    def needs_precompile(self, pipeline: str) -> bool:
        """Whether no process has built `pipeline`'s programs yet, and this one could."""
        if pipeline in self._precompiled:
            return False
        is_bundled = self._bundled_cache and self._bundled_cache.has_programs(self._target)
        mark = digest(pipeline, self._autotunes)
        with contextlib.suppress(CacheError):
            if not is_bundled and not self._disk_cache.has_mark(self._target, mark):
                self._disk_cache.require_writable()
                return True
        self._precompiled.add(pipeline)
        return False

    def mark_precompiled(self, pipeline: str) -> None:
        self._precompiled.add(pipeline)
        self._disk_cache.mark(self._target, digest(pipeline, self._autotunes))

    def entries_for(self, stats: BuildStats) -> list[Entry]:
        """Return what to put in a bundle: the programs that `stats` used, and the bundled ones."""
        found: list[Entry] = []
        for key in sorted({key for key, _ in stats.used}):
            for entry in self._disk_cache.entries(self._target, key):
                is_used = usage_of(key, entry.guards) in stats.used
                found += [entry] if is_used and self._can_be_bundled(entry) else []
        kernels = {name for entry in found for name in entry.interface.kernels}
        for key in sorted(map(key_of, kernels)):
            found += filter(self._can_be_bundled, self._disk_cache.entries(self._target, key))
        if bundled := self._bundled_cache:
            return [*filter(bundled.verify, bundled.every_entry()), *found]
        return found

    def _can_be_bundled(self, entry: Entry) -> bool:
        return entry.kind is not EntryKind.FAILED and self._disk_cache.verify(entry)

    def capturer(self, backend: GraphBackend, model: str, warn: Callable[[str], None]) -> Capturer:
        """Return a capturer that refuses a kind of `model` whose graph has crashed here before."""
        return WatchedCapturer(backend, self._checker, digest("graph", self._target, model), warn)
