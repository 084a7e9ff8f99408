"""A unit's weights on the device, and the four ways in which they get there."""

from collections.abc import Callable

import torch

from hotplate.residency.device import Device, Transfer
from hotplate.weights.group import Adaptation, WeightGroup
from hotplate.weights.layout import WeightLayout


class Copy:
    """May still be in flight. `weights` waits for it."""

    transfer: Transfer | None = None  # an interrupt may leave `__init__` unfinished

    def __init__(
        self,
        group: WeightGroup,
        nbytes: int,
        leaves: Callable[[], list[torch.Tensor]],
        transfer: Transfer | None = None,
        buffer: torch.Tensor | None = None,
        factors: "dict[WeightGroup, Copy] | None" = None,
    ) -> None:
        """`factors` are copies of the LoRAs to merge. None means that `leaves` are the sources."""
        self.group = group
        self.revision, self._adaptation = group.revision, group.adaptation
        self.nbytes = nbytes + group.branch_bytes  # beyond the sources' own
        self._factors = factors
        self.transfer = transfer
        self.buffer = buffer
        self._leaves: Callable[[], list[torch.Tensor]] | None = leaves
        self._weights: list[torch.Tensor] | None = None

    @property
    def is_current(self) -> bool:
        # A copy that was interrupted while it was rearranged has neither of these.
        whole = self._leaves is not None or self._weights is not None
        return (
            whole
            and self.revision == self.group.revision
            and self._adaptation is self.group.adaptation
        )

    def weights(self) -> list[torch.Tensor]:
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


class Mapped(Copy):
    """A CPU under a budget computes with the pages of the pack's file, and drops them after."""

    def __init__(
        self, group: WeightGroup, device: Device, slot: torch.Tensor | None = None
    ) -> None:
        """A `slot` only holds the unit's place. Memory that is never written takes no pages."""
        super().__init__(group, group.nbytes, group.mapped, buffer=slot)
        pack = group.ensure_flat_buffer(in_file=True)
        group.monitor.watch()
        self.transfer = device.read_ahead(pack.buffer[: group.nbytes])

    def __del__(self) -> None:
        super().__del__()
        self.group.unmap()


def in_place(group: WeightGroup, layout: WeightLayout, device: Device) -> Copy:
    """Use sources that are on the device already."""
    relaid = sum(group.relaid_bytes(layout))
    group.monitor.watch()  # a program may keep a weight in a layout of its own
    return Copy(group, relaid, lambda: group.in_place(device.torch_device, layout))


def copied(group: WeightGroup, layout: WeightLayout, device: Device) -> Copy:
    """Copy tensor by tensor, when the weights are first asked for."""
    group.monitor.watch()
    return Copy(
        group,
        group.nbytes,
        lambda: group.copied_to(device.torch_device, layout),
        factors=_factors(group, device),
    )


def uploaded(
    group: WeightGroup, layout: WeightLayout, device: Device, slot: torch.Tensor | None
) -> Copy:
    """Start one flat copy of the pack, into `slot` or into a buffer of its own."""
    factors = _factors(group, device)
    group.use.count()
    pack = group.ensure_flat_buffer(in_file=device.is_host)
    pack.pin(device.pin)
    group.monitor.watch()
    buffer = allocate(device, group.nbytes) if slot is None else slot
    transfer = device.upload(buffer[: group.nbytes], pack.buffer[: group.nbytes])
    if transfer is None:
        group.forget_pages()
    return Copy(
        group, group.nbytes, lambda: group.views_of(buffer, layout), transfer, buffer, factors
    )


def _factors(group: WeightGroup, device: Device) -> dict[WeightGroup, Copy]:
    """They travel with the unit, and are freed as soon as they are merged."""

    def fetched(factors: WeightGroup) -> Copy:
        if factors.devices == {device.torch_device}:
            return in_place(factors, WeightLayout(), device)
        if device.streams:
            return uploaded(factors, WeightLayout(), device, None)
        return copied(factors, WeightLayout(), device)

    return {each: fetched(each) for each, _ in group.adaptation.factors} if group.adaptation else {}


def allocate(device: Device, nbytes: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(nbytes, dtype=torch.uint8, device=device.torch_device)
