"""Deciding which native code may run: a program's first use, and the trial between rivals.

Programs are built before their block has inputs, and some are never called by the process that
built them. So rivals wait in a provisional entry, with a folder for each. The first process to hold
their trial publishes the winner, and every other takes that.
"""

import contextlib
import functools
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from hotplate.digests import digest
from hotplate.errors import CacheError, HotplateError, summary
from hotplate.programs import timing
from hotplate.programs.autotune import Evidence, Inconclusive, Native, Reference, Run, race
from hotplate.programs.checks import Checks, Objection
from hotplate.programs.disk_cache import DiskCache, Entry, Kind
from hotplate.programs.failures import is_out_of_memory, is_surely_out_of_memory, reason_for
from hotplate.weights.layout import same_order

if TYPE_CHECKING:
    from hotplate.programs.graphs import Capturer

PLAIN = "plain"


class Rewrites(NamedTuple):
    """What became of the rewrites that apply to a block."""

    kept: tuple[str, ...]
    lost: dict[str, str]  # name → why

    @staticmethod
    def of(interface: dict[str, Any]) -> "Rewrites":
        kept = tuple(interface["rewrites"])
        return Rewrites(kept, {k: v for k, v in interface["lost"].items() if k not in kept})


def blame(lost: dict[str, str], rewrites: Sequence[str], reason: str) -> dict[str, str]:
    """A rewrite keeps the reason of the first rival that lost with it."""
    return dict.fromkeys(rewrites, reason) | lost


class Code(NamedTuple):
    """One program's files."""

    folder: Path
    name: str  # among the checks. A winner keeps it in its new entry, and a new build gets another.

    @staticmethod
    def of(entry: Entry, rival: str = PLAIN) -> "Code":
        part = f"{rival}/" if entry.kind is Kind.PROVISIONAL else ""
        checksums = sorted(value for file, value in entry.files.items() if file.startswith(part))
        return Code(entry.folder / part, digest(entry.folder.parent.name, checksums))


class Judge:
    """Runs code that is new to this machine, in such a way that even a crash is remembered."""

    def __init__(
        self,
        checks: Checks,
        device: torch.device,
        load: Callable[[Path], Native],
        capturer: "Capturer | None",
    ) -> None:
        self.checks, self._device, self._load, self._capturer = checks, device, load, capturer

    def load(self, code: Code) -> Native:
        is_known = self.checks.has_agreed(code.name)
        with contextlib.nullcontext() if is_known else self.checks.running(code.name):
            return self._load(code.folder)

    def check(self, code: Code, run: Run, reference: Reference) -> str:
        """Why the program must not be used, or "". Running out of memory is raised."""
        shortages = self._shortages()
        try:
            with self.watching([code.name]):
                results = [result.cpu() for result in run()]
        except RuntimeError as error:
            if is_surely_out_of_memory(error) or self._shortages() > shortages:
                raise
            return reason_for(error, "running its program")  # cheap to find out again
        return self.checks.record(code.name, reference.fault(results))

    @contextlib.contextmanager
    def watching(self, suspects: Sequence[str], kind: str = "program") -> Iterator[None]:
        """Blame `suspects` if the process dies inside, or the device becomes unusable."""
        timing.wait(self._device)  # an earlier fault is not theirs
        with contextlib.ExitStack() as markers:
            for name in suspects:
                markers.enter_context(self.checks.running(name))
            try:
                yield
                timing.wait(self._device)
            except RuntimeError as error:
                # An error that is not sticky may still be reported once more.
                if _responds(self._device) or _responds(self._device):
                    raise
                fault = f"its {kind} left {self._device} unusable ({summary(error)})"
                for name in suspects:
                    self.checks.record(name, fault)
                raise HotplateError(
                    f"a {kind}'s first run left {self._device} unusable ({summary(error)}); "
                    f"restart this process, and the next will do without that {kind} unless the "
                    "cache is read-only. compile=False runs none"
                ) from error

    def _shortages(self) -> int:
        """On torch 2.11 a program's error does not say that memory ran out."""
        is_cuda = self._device.type == "cuda"
        return torch.cuda.memory_stats(self._device).get("num_ooms", 0) if is_cuda else 0

    def hold_trial(
        self, store: DiskCache, entry: Entry, plain: Native, evidence: Evidence
    ) -> tuple[Entry, dict[str, str]]:
        """Return the entry that supersedes a provisional one, and the rewrites that were faulty.

        A verdict that cannot be stored is not used, since another process could reach another.
        """
        if settled := store.successor(entry):
            return settled, {}
        try:
            staged = store.stage()
        except CacheError as error:
            raise Inconclusive("the cache cannot store the verdict of a trial") from error
        try:
            winner, interface, faults = self._try(entry, plain, evidence)
            shutil.copytree(entry.folder / winner, staged, dirs_exist_ok=True)
            return store.supersede(entry, staged, interface), faults
        except (OSError, CacheError, RuntimeError) as error:
            # Memory or the disk is full, or another process has removed the rivals' files.
            if settled := store.successor(entry):
                return settled, {}
            raise Inconclusive(reason_for(error, "their trial")) from error
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def _try(
        self, entry: Entry, plain: Native, evidence: Evidence
    ) -> tuple[str, dict[str, Any], dict[str, str]]:
        """Return the winner's folder and its interface, and the rewrites that were faulty."""
        reference = Reference(evidence, entry.interface["tolerance"])
        run_plain = functools.partial(evidence.run, plain, entry.interface)
        strides = [result.stride() for result in run_plain()]
        sound, faults, retry = [], dict[str, str](), math.inf
        for rival in entry.interface["rivals"]:
            code = Code.of(entry, rival["folder"])
            objection = self.checks.objection(code.name)
            if objection is None:
                interface = entry.interface | rival
                run = functools.partial(evidence.run, self.load(code), interface)
                objection = Objection(self._rivals_fault(code, run, reference, strides))
            if objection.reason:
                faults = blame(faults, rival["rewrites"], objection.reason)
                retry = min(retry, objection.until)
            else:
                sound.append((rival, code, run))
        kept, lost = {"folder": PLAIN}, entry.interface["lost"]
        with self.watching([code.name for _, code, _ in sound]):
            runs = [run for _, _, run in sound]
            reasons = race(run_plain, runs, self._device, self._capturer) if runs else []
        for (rival, _, _), reason in zip(sound, reasons, strict=True):
            if reason:
                lost = blame(lost, rival["rewrites"], reason)
            else:
                kept = dict(rival)
        winner = kept.pop("folder")
        interface = entry.interface | kept | {"rivals": [], "lost": faults | lost}
        return winner, interface | ({"retry": retry} if retry < math.inf else {}), faults

    def _rivals_fault(
        self, code: Code, run: Run, reference: Reference, strides: list[tuple[int, ...]]
    ) -> str:
        if fault := self.check(code, run, reference):
            if is_out_of_memory(RuntimeError(fault)):
                raise Inconclusive(fault)
            return fault
        with self.watching([code.name]):
            results = zip(run(), strides, strict=True)
            is_alike = all(same_order(each.shape, each.stride(), plain) for each, plain in results)
        return "" if is_alike else "its result is laid out differently from the plain program's"


def _responds(device: torch.device) -> bool:
    """After a fault in a kernel, CUDA refuses all further work of the process."""
    try:
        torch.zeros(1, device=device).add_(1).cpu()
        timing.wait(device)
    except RuntimeError as error:
        return is_surely_out_of_memory(error)
    return True
