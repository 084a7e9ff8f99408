"""Finding the program for a call: in this process, on disk, or by building it."""

import contextlib
import dataclasses
import functools
import math
import re
import shutil
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from hotplate import forks
from hotplate.digests import digest
from hotplate.errors import CacheError, HotplateError, HotplateWarning
from hotplate.options import build_timeout, cache_limit, records_folder
from hotplate.programs.autotune import Evidence, Inconclusive, Native, Reference
from hotplate.programs.builds import Batch, Builds
from hotplate.programs.call import BlockCall
from hotplate.programs.captures import WatchedCapturer
from hotplate.programs.checks import Checks
from hotplate.programs.compile_pool import CompilePool
from hotplate.programs.disk_cache import DiskCache, Entry, Kind
from hotplate.programs.failures import BuildFailed, reason_for
from hotplate.programs.graphs import Capturer
from hotplate.programs.guards import Guards
from hotplate.programs.replica import pretending
from hotplate.programs.state import State
from hotplate.programs.target import machine, target
from hotplate.programs.toolchain import build_environment, fingerprint
from hotplate.programs.trace import Traced, TraceFailed, trace
from hotplate.programs.verdicts import Code, Judge, blame
from hotplate.torch_private import load_program

# Builds in one process for calls that differ in nothing but Python numbers.
MAX_VARIANTS = 4
_NUMBER = re.compile(r"(?<![\w./])-?\d+(\.\d+)?(e-?\d+)?")


@dataclass(frozen=True, eq=False)
class Program:
    guards: Guards
    interface: Any = None
    run: Native | None = None
    reason: str = ""  # why there is nothing to run
    # While it awaits its check against eager code, or a trial: holds that on a real call, and
    # returns what takes its place. None means that the library has to be asked again.
    settle: "Callable[[Request, Evidence], Program | None] | None" = None


_RESTLESS = Program(
    Guards({}, []), reason="a Python number that it reads keeps changing, and each needs a build"
)


@dataclass(frozen=True)
class Request:
    block: nn.Module
    state: State
    call: BlockCall

    @functools.cached_property
    def key(self) -> str:
        return digest(self.state.code, self.call.signature())

    @functools.cached_property
    def family(self) -> str:
        """Equal for calls that differ only in sizes, or in the numbers among their arguments."""
        return digest(
            self.state.code, self.call.weights, _NUMBER.sub("", repr(self.call.structure))
        )

    def fits(self, guards: Guards) -> bool:
        return guards.accept(self.state, self.call.sizes)


@dataclass
class BuildStats:
    built: int = 0
    loaded: int = 0
    build_seconds: float = 0.0
    used: set[tuple[str, str]] = field(default_factory=set)  # keys, with the attributes assumed


Submit = Callable[[Sequence[Request], BuildStats], None]


@dataclass
class _Round:
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    started: dict[Builds, tuple[Request, BuildStats]] = field(default_factory=dict)
    batch: Batch | None = None


@functools.cache
def program_cache_for(
    folder: Path,
    device: torch.device,
    bundled_cache: DiskCache | None = None,
    tuner: Capturer | None = None,
) -> "ProgramCache":
    return ProgramCache(DiskCache(folder), device, bundled_cache, tuner)


def _use(key: str, guards: Guards) -> tuple[str, str]:
    """Leaves out the sizes, so it stands for a program's variants at other sizes too."""
    return key, digest(sorted(guards.reads.items()))


class ProgramCache:
    def __init__(
        self,
        store: DiskCache,
        device: torch.device,
        bundled_cache: DiskCache | None = None,
        tuner: Capturer | None = None,
    ) -> None:
        """`shelf` holds a bundle's programs. They come first, and new ones go to `store`.

        With a `tuner`, the device that times them, rewritten programs are built too. Without one,
        only those are used that have already won a trial.
        """
        self.store, self.device, self._bundled_cache = store, device, bundled_cache
        self._stores = [bundled_cache, store] if bundled_cache else [store]
        self._has_tuner = tuner is not None
        self._checks = Checks(records_folder(store.folder) / "checks" / machine(device))
        self._judge = Judge(self._checks, device, lambda at: load_program(at, device), tuner)
        # The keys that make do with their plain program, and why each rewrite is missing.
        self._untuned: dict[str, dict[str, str]] = {}
        self._rejects: set[Path] = set()
        self._warned: set[str] = set()
        self._pipelines: set[str] = set()
        self._programs: dict[str, list[Program]] = defaultdict(list)
        self._folders: set[Path] = set()
        self._variants: dict[str, set[str]] = defaultdict(set)
        self._restless: set[str] = set()
        self._workers: CompilePool | None = None
        forks.in_child(self, ProgramCache._disown_workers)

    def check(self) -> None:
        """Raise if no program can be had. A warm cache needs no compiler, and no writing."""
        cache_limit(), build_timeout()
        if not self.store.has_programs(target(self.device)):
            self.store.require_writable()
            build_environment(self.device.type, self.store.folder / "toolchain")

    def find(self, request: Request, tally: BuildStats) -> Program | None:
        program = self._find(request, tally)
        if program and program.run:
            tally.used.add(_use(request.key, program.guards))
        return program

    def _find(self, request: Request, tally: BuildStats) -> Program | None:
        for program in self._programs[request.key]:
            if request.fits(program.guards):
                return program
        try:
            stored = self._stored(request)
        except CacheError as error:
            stored = Program(Guards({}, []), reason=str(error))
        if stored:
            self._programs[request.key].append(stored)
            tally.loaded += stored.run is not None
        return stored or (_RESTLESS if request.family in self._restless else None)

    def entries_for(self, tally: BuildStats) -> list[Entry]:
        """The intact entries behind the programs that `tally` has used, and a bundle's own."""
        bundled_cache = self._bundled_cache
        found = (
            [entry for entry in bundled_cache.every_entry() if bundled_cache.verify(entry)]
            if bundled_cache
            else []
        )
        for key in sorted({key for key, _ in tally.used}):
            for entry in self.store.entries(target(self.device), key):
                is_used = _use(key, entry.guards) in tally.used and entry.kind is not Kind.FAILED
                if is_used and self.store.verify(entry):
                    found.append(entry)
        return found

    def watch(self, device: Capturer, model: str, warn: Callable[[str], None]) -> Capturer:
        """`device`, refusing to capture a kind of `model` whose graph has crashed here."""
        return WatchedCapturer(
            device, self._judge, digest("graph", target(self.device), model), warn
        )

    # Loading

    @functools.cached_property
    def _toolchain(self) -> str | None:
        return fingerprint(self.device.type)

    def _tunes(self, request: Request) -> bool:
        return self._has_tuner and request.key not in self._untuned

    def _stored(self, request: Request) -> Program | None:
        unloadable = None
        for store in self._stores:
            for entry in store.entries(target(self.device), request.key):
                if not request.fits(entry.guards) or not self._wants(store, entry, request):
                    continue
                try:
                    if program := self._open(store, entry, request):
                        return program
                except RuntimeError as error:
                    # Its files are intact, so it stays. A build helps if that would differ.
                    is_own = store is self.store and entry.interface["toolchain"] == self._toolchain
                    if (is_own or not self._toolchain) and entry.folder.exists():
                        unloadable = Program(entry.guards, reason=store.unloadable(error))
        return unloadable

    def _wants(self, store: DiskCache, entry: Entry, request: Request) -> bool:
        if entry.kind is Kind.FAILED:
            return bool(entry.interface["toolchain"] == self._toolchain)
        if entry.folder in self._rejects:
            return False
        if not self._tunes(request):
            return True
        if entry.interface.get("retry", math.inf) < time.time():
            store.discard(entry.folder)  # its rivals are still there, and get another trial
        return entry.kind is not Kind.PLAIN

    def _open(self, store: DiskCache, entry: Entry, request: Request) -> Program | None:
        if not store.verify(entry):
            return None
        store.touch(entry)
        self._folders.add(entry.folder)
        if entry.kind is Kind.FAILED:
            reason = f"{entry.interface['failure']}; delete {entry.folder} to build it again"
            return Program(entry.guards, reason=reason)
        code = Code.of(entry)
        if objection := self._checks.objection(code.name):
            return self._rejected(entry, request, objection.reason)
        lost = entry.interface["lost"] | self._untuned.get(request.key, {})
        program = Program(entry.guards, entry.interface | {"lost": lost}, self._judge.load(code))
        awaits_trial = entry.kind is Kind.PROVISIONAL and self._tunes(request)
        if self._checks.has_agreed(code.name) and not awaits_trial:
            return program
        settle = functools.partial(self._settle, store, entry, program)
        return dataclasses.replace(program, settle=settle)

    def _rejected(self, entry: Entry, request: Request, reason: str) -> Program | None:
        """A rewritten program gives way to the plain one, and that to the block's own code."""
        if not entry.interface["rewrites"]:
            return Program(entry.guards, reason=reason)
        self._rejects.add(entry.folder)
        self._untuned[request.key] = faults = blame({}, entry.interface["rewrites"], reason)
        self._warn(request, faults)
        return None

    def _warn(self, request: Request, faults: dict[str, str]) -> None:
        for reason in sorted(set(faults.values()) - self._warned):
            self._warned.add(reason)
            rewrites = ", ".join(name for name in faults if faults[name] == reason)
            message = f"{type(request.block).__name__} runs without {rewrites}: {reason}"
            warnings.warn(message, HotplateWarning, stacklevel=2)

    def _settle(
        self, store: DiskCache, entry: Entry, program: Program, request: Request, evidence: Evidence
    ) -> Program | None:
        outcome = self._outcome(store, entry, program, request, evidence)
        programs = self._programs[request.key]
        index = next(i for i, each in enumerate(programs) if each.run is program.run)
        programs[index : index + 1] = [outcome] if outcome else []
        return outcome

    def _outcome(
        self, store: DiskCache, entry: Entry, program: Program, request: Request, evidence: Evidence
    ) -> Program | None:
        assert program.run is not None
        code = Code.of(entry)
        if not self._checks.has_agreed(code.name):
            reference = Reference(evidence, entry.interface["tolerance"])
            run = functools.partial(evidence.run, program.run, entry.interface)
            if fault := self._judge.check(code, run, reference):
                # A GPU program reads its kernels as it first runs, and they may have been dropped.
                return self._rejected(entry, request, fault) if entry.folder.exists() else None
        if entry.kind is not Kind.PROVISIONAL or not self._tunes(request):
            return program
        try:
            settled, faults = self._judge.hold_trial(store, entry, program.run, evidence)
            winner = self._open(store, settled, request)
        except (Inconclusive, CacheError, RuntimeError) as error:
            waiting = [name for rival in entry.interface["rivals"] for name in rival["rewrites"]]
            lost = blame(entry.interface["lost"], waiting, reason_for(error, "their trial"))
            return dataclasses.replace(program, interface=entry.interface | {"lost": lost})
        self._warn(request, faults)
        return winner or program

    # Building

    def is_new(self, pipeline: str) -> bool:
        """Whether no process has built for `pipeline` yet, and this one could."""
        if pipeline in self._pipelines:
            return False
        here = target(self.device)
        is_shelved = self._bundled_cache and self._bundled_cache.has_programs(here)
        with contextlib.suppress(CacheError):
            if not is_shelved and not self.store.has_mark(here, digest(pipeline, self._has_tuner)):
                self.store.require_writable()
                return True
        self._pipelines.add(pipeline)
        return False

    def remember(self, pipeline: str) -> None:
        self._pipelines.add(pipeline)
        self.store.mark(target(self.device), digest(pipeline, self._has_tuner))

    def prepare(self) -> None:
        """Start a worker, which imports the compiler while the requests are being gathered."""
        with contextlib.suppress(HotplateError):  # `build` reports it
            self._start(1)

    def _start(self, jobs: int) -> CompilePool:
        self.store.require_writable()
        if reason := self.store.noexec():
            raise CacheError(reason)
        if self._workers is None:
            self._workers = CompilePool(self.device, self.store.folder)
        self._workers.expect(jobs)
        return self._workers

    def build(self, requests: Sequence[Request], tally: BuildStats) -> None:
        """Build, in parallel, what `requests` lack. Afterwards `find` has an answer for each."""
        # Compiling may add a guard that shuts out a request, which then needs another round.
        while missing := [request for request in requests if not self.find(request, tally)]:
            with self.building(tally) as submit:
                submit(missing, tally)

    @contextlib.contextmanager
    def building(self, clock: BuildStats) -> Iterator[Submit]:
        """One round. What is submitted is traced at once, and leaving waits for all the builds."""
        current, began = _Round(), time.perf_counter()
        try:
            with current.cleanup, tqdm(desc="compiling", unit="program", leave=False) as bar:
                yield functools.partial(self._submit, current)
                bar.total = len(waiting := list(current.started))
                for _ in as_completed({future for each in waiting for future in each.futures}):
                    for builds in [each for each in waiting if all(f.done() for f in each.futures)]:
                        waiting.remove(builds)
                        self._finish(builds, *current.started[builds])
                        bar.update()
        except BaseException:
            self.rest()
            raise
        clock.build_seconds += time.perf_counter() - began  # a failure takes as long
        # A worker's context holds device memory for as long as it lives.
        if self.device.type != "cpu":
            self.rest()
        if current.started:
            self.store.trim(cache_limit(), keep=self._folders)

    def _submit(self, current: _Round, requests: Sequence[Request], tally: BuildStats) -> None:
        started = current.started

        def is_missing(request: Request) -> bool:
            coming = (b.traced.guards for b, (r, _) in started.items() if r.key == request.key)
            return not any(map(request.fits, coming)) and not self.find(request, tally)

        if not (kinds := len({request.key for request in requests if is_missing(request)})):
            return
        try:
            workers = self._start(len(started) + kinds)
            if current.batch is None:
                current.batch = Batch(workers, folder := self.store.stage())
                current.cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            for request in filter(is_missing, requests):
                if traced := self._trace(request):
                    started[Builds(traced, current.batch, self._tunes(request))] = request, tally
        except HotplateError as error:
            for request in filter(is_missing, requests):
                self._give_up(request, str(error))

    def _trace(self, request: Request) -> Traced | None:
        try:
            with pretending():
                traced = trace(request.block, request.call, self._tunes(request))
        except TraceFailed as error:
            self._give_up(request, str(error), error.guards)
            return None
        reads = repr(sorted(traced.guards.reads.items()))
        variants = self._variants[request.family + _NUMBER.sub("", reads)]
        variants.add(digest(request.call.structure, reads))
        if len(variants) > MAX_VARIANTS:
            self._restless.add(request.family)
            return None
        return traced

    def _finish(self, builds: Builds, request: Request, tally: BuildStats) -> None:
        try:
            folder, guards, interface, kind = builds.gather(request.call.sizes)
            entry = self._publish(folder, request, guards, interface, kind)
        except Exception as error:
            is_ours = isinstance(error, HotplateError)
            reason = str(error) if is_ours else reason_for(error, "compiling")
            guards = builds.traced.guards
            if isinstance(error, BuildFailed) and error.is_lasting:
                with contextlib.suppress(CacheError, OSError):
                    failure = {"failure": reason}
                    self._publish(builds.emptied(), request, guards, failure, Kind.FAILED)
            self._give_up(request, reason, guards)
            return
        tally.built += 1
        if kind is Kind.PLAIN and self._tunes(request):
            self._untuned[request.key] = builds.faults
        self._warn(request, builds.faults)
        try:
            program = self._open(self.store, entry, request)
        except CacheError as error:
            program = Program(guards, reason=str(error))
        except RuntimeError as error:
            program = Program(guards, reason=self.store.unloadable(error))
        if program:
            self._programs[request.key].append(program)
        if not program:
            self._give_up(request, "its program was built, but cannot be loaded", guards)
        elif not request.fits(guards):
            self._give_up(request, "the compiler cannot handle its sizes")

    def _publish(
        self, folder: Path, request: Request, guards: Guards, interface: Any, kind: Kind
    ) -> Entry:
        interface = interface | {"toolchain": self._toolchain}
        return self.store.publish(folder, target(self.device), request.key, guards, interface, kind)

    def _give_up(self, request: Request, reason: str, guards: Guards | None = None) -> None:
        if guards is None or not request.fits(guards):  # or it would be tried again without end
            guards = Guards.exactly(request.call.sizes)
        program = Program(guards, reason=reason)
        if self._tunes(request):  # a plain program may be there already
            self._untuned[request.key] = faults = {"all rewrites": reason}
            if (plain := self._stored(request)) and plain.run:
                program = plain
                self._warn(request, faults)
            else:
                del self._untuned[request.key]
        self._programs[request.key].append(program)

    def _disown_workers(self) -> None:
        """After a fork they are the parent's, to use and to stop."""
        self._workers = None

    def rest(self) -> None:
        """Stop the build processes, which hold RAM and device memory."""
        workers, self._workers = self._workers, None
        if workers:
            workers.close()
