"""Finds the program for a request: among those in this process, then in the disk caches.

A program that is new to this machine is handed out with a `first_use` function, since only the
block's runner has the real inputs on which it can be checked and autotuned.
"""

import dataclasses
import functools
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from hotplate.errors import CacheError, HotplateWarning
from hotplate.programs.autotune import Autotuner
from hotplate.programs.disk_cache import DiskCache, Entry, EntryKind
from hotplate.programs.failures import reason_for
from hotplate.programs.first_use import CodeFiles, EagerReference, FirstUseChecker, Inconclusive
from hotplate.programs.guards import Guards
from hotplate.programs.interface import ALL_REWRITES, Losses, add_loss
from hotplate.programs.kernel_finder import KernelFinder
from hotplate.programs.program import (
    BuildStats,
    NativeProgram,
    NoProgram,
    Program,
    Request,
    SampleCall,
    usage_of,
)
from hotplate.programs.variants import TOO_MANY_VARIANTS


class Finder:
    """Holds every answer that this process has for a request, and loads more from disk."""

    def __init__(
        self,
        disk_cache: DiskCache,
        bundled_cache: DiskCache | None,
        target: str,
        toolchain: Callable[[], str | None],
        checker: FirstUseChecker,
        autotuner: Autotuner | None,
    ) -> None:
        self.disk_cache, self.target, self.toolchain = disk_cache, target, toolchain
        self.opened: set[Path] = set()  # the entries that trimming the disk cache must keep
        self._caches = [bundled_cache, disk_cache] if bundled_cache else [disk_cache]
        self.kernels = KernelFinder(self._caches, target, toolchain, checker, self.opened)
        self._checker, self._autotuner = checker, autotuner
        self._programs: dict[str, list[Program]] = defaultdict(list)  # by key
        self._untuned: dict[str, Losses] = {}  # the keys that make do with their plain program
        self._rejected: set[Path] = set()  # rewritten programs that failed on this machine
        self._closed_families: set[str] = set()
        self._warned: set[str] = set()

    def find(self, request: Request, stats: BuildStats) -> Program | None:
        """Return the first program whose guards fit. None means that it needs a build."""
        programs = self._programs[request.key]
        program = next((each for each in programs if request.fits(each.guards)), None)
        if program is None:
            kernels_before = self.kernels.loaded
            try:
                program = self._load(request)
            except CacheError as error:
                program = NoProgram(Guards({}, []), str(error))
            stats.loaded += self.kernels.loaded - kernels_before
            if program is None:
                return TOO_MANY_VARIANTS if request.family in self._closed_families else None
            programs.append(program)
            stats.loaded += isinstance(program, NativeProgram)
        if isinstance(program, NativeProgram):
            stats.used.add(usage_of(request.key, program.guards))
        return program

    def autotunes(self, request: Request) -> bool:
        """Whether `request` should get the fastest of its candidates, and not just any program."""
        return self._autotuner is not None and request.key not in self._untuned

    # What a round of builds reports. After any of these, `find` has an answer for the request.

    def add_built(self, request: Request, entry: Entry, faults: Losses) -> None:
        """Load an entry that was just built. `faults` are the rewrites that failed to build."""
        if entry.kind is EntryKind.PLAIN and self.autotunes(request):
            self._untuned[request.key] = faults
        self._warn(request, faults)
        try:
            program = self._open(self.disk_cache, entry, request)
        except CacheError as error:
            program = NoProgram(entry.guards, str(error))
        except RuntimeError as error:
            program = NoProgram(entry.guards, self.disk_cache.why_unloadable(error))
        if program is None:
            self.add_failure(request, "its program was built, but cannot be loaded", entry.guards)
            return
        self._programs[request.key].append(program)
        if not request.fits(entry.guards):
            self.add_failure(request, "the compiler cannot handle its sizes")

    def add_failure(self, request: Request, reason: str, guards: Guards | None = None) -> None:
        """Record that nothing can be built for the calls that pass `guards`."""
        if guards is None or not request.fits(guards):  # or it would be tried again without end
            guards = Guards.exactly(request.call.sizes)
        program: Program = NoProgram(guards, reason)
        if self.autotunes(request):  # a plain program may be there already
            self._untuned[request.key] = faults = {ALL_REWRITES: reason}
            if isinstance(plain := self._load(request), NativeProgram):
                program = plain
                self._warn(request, faults)
            else:
                del self._untuned[request.key]
        self._programs[request.key].append(program)

    def close_family(self, request: Request) -> None:
        """Let calls like `request` run eagerly, unless a program for them exists already."""
        self._closed_families.add(request.family)

    # Loading

    def _load(self, request: Request) -> Program | None:
        """Open the first entry on disk that fits."""
        unloadable = None
        for cache in self._caches:
            for entry in cache.entries(self.target, request.key):
                if not request.fits(entry.guards) or not self._accepts(cache, entry, request):
                    continue
                try:
                    if program := self._open(cache, entry, request):
                        return program
                except RuntimeError as error:
                    # Its files are intact, so it stays. A build helps if that would differ.
                    toolchain = self.toolchain()
                    is_own = cache is self.disk_cache and entry.interface.toolchain == toolchain
                    if (is_own or not toolchain) and entry.folder.exists():
                        unloadable = NoProgram(entry.guards, cache.why_unloadable(error))
        return unloadable

    def _accepts(self, cache: DiskCache, entry: Entry, request: Request) -> bool:
        """Whether an entry whose guards fit is of a kind that can answer `request`."""
        if entry.kind is EntryKind.FAILED:
            return entry.interface.toolchain == self.toolchain()
        if entry.folder in self._rejected:
            return False
        if not self.autotunes(request):
            return True
        if (retune_at := entry.interface.retune_at) is not None and retune_at < time.time():
            cache.discard(entry.folder)  # its candidates are still there, and are tuned again
        return entry.kind is not EntryKind.PLAIN

    def _open(self, cache: DiskCache, entry: Entry, request: Request) -> Program | None:
        """Verify an entry and load its code. None means that another entry has to serve."""
        if not cache.verify(entry):
            return None
        cache.touch(entry)
        self.opened.add(entry.folder)
        if entry.kind is EntryKind.FAILED:
            reason = f"{entry.interface.failure}; delete {entry.folder} to build it again"
            return NoProgram(entry.guards, reason)
        if self.kernels.missing(entry.interface.kernels):
            return None
        if obstacle := self.kernels.obstacle(entry.interface.kernels):
            return NoProgram(entry.guards, obstacle)
        code, records = CodeFiles.of(entry), self._checker.records
        if ban := records.ban(code.name):
            return self._reject(entry, request, ban.reason)
        interface = entry.interface.with_losses(self._untuned.get(request.key, {}))
        program = NativeProgram(entry.guards, interface, self._checker.load(code))
        if records.has_passed(code.name) and not self._awaits_autotuning(entry, request):
            return program
        first_use = functools.partial(self._first_use, cache, entry, program)
        return dataclasses.replace(program, first_use=first_use)

    def _awaits_autotuning(self, entry: Entry, request: Request) -> bool:
        return entry.kind is EntryKind.CANDIDATES and self.autotunes(request)

    def _reject(self, entry: Entry, request: Request, reason: str) -> NoProgram | None:
        """A rewritten program gives way to the plain one, and that to the block's own code."""
        if not entry.interface.rewrites:
            return NoProgram(entry.guards, reason)
        self._rejected.add(entry.folder)
        self._untuned[request.key] = faults = add_loss({}, entry.interface.rewrites, reason)
        self._warn(request, faults)
        return None

    def _warn(self, request: Request, faults: Losses) -> None:
        """Warn once of each reason for which rewrites are missing."""
        for reason in sorted(set(faults.values()) - self._warned):
            self._warned.add(reason)
            rewrites = ", ".join(name for name in faults if faults[name] == reason)
            message = f"{type(request.block).__name__} runs without {rewrites}: {reason}"
            warnings.warn(message, HotplateWarning, stacklevel=2)

    # The first use

    def _first_use(
        self,
        cache: DiskCache,
        entry: Entry,
        program: NativeProgram,
        request: Request,
        sample: SampleCall,
    ) -> Program | None:
        """Check and autotune `program`, and put what comes of that in its place."""
        outcome: Program | None = program
        if fault := self._check(entry, program, sample):
            # A GPU program reads its kernels as it first runs, and they may have been dropped.
            outcome = self._reject(entry, request, fault) if entry.folder.exists() else None
        elif self._awaits_autotuning(entry, request):
            outcome = self._autotune(cache, entry, program, request, sample)
        programs = self._programs[request.key]
        index = [getattr(each, "run", None) is program.run for each in programs].index(True)
        programs[index : index + 1] = [outcome] if outcome else []
        return outcome

    def _check(self, entry: Entry, program: NativeProgram, sample: SampleCall) -> str:
        """Return why `program` must not be used, or "" if it agrees with its block's own code."""
        code = CodeFiles.of(entry)
        if self._checker.records.has_passed(code.name):
            return ""
        reference = EagerReference(sample, entry.interface.tolerance)
        run = functools.partial(sample.run_native, program.run, entry.interface)
        return self._checker.check(code, run, reference)

    def _autotune(
        self,
        cache: DiskCache,
        entry: Entry,
        plain: NativeProgram,
        request: Request,
        sample: SampleCall,
    ) -> Program:
        """Return the winner, or `plain` if autotuning has to be left to a later process."""
        assert self._autotuner is not None
        try:
            tuned, faults = self._autotuner.tune(cache, entry, plain.run, sample)
            winner = self._open(cache, tuned, request)
        except (Inconclusive, CacheError, RuntimeError) as error:
            waiting = [name for each in entry.interface.candidates for name in each.rewrites]
            lost = add_loss(entry.interface.lost, waiting, reason_for(error, "autotuning"))
            return dataclasses.replace(plain, interface=entry.interface.with_losses(lost))
        self._warn(request, faults)
        return winner or plain
