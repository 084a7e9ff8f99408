"""Finds the shared kernels that programs need, checks them at their first use, and loads them."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from hotplate.errors import CacheError
from hotplate.programs import shared_kernel
from hotplate.programs.disk_cache import DiskCache, Entry, EntryKind
from hotplate.programs.first_use import CodeFiles, EagerReference, FirstUseChecker, Inconclusive
from hotplate.programs.program import Native, SampleCall
from hotplate.programs.shared_kernel import SharedKernel


class KernelFinder:
    """Knows, for one program cache, which kernels are ready and which cannot be had.

    A process loads a kernel once. But each cache must hold it too, for later processes and bundles.

    Args:
        caches: Where to look, in order. New kernels are stored in the last.
        opened: Gets the entries that trimming has to keep.
    """

    def __init__(
        self,
        caches: Sequence[DiskCache],
        target: str,
        toolchain: Callable[[], str | None],
        checker: FirstUseChecker,
        opened: set[Path],
    ) -> None:
        self._caches, self._target, self._toolchain = caches, target, toolchain
        self._checker, self._opened = checker, opened
        self._obstacles: dict[str, str] = {}  # by name, and empty for a kernel that is ready
        self.loaded = 0  # how many were found on disk

    def missing(self, names: Iterable[str]) -> list[SharedKernel]:
        """Return those of these kernels that need a build, and load the others."""
        kernels = [shared_kernel.named(name) for name in names if name not in self._obstacles]
        return [kernel for kernel in kernels if not self._load(kernel)]

    def obstacle(self, names: Iterable[str]) -> str:
        """Say why one of these kernels, none of which is missing, cannot be used. "" if all can."""
        faults = ((name, self._obstacles[name]) for name in names)
        return next((f"it needs the kernel {name}: {why}" for name, why in faults if why), "")

    def add_built(self, kernel: SharedKernel, entry: Entry) -> None:
        cache = self._caches[-1]
        try:
            obstacle = self._open(cache, entry, kernel)
        except CacheError as error:
            obstacle = str(error)
        except RuntimeError as error:
            obstacle = cache.why_unloadable(error)
        is_lost = obstacle is None
        self._obstacles[kernel.name] = "it was built, but is gone" if is_lost else obstacle or ""

    def add_failure(self, kernel: SharedKernel, reason: str) -> None:
        self._obstacles[kernel.name] = reason

    def _load(self, kernel: SharedKernel) -> bool:
        """Open the first entry that serves. Return False if only a build can settle the matter."""
        for cache in self._caches:
            for entry in cache.entries(self._target, kernel.key):
                if entry.kind is EntryKind.FAILED and not self._is_own(entry):
                    continue
                try:
                    obstacle = self._open(cache, entry, kernel)
                except RuntimeError as error:  # a build helps only if its result would differ
                    is_own = cache is self._caches[-1] and self._is_own(entry)
                    is_final = (is_own or not self._toolchain()) and entry.folder.exists()
                    obstacle = cache.why_unloadable(error) if is_final else None
                if obstacle is not None:
                    self._obstacles[kernel.name] = obstacle
                    self.loaded += not obstacle
                    return True
        return False

    def _is_own(self, entry: Entry) -> bool:
        return entry.interface.toolchain == self._toolchain()

    def _open(self, cache: DiskCache, entry: Entry, kernel: SharedKernel) -> str | None:
        """Verify an entry and use it. Return the obstacle or "", or None if it is damaged."""
        if not cache.verify(entry):
            return None
        cache.touch(entry)
        self._opened.add(entry.folder)
        if entry.kind is EntryKind.FAILED:
            return f"{entry.interface.failure}; delete {entry.folder} to build it again"
        code = CodeFiles.of(entry)
        if ban := self._checker.records.ban(code.name):
            return ban.reason
        if self._checker.loads and not kernel.is_loaded:
            native = self._checker.load(code)
            has_passed = self._checker.records.has_passed(code.name)
            if not has_passed and (fault := self._check(kernel, entry, native)):
                return fault
            kernel.use((native, entry.guards))
        return ""

    def _check(self, kernel: SharedKernel, entry: Entry, native: Native) -> str:
        """Compare new code with the function, since a block's check reaches only some kernels."""

        def results(run: Native, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            copies = [tensor.clone() for tensor in tensors]
            return [*run(list(copies)), *copies]  # it may write into them

        def run_native(*_: Any) -> list[torch.Tensor]:
            return results(native, given)

        given = list(kernel.sample())
        sizes = kernel.sizes_of([(each.dtype, each.shape, each.stride()) for each in given])
        if not entry.guards.accept_sizes(sizes):
            return f"it was compiled only for sizes where {entry.guards.sizes} hold"
        sample = SampleCall(given, lambda some: results(kernel.run_function, some), run_native)
        try:
            reference = EagerReference(sample, entry.interface.tolerance)
        except Inconclusive as error:
            return str(error)
        return self._checker.check(CodeFiles.of(entry), run_native, reference)
