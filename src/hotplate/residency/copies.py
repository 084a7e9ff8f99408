"""A weight group's copy on the device, which may still be in flight."""

from collections.abc import Callable
from typing import Protocol

import torch

from hotplate.weights.group import Adaptation, WeightGroup


class Transfer(Protocol):
    """A copy in flight. `torch.Event` is one."""

    def wait(self) -> None:
        """Make the work that is queued from now on wait for the copy."""

    def synchronize(self) -> None:
        """Block until the copy has read its source."""


class DeviceCopy:
    """What a loader makes of a group. The first call of `weights` waits for it and finishes it."""

    transfer: Transfer | None = None  # an interrupt may leave `__init__` unfinished

    def __init__(
        self,
        group: WeightGroup,
        nbytes: int,
        leaves: Callable[[], list[torch.Tensor]],
        transfer: Transfer | None = None,
        buffer: torch.Tensor | None = None,
        factors: "dict[WeightGroup, DeviceCopy] | None" = None,
    ) -> None:
        """`leaves` returns the plain tensors once `transfer` is done, and is called only once.

        `factors` are copies of the LoRAs to merge. None means that the leaves are the user's own.
        """
        self.group = group
        self.revision, self._adaptation = group.revision, group.adaptation
        self.nbytes = nbytes + group.branch_bytes  # beyond the user's own tensors
        self._factors = factors
        self.transfer = transfer
        self.buffer = buffer
        self._leaves: Callable[[], list[torch.Tensor]] | None = leaves
        self._weights: list[torch.Tensor] | None = None

    @property
    def is_current(self) -> bool:
        """Whether the group's weights and LoRAs are still those that were copied."""
        # A copy that was interrupted while it was rearranged has neither of these.
        whole = self._leaves is not None or self._weights is not None
        return (
            whole
            and self.revision == self.group.revision
            and self._adaptation is self.group.adaptation
        )

    def weights(self) -> list[torch.Tensor]:
        """Return the tensors to bind, in the device's layout and with the LoRAs applied."""
        if self._weights is None:
            self.settle()
            leaves, self._leaves = self._leaves, None
            assert leaves is not None
            with torch.inference_mode(False), torch.no_grad():
                weights = self.group.weights(leaves())
                if self._adaptation:
                    self._adapt(self._adaptation, weights)
            self._weights, self.transfer = weights, None
            self.group.forget_pages()
        return self._weights

    def _adapt(self, adaptation: Adaptation, weights: list[torch.Tensor]) -> None:
        copies, self._factors = self._factors, None
        for group, _ in adaptation.factors:
            group.monitor.watch()
        fetched = {
            group: copies[group].weights() if copies else group.sources
            for group, _ in adaptation.factors
        }
        adaptation.apply(weights, fetched, are_sources=copies is None)

    def settle(self) -> None:
        """Order the transfer before later work, which may reuse its memory once it is freed."""
        if self.transfer:
            self.transfer.wait()

    def __del__(self) -> None:
        self.settle()
