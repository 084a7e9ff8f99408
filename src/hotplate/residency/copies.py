"""A unit's weights on the device, and the four ways in which they get there."""

from collections.abc import Callable

import torch

from hotplate.residency.device import Device, Transfer
from hotplate.weights.lora import Adaptation
from hotplate.weights.recipe import Recipe
from hotplate.weights.unit import Unit


class Copy:
    """May still be in flight. `weights` waits for it."""

    transfer: Transfer | None = None  # an interrupt may leave `__init__` unfinished

    def __init__(
        self,
        unit: Unit,
        nbytes: int,
        leaves: Callable[[], list[torch.Tensor]],
        transfer: Transfer | None = None,
        buffer: torch.Tensor | None = None,
        factors: "dict[Unit, Copy] | None" = None,
    ) -> None:
        """`factors` are copies of the LoRAs to merge. None means that `leaves` are the sources."""
        self.unit = unit
        self.revision, self._adaptation = unit.revision, unit.adaptation
        self.nbytes = nbytes + unit.branch_bytes  # beyond the sources' own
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
            and self.revision == self.unit.revision
            and self._adaptation is self.unit.adaptation
        )

    def weights(self) -> list[torch.Tensor]:
        if self._weights is None:
            self.settle()
            leaves, self._leaves = self._leaves, None
            assert leaves is not None
            with torch.inference_mode(False), torch.no_grad():
                weights = self.unit.weights(leaves())
                if self._adaptation:
                    self._adapt(self._adaptation, weights)
            self._weights, self.transfer = weights, None
            self.unit.forget_pages()
        return self._weights

    def _adapt(self, adaptation: Adaptation, weights: list[torch.Tensor]) -> None:
        copies, self._factors = self._factors, None
        for unit, _ in adaptation.factors:
            unit.monitor.watch()
        fetched = {
            unit: copies[unit].weights() if copies else unit.sources
            for unit, _ in adaptation.factors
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

    def __init__(self, unit: Unit, device: Device, slot: torch.Tensor | None = None) -> None:
        """A `slot` only holds the unit's place. Memory that is never written takes no pages."""
        super().__init__(unit, unit.nbytes, unit.mapped, buffer=slot)
        pack = unit.packed(in_file=True)
        unit.monitor.watch()
        self.transfer = device.read_ahead(pack.buffer[: unit.nbytes])

    def __del__(self) -> None:
        super().__del__()
        self.unit.unmap()


def in_place(unit: Unit, recipe: Recipe, device: Device) -> Copy:
    """Use sources that are on the device already."""
    relaid = sum(unit.relaid_bytes(recipe))
    unit.monitor.watch()  # a program may keep a weight in a layout of its own
    return Copy(unit, relaid, lambda: unit.in_place(device.torch_device, recipe))


def copied(unit: Unit, recipe: Recipe, device: Device) -> Copy:
    """Copy tensor by tensor, when the weights are first asked for."""
    unit.monitor.watch()
    return Copy(
        unit,
        unit.nbytes,
        lambda: unit.copied_to(device.torch_device, recipe),
        factors=_factors(unit, device),
    )


def uploaded(unit: Unit, recipe: Recipe, device: Device, slot: torch.Tensor | None) -> Copy:
    """Start one flat copy of the pack, into `slot` or into a buffer of its own."""
    factors = _factors(unit, device)
    unit.use.count()
    pack = unit.packed(in_file=device.is_host)
    pack.pin(device.pin)
    unit.monitor.watch()
    buffer = allocate(device, unit.nbytes) if slot is None else slot
    transfer = device.upload(buffer[: unit.nbytes], pack.buffer[: unit.nbytes])
    if transfer is None:
        unit.forget_pages()
    return Copy(unit, unit.nbytes, lambda: unit.unpacked(buffer, recipe), transfer, buffer, factors)


def _factors(unit: Unit, device: Device) -> dict[Unit, Copy]:
    """They travel with the unit, and are freed as soon as they are merged."""

    def fetched(factors: Unit) -> Copy:
        if factors.devices == {device.torch_device}:
            return in_place(factors, Recipe(), device)
        if device.streams:
            return uploaded(factors, Recipe(), device, None)
        return copied(factors, Recipe(), device)

    return {each: fetched(each) for each, _ in unit.adaptation.factors} if unit.adaptation else {}


def allocate(device: Device, nbytes: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(nbytes, dtype=torch.uint8, device=device.torch_device)
