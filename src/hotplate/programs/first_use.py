"""The first-use check: code that is new to this machine must agree with its block's own code.

It runs under a crash marker, so that the next process does without code that killed this one.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from hotplate.digests import digest
from hotplate.errors import HotplateError, summary
from hotplate.programs import timing
from hotplate.programs.agreement import disagreement, distance
from hotplate.programs.check_records import CheckRecords
from hotplate.programs.disk_cache import PLAIN_FOLDER, Entry, EntryKind
from hotplate.programs.failures import (
    Uncompilable,
    is_out_of_memory,
    is_surely_out_of_memory,
    reason_for,
)
from hotplate.programs.program import Native, SampleCall

# One program on the inputs of a sample call.
SampleRun = Callable[[], list[torch.Tensor]]

_ROUNDINGS_PER_TOLERANCE = 5


class Inconclusive(Uncompilable):
    """An accident of this call, which says nothing about the programs."""


class CodeFiles(NamedTuple):
    """One program's native code, inside a cache entry."""

    folder: Path
    # In the check records. A winner keeps it in its new entry, and a new build gets another.
    name: str

    @staticmethod
    def of(entry: Entry, subfolder: str = PLAIN_FOLDER) -> "CodeFiles":
        """`subfolder` picks one of the programs of an entry that awaits autotuning."""
        part = f"{subfolder}/" if entry.kind is EntryKind.CANDIDATES else ""
        checksums = sorted(value for file, value in entry.files.items() if file.startswith(part))
        return CodeFiles(entry.folder / part, digest(entry.folder.parent.name, checksums))


class FirstUseChecker:
    """Loads and runs unchecked code, and records what happens, even if that is a crash.

    A process that only builds passes no `load`. It may be killed at any moment, which a crash
    marker would blame on a program.
    """

    def __init__(
        self, records: CheckRecords, device: torch.device, load: Callable[[Path], Native] | None
    ) -> None:
        self.records, self._device, self._load = records, device, load

    @property
    def loads(self) -> bool:
        return self._load is not None

    def load(self, code: CodeFiles) -> Native:
        if self._load is None:
            return _not_loaded
        has_passed = self.records.has_passed(code.name)
        with contextlib.nullcontext() if has_passed else self.records.crash_marker(code.name):
            return self._load(code.folder)

    def check(self, code: CodeFiles, run: SampleRun, reference: "EagerReference") -> str:
        """Return why the program must not be used, or "". Running out of memory is raised."""
        failed_allocations = self._failed_allocations()
        try:
            with self.watching([code.name]):
                results = [result.cpu() for result in run()]
        except RuntimeError as error:
            if is_surely_out_of_memory(error) or self._failed_allocations() > failed_allocations:
                raise
            return reason_for(error, "running its program")  # not recorded: cheap to find out again
        return self.records.record(code.name, reference.fault(results))

    @contextlib.contextmanager
    def watching(self, names: Sequence[str], kind: str = "program") -> Iterator[None]:
        """Ban the code of these `names` if the process dies inside, or the device breaks."""
        timing.wait(self._device)  # an earlier fault is not theirs
        with contextlib.ExitStack() as markers:
            for name in names:
                markers.enter_context(self.records.crash_marker(name))
            try:
                yield
                timing.wait(self._device)
            except RuntimeError as error:
                # Asked twice, since an error that is not sticky may still be reported once more.
                if _responds(self._device) or _responds(self._device):
                    raise
                fault = f"its {kind} left {self._device} unusable ({summary(error)})"
                for name in names:
                    self.records.record(name, fault)
                raise HotplateError(
                    f"a {kind}'s first run left {self._device} unusable ({summary(error)}); "
                    f"restart this process, and the next will do without that {kind} unless the "
                    "cache is read-only. compile=False runs none"
                ) from error

    def _failed_allocations(self) -> int:
        """Count them, since on torch 2.11 a program's error does not say that memory ran out."""
        if not timing.is_accelerator(self._device):
            return 0
        return torch.accelerator.memory_stats(self._device).get("num_ooms", 0)


def _not_loaded(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    raise RuntimeError("this process only builds programs")


def _responds(device: torch.device) -> bool:
    """Whether `device` still works. After a fault in a kernel, CUDA refuses all further work."""
    try:
        torch.zeros(1, device=device).add_(1).cpu()
        timing.wait(device)
    except RuntimeError as error:
        return is_surely_out_of_memory(error)
    return True


class EagerReference:
    """What the block's own code gives for a call. It is kept on the host, to spare the device."""

    def __init__(self, sample: SampleCall, tolerance: float) -> None:
        self._sample, self._tolerance = sample, tolerance
        self._expected = self._run_eager(sample.tensors)
        if any(each.is_floating_point() and each.isnan().any() for each in self._expected):
            raise Inconclusive("its own code gives NaN, so its program cannot be checked yet")

    def fault(self, results: Sequence[torch.Tensor]) -> str:
        """Say how `results` differ by more than rounding explains. Return "" if they agree."""
        compared = results, self._expected, self._sample.tensors, self._tolerance
        # Some trained blocks magnify rounding, which only running them again can show.
        found = disagreement(*compared) and disagreement(*compared, self._noise)
        return f"its program disagrees with its own code {found}" if found else ""

    def _run_eager(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        try:
            return [result.cpu() for result in self._sample.run_eager(tensors)]
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise Inconclusive(reason_for(error, "checking its program")) from error

    @functools.cached_property
    def _noise(self) -> list[float]:
        """Twice what each result moves by, when every input moves by a rounding."""
        generator, given = torch.Generator().manual_seed(0), self._sample.tensors
        step = self._tolerance / _ROUNDINGS_PER_TOLERANCE
        perturbed = [_perturbed(tensor, step, generator) for tensor in given]
        noise = []
        for moved, expected in zip(self._run_eager(perturbed), self._expected, strict=True):
            # A residual stream hands the movement on, which is no sign of magnifying it.
            handed_on = (
                distance(moved.float() - new.cpu(), expected.float() - old.cpu())
                for new, old in zip(perturbed, given, strict=True)
                if new is not old and new.shape == expected.shape and expected.is_floating_point()
            )
            least = min([distance(moved, expected), *handed_on])
            noise.append(2 * least if math.isfinite(least) else 0.0)
        return noise


def _perturbed(tensor: torch.Tensor, step: float, generator: torch.Generator) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    # Towards zero, so that a mask's lowest value does not overflow.
    factors = 1 - 2 * step * torch.rand(tensor.shape, generator=generator, device="cpu")
    return torch.empty_like(tensor).copy_((tensor.cpu().float() * factors).to(tensor.dtype))
