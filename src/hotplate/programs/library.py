"""Finding the program for a call: in this process, on disk, or by building it."""

import contextlib
import dataclasses
import functools
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm

from hotplate import forks
from hotplate.digests import digest
from hotplate.errors import HotplateError
from hotplate.options import cache_limit
from hotplate.programs import verdicts
from hotplate.programs.builds import Builds
from hotplate.programs.call import Call
from hotplate.programs.failures import reason_for
from hotplate.programs.guards import Guards
from hotplate.programs.replica import pretending
from hotplate.programs.state import State
from hotplate.programs.store import Entry, Store
from hotplate.programs.target import target
from hotplate.programs.toolchain import build_environment
from hotplate.programs.trace import Traced, TraceFailed, trace
from hotplate.programs.workers import Workers
from hotplate.torch_private import load_program

# Builds in one process for calls that differ in nothing but Python numbers.
MAX_VARIANTS = 4
_NUMBER = re.compile(r"(?<![\w./])-?\d+(\.\d+)?(e-?\d+)?")


@dataclass(frozen=True)
class Program:
    guards: Guards
    interface: Any = None
    run: Callable[[list[torch.Tensor]], list[torch.Tensor]] | None = None
    reason: str = ""  # why there is nothing to run
    # While rivals await their trial: holds it on a real call, and returns the program to run.
    settle: Callable[[verdicts.Evidence], "Program"] | None = None


_RESTLESS = Program(
    Guards({}, []), reason="a Python number that it reads keeps changing, and each needs a build"
)


@dataclass(frozen=True)
class Request:
    block: nn.Module
    state: State
    call: Call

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
class Tally:
    built: int = 0
    loaded: int = 0
    build_seconds: float = 0.0
    used: set[tuple[str, str]] = field(default_factory=set)  # keys, with the attributes assumed


@functools.cache
def library_for(folder: Path, device: torch.device, shelf: Store | None = None) -> "Library":
    return Library(Store(folder), device, shelf)


def _use(key: str, guards: Guards) -> tuple[str, str]:
    """Leaves out the sizes, so it stands for a program's variants at other sizes too."""
    return key, digest(sorted(guards.reads.items()))


class Library:
    def __init__(self, store: Store, device: torch.device, shelf: Store | None = None) -> None:
        """`shelf` holds a bundle's programs. They come first, and new ones go to `store`."""
        self.store, self.device, self._shelf = store, device, shelf
        self._stores = [shelf, store] if shelf else [store]
        self._programs: dict[str, list[Program]] = defaultdict(list)
        self._folders: set[Path] = set()
        self._variants: dict[str, set[str]] = defaultdict(set)
        self._restless: set[str] = set()
        self._workers: Workers | None = None
        forks.in_child(self, Library._disown_workers)

    def check(self) -> None:
        """Raise if no program can be had. A warm cache needs no compiler, and no writing."""
        cache_limit()
        if not self.store.has_programs(target(self.device)):
            self.store.require_writable()
            build_environment(self.device.type, self.store.folder / "toolchain")

    def find(self, request: Request, tally: Tally) -> Program | None:
        program = self._find(request, tally)
        if program and program.run:
            tally.used.add(_use(request.key, program.guards))
        return program

    def _find(self, request: Request, tally: Tally) -> Program | None:
        for program in self._programs[request.key]:
            if request.fits(program.guards):
                return program
        for store in self._stores:
            for entry in store.entries(target(self.device), request.key):
                if request.fits(entry.guards) and (loaded := self._load(store, request.key, entry)):
                    tally.loaded += 1
                    return loaded
        return _RESTLESS if request.family in self._restless else None

    def entries_for(self, tally: Tally) -> list[Entry]:
        """The intact entries behind the programs that `tally` has used, and a bundle's own."""
        shelf = self._shelf
        found = [entry for entry in shelf.every_entry() if shelf.verify(entry)] if shelf else []
        for key in sorted({key for key, _ in tally.used}):
            for entry in self.store.entries(target(self.device), key):
                if _use(key, entry.guards) in tally.used and self.store.verify(entry):
                    found.append(entry)
        return found

    def _load(self, store: Store, key: str, entry: Entry) -> Program | None:
        program = self._open(store, entry)
        if program and entry.is_provisional:
            index = len(self._programs[key])
            settle = functools.partial(self._settle, store, key, index, entry, program)
            program = dataclasses.replace(program, settle=settle)
        if program:
            self._programs[key].append(program)
        return program

    def _open(self, store: Store, entry: Entry) -> Program | None:
        if not store.verify(entry):
            return None
        try:
            run = load_program(verdicts.plain_folder(entry), self.device)
        except RuntimeError:  # it needs a system library that is not here, or was just dropped
            store.discard(entry.folder)
            return None
        store.touch(entry)
        self._folders.add(entry.folder)
        return Program(entry.guards, entry.interface, run)

    def _settle(
        self,
        store: Store,
        key: str,
        index: int,
        entry: Entry,
        plain: Program,
        evidence: verdicts.Evidence,
    ) -> Program:
        assert plain.run is not None
        load = functools.partial(load_program, device=self.device)
        settled = verdicts.settle(store, entry, plain.run, load, evidence, self.device)
        program = self._programs[key][index] = (settled and self._open(store, settled)) or plain
        return program

    def prepare(self) -> None:
        """Start a worker, which imports the compiler while the requests are being gathered."""
        with contextlib.suppress(HotplateError):  # `build` reports it
            self._start(1)

    def _start(self, jobs: int) -> Workers:
        self.store.require_writable()
        if self._workers is None:
            self._workers = Workers(self.device, self.store.folder / "toolchain")
        self._workers.expect(jobs)
        return self._workers

    def build(self, requests: Sequence[Request], tally: Tally) -> None:
        """Build, in parallel, what `requests` lack. Afterwards `find` has an answer for each."""
        built = tally.built
        # Compiling may add a guard that shuts out a request, which then needs another round.
        while missing := [request for request in requests if not self.find(request, tally)]:
            started = time.perf_counter()
            try:
                self._build_round(missing, tally)
            except HotplateError as error:
                for request in missing:
                    if not self.find(request, tally):
                        self._give_up(request, str(error))
            except BaseException:
                self.rest()
                raise
            tally.build_seconds += time.perf_counter() - started  # a failure takes as long
        if tally.built > built:
            self.store.trim(cache_limit(), keep=self._folders)

    def _build_round(self, requests: Sequence[Request], tally: Tally) -> None:
        kinds = len({request.key for request in requests})
        workers = self._start(kinds)
        started: dict[Builds, Request] = {}
        with contextlib.ExitStack() as cleanup:
            bar = cleanup.enter_context(
                tqdm(total=kinds, desc="compiling", unit="program", leave=False)
            )
            for request in requests:
                coming = (b.traced.guards for b, r in started.items() if r.key == request.key)
                if any(map(request.fits, coming)) or self.find(request, tally):
                    continue
                if traced := self._trace(request):
                    folder = self.store.stage()
                    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
                    started[Builds(traced, folder, workers)] = request
            bar.total = len(started)
            owners = {future: builds for builds in started for future in builds.futures}
            for future in as_completed(list(owners)):
                if (builds := owners.pop(future)) not in owners.values():
                    self._finish(builds, started[builds], tally)
                    bar.update()

    def _trace(self, request: Request) -> Traced | None:
        try:
            with pretending():
                traced = trace(request.block, request.call)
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

    def _finish(self, builds: Builds, request: Request, tally: Tally) -> None:
        try:
            folder, guards, interface = builds.gather(request.call.sizes)
        except Exception as error:
            self._give_up(request, reason_for(error, "compiling"), builds.traced.guards)
            return
        entry = self.store.publish(
            folder, target(self.device), request.key, guards, interface, bool(interface["rivals"])
        )
        tally.built += 1
        if not self._load(self.store, request.key, entry):
            self._give_up(request, "its program was built, but cannot be loaded", guards)
        elif not request.fits(guards):
            self._give_up(request, "the compiler cannot handle its sizes")

    def _give_up(self, request: Request, reason: str, guards: Guards | None = None) -> None:
        guards = guards or Guards.exactly(request.call.sizes)
        self._programs[request.key].append(Program(guards, reason=reason))

    def _disown_workers(self) -> None:
        """After a fork they are the parent's, to use and to stop."""
        self._workers = None

    def rest(self) -> None:
        """Stop the build processes, which hold RAM and device memory."""
        workers, self._workers = self._workers, None
        if workers:
            workers.close()
