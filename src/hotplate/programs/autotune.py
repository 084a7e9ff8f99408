"""Autotuning: times a program's rewritten candidates on a real call, and stores the fastest.

Programs are built before their block has inputs, and some are never called by the process that
built them. So candidates wait in a cache entry, with a folder for each. The first process to time
them publishes the winner, and every other takes that, so that all give the same image.
"""

import contextlib
import dataclasses
import functools
import math
import shutil
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from hotplate.errors import CacheError
from hotplate.programs import timing
from hotplate.programs.capturers import GraphBackend
from hotplate.programs.check_records import Ban
from hotplate.programs.disk_cache import PLAIN_FOLDER, DiskCache, Entry
from hotplate.programs.failures import is_out_of_memory, reason_for
from hotplate.programs.first_use import (
    CodeFiles,
    EagerReference,
    FirstUseChecker,
    Inconclusive,
    SampleRun,
)
from hotplate.programs.interface import BuiltCandidate, Interface, Losses, add_loss
from hotplate.programs.program import Native, SampleCall
from hotplate.weights.layout import same_order

# A candidate must take less than this share of the best time before it, or noise would decide.
_FASTER = 0.99


class _Checked(NamedTuple):
    """A candidate that has passed its first-use check, and so is timed."""

    candidate: BuiltCandidate
    code: CodeFiles
    run: SampleRun


class _Result(NamedTuple):
    """The winner of one autotuning, and why others lost."""

    folder: str  # the winner's, in the entry that holds the candidates
    interface: Interface
    faults: Losses  # the rewrites that lost for a reason other than speed


class Autotuner:
    """Picks among a plain program and its candidates. `graph_backend` captures them for timing."""

    def __init__(
        self, checker: FirstUseChecker, device: torch.device, graph_backend: GraphBackend | None
    ) -> None:
        self._checker, self._device, self._graph_backend = checker, device, graph_backend

    def tune(
        self, cache: DiskCache, entry: Entry, plain: Native, sample: SampleCall
    ) -> tuple[Entry, Losses]:
        """Return the winner's entry, which supersedes `entry`, and the rewrites that were faulty.

        A result that cannot be stored is not used, since another process could reach another.
        """
        if tuned := cache.successor(entry):
            return tuned, {}
        try:
            staged = cache.stage()
        except CacheError as error:
            raise Inconclusive("the cache cannot store the result of autotuning") from error
        try:
            result = self._choose(entry, plain, sample)
            shutil.copytree(entry.folder / result.folder, staged, dirs_exist_ok=True)
            return cache.supersede(entry, staged, result.interface), result.faults
        except (OSError, CacheError, RuntimeError) as error:
            # Memory or the disk is full, or another process has removed the candidates' files.
            if tuned := cache.successor(entry):
                return tuned, {}
            raise Inconclusive(reason_for(error, "autotuning")) from error
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def _choose(self, entry: Entry, plain: Native, sample: SampleCall) -> _Result:
        """Check every candidate, and time those that pass against the plain program."""
        reference = EagerReference(sample, entry.interface.tolerance)
        run_plain = functools.partial(sample.run_native, plain, entry.interface)
        strides = [result.stride() for result in run_plain()]
        checked, faults, retune_at = [], dict[str, str](), math.inf
        for candidate in entry.interface.candidates:
            code = CodeFiles.of(entry, candidate.folder)
            ban = self._checker.records.ban(code.name)
            if ban is None:
                interface = entry.interface.for_candidate(candidate)
                run = functools.partial(sample.run_native, self._checker.load(code), interface)
                if not (fault := self._fault(code, run, reference, strides)):
                    checked.append(_Checked(candidate, code, run))
                    continue
                ban = Ban(fault)
            faults = add_loss(faults, candidate.rewrites, ban.reason)
            retune_at = min(retune_at, ban.until)

        with self._checker.watching([each.code.name for each in checked]):
            reasons = self._compare(run_plain, [each.run for each in checked]) if checked else []
        folder, interface, lost = PLAIN_FOLDER, entry.interface, entry.interface.lost
        for (candidate, _, _), reason in zip(checked, reasons, strict=True):
            if reason:
                lost = add_loss(lost, candidate.rewrites, reason)
            else:
                folder, interface = candidate.folder, interface.for_candidate(candidate)
        interface = dataclasses.replace(
            interface,
            candidates=(),
            lost={**faults, **lost},
            retune_at=retune_at if retune_at < math.inf else None,
        )
        return _Result(folder, interface, faults)

    def _fault(
        self,
        code: CodeFiles,
        run: SampleRun,
        reference: EagerReference,
        plain_strides: list[tuple[int, ...]],
    ) -> str:
        """Return why a candidate cannot take the plain program's place, or ""."""
        if fault := self._checker.check(code, run, reference):
            if is_out_of_memory(RuntimeError(fault)):
                raise Inconclusive(fault)
            return fault
        with self._checker.watching([code.name]):
            results = zip(run(), plain_strides, strict=True)
            is_alike = all(same_order(each.shape, each.stride(), plain) for each, plain in results)
        return "" if is_alike else "its result is laid out differently from the plain program's"

    def _compare(self, plain: SampleRun, candidates: Sequence[SampleRun]) -> list[str]:
        """Return why each candidate has lost, or "" for the winner, if there is one."""
        best, *times = timing.seconds(self._as_replays([plain, *candidates]), self._device)
        winner = None
        for index, time in enumerate(times):
            if time < _FASTER * best:
                winner, best = index, time
        reasons = [f"it was not faster: {t * 1e3:.3g} ms against {best * 1e3:.3g}" for t in times]
        if winner is not None:
            reasons[winner] = ""
        return reasons

    def _as_replays(self, runs: Sequence[SampleRun]) -> Sequence[Callable[[], object]]:
        """Capture each as a graph, as in a real step, where launching kernels costs nothing."""
        if self._graph_backend:
            # Each graph keeps its activations. A block that is too large for that outlasts its
            # launches anyway.
            with contextlib.suppress(RuntimeError):
                return [self._graph_backend.capture(run)[0] for run in runs]
        return runs
