"""A unit's weights on the device, and the three ways in which they get there."""

from collections.abc import Callable

import torch

from hotplate.residency.device import Device, Transfer
from hotplate.weights.recipe import Recipe
from hotplate.weights.unit import Unit


class Copy:
    """May still be in flight. `weights` waits for it."""

    def __init__(
        self,
        unit: Unit,
        nbytes: int,
        leaves: Callable[[], list[torch.Tensor]],
        transfer: Transfer | None = None,
        buffer: torch.Tensor | None = None,
    ) -> None:
        self.unit = unit
        self.revision = unit.revision
        self.nbytes = nbytes  # beyond the sources' own
        self.transfer = transfer
        self.buffer = buffer
        self._leaves: Callable[[], list[torch.Tensor]] | None = leaves
        self._weights: list[torch.Tensor] | None = None

    @property
    def is_current(self) -> bool:
        # A copy that was interrupted while it was rearranged has neither of these.
        whole = self._leaves is not None or self._weights is not None
        return whole and self.revision == self.unit.revision

    def weights(self) -> list[torch.Tensor]:
        if self._weights is None:
            self.settle()
            leaves, self._leaves = self._leaves, None
            assert leaves is not None
            with torch.inference_mode(False), torch.no_grad():
                self._weights = self.unit.weights(leaves())
            self.transfer = None
            self.unit.forget_pages()
        return self._weights

    def settle(self) -> None:
        """Order the transfer before later work, which may reuse its memory once it is freed."""
        if self.transfer:
            self.transfer.wait()

    def __del__(self) -> None:
        self.settle()


def in_place(unit: Unit, recipe: Recipe) -> Copy:
    """Use sources that are on the device already."""
    relaid = sum(unit.relaid_bytes(recipe))
    unit.watch_bytes()  # a program may keep a weight in a layout of its own
    return Copy(unit, relaid, lambda: unit.in_place(recipe))


def copied(unit: Unit, recipe: Recipe, device: Device) -> Copy:
    """Copy tensor by tensor, when the weights are first asked for."""
    unit.watch_bytes()
    return Copy(unit, unit.nbytes, lambda: unit.copied_to(device.torch_device, recipe))


def uploaded(unit: Unit, recipe: Recipe, device: Device, slot: torch.Tensor | None) -> Copy:
    """Start one flat copy of the pack, into `slot` or into a buffer of its own."""
    pack = unit.packed(in_file=device.is_host)
    pack.pin(device.pin)
    unit.watch_bytes()
    buffer = allocate(device, unit.nbytes) if slot is None else slot
    transfer = device.upload(buffer[: unit.nbytes], pack.buffer[: unit.nbytes])
    if transfer is None:
        unit.forget_pages()
    return Copy(unit, unit.nbytes, lambda: unit.unpacked(buffer, recipe), transfer, buffer)


def allocate(device: Device, nbytes: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(nbytes, dtype=torch.uint8, device=device.torch_device)
