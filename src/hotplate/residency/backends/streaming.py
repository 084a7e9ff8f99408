"""The base of backends that can copy weights while they compute."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import torch

from hotplate.residency.backends.base import Backend, Loader
from hotplate.residency.copies import DeviceCopy, Transfer
from hotplate.weights.flat_buffer import FlatBuffer
from hotplate.weights.group import WeightGroup
from hotplate.weights.layout import WeightLayout


class StreamingBackend(Backend):
    """A device with asynchronous uploads, on which a byte buffer can be viewed as any dtype."""

    def loader(self, has_budget: bool) -> Loader:
        return UploadLoader(self)

    @abstractmethod
    def upload(self, destination: torch.Tensor, source: torch.Tensor) -> Transfer | None:
        """Start a copy that follows the work queued so far. None means that it is done."""

    def pin(self, buffer: torch.Tensor) -> Callable[[], None] | None:
        """Pin `buffer` where it is. Return what unpins it, or None if that was refused."""
        return None


class UploadLoader(Loader):
    """Copies a group's flat buffer in one asynchronous transfer, from pinned memory if it can."""

    slots = 3
    prefetches = refills = True

    def __init__(self, backend: StreamingBackend) -> None:
        super().__init__(backend.torch_device)
        self._backend = backend

    def copy(
        self, group: WeightGroup, layout: WeightLayout, buffer: torch.Tensor | None = None
    ) -> DeviceCopy:
        factors = self._copy_factors(group)
        group.use.count()
        source = self._stage(group)
        group.monitor.watch()
        nbytes = group.nbytes
        target = self._allocate(nbytes) if buffer is None else buffer
        transfer = self._backend.upload(target[:nbytes], source.buffer[:nbytes])
        if transfer is None:
            group.forget_pages()
        return DeviceCopy(
            group, nbytes, lambda: group.views_of(target, layout), transfer, target, factors
        )

    def _stage(self, group: WeightGroup) -> FlatBuffer:
        """Return the host buffer to upload from."""
        source = group.ensure_flat_buffer()
        source.pin(self._backend.pin)
        return source

    def _allocate(self, nbytes: int) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def allocate_slots(self, count: int, nbytes: int) -> list[torch.Tensor]:
        return [self._allocate(nbytes) for _ in range(count)]

    def notes(self, groups: Sequence[WeightGroup]) -> list[str]:
        is_pageable = any(
            group.flat_buffer and group.flat_buffer.pinned is False for group in groups
        )
        return ["could not be pinned, so its copies are slower"] if is_pageable else []
