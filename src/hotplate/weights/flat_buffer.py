"""A weight group's tensors in one host buffer, so that a single copy moves them to a device."""

from collections.abc import Callable, Sequence

import torch

from hotplate import forks
from hotplate.weights import host
from hotplate.weights.layout import Place
from hotplate.weights.region import Region

# Pins a buffer and returns what unpins it, or None if the driver refuses.
Pinner = Callable[[torch.Tensor], Callable[[], None] | None]


class FlatBuffer:
    """A group's weights in one host buffer, so that one copy moves them all.

    `buffer` is all of a region's bytes, and `tensors` are the weights at their places in it.
    """

    def __init__(self, region: Region, places: Sequence[Place]) -> None:
        self.region = region
        self._wants_pinning = self._was_refused = False
        self.buffer = region.tensor(0, region.nbytes)
        self.tensors = [place.shaped(region.tensor(place.offset, place.nbytes)) for place in places]

    def fill(self, tensors: Sequence[torch.Tensor]) -> None:
        for target, tensor in zip(self.tensors, tensors, strict=True):
            target.copy_(tensor.detach())
        self.region.forget_pages()

    @property
    def in_file(self) -> bool:
        return self.region.in_file

    @property
    def pinned(self) -> bool | None:
        """Whether it is pinned. None if it is in a file, or pinning has not been tried."""
        return self.region.is_pinned if self._wants_pinning and not self.in_file else None

    def pin(self, pinner: Pinner) -> None:
        """Pin the buffer until it is freed or displaced. A refusal only slows copies."""
        region, self._wants_pinning = self.region, True
        if region.is_pinned or region.in_file:
            return
        with host.ACCOUNT:
            if not region.in_file and host.make_room_to_pin(region, self._was_refused):
                unpin = pinner(self.buffer)
                self._was_refused = unpin is None
                if unpin:
                    region.unpin = forks.finalize(self, _unpin, unpin, self.buffer)
                    region.unpin.atexit = False


def _unpin(unpin: Callable[[], None], buffer: torch.Tensor) -> None:
    """`buffer` is an argument so that it stays mapped until the device has let go of it."""
    unpin()
