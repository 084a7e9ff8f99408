"""One block's tensors in one host buffer, so that a single copy moves them."""

import weakref
from collections.abc import Callable, Sequence

import torch

from hotplate import forks
from hotplate.weights import host
from hotplate.weights.layout import Place
from hotplate.weights.region import Region

Pinner = Callable[[torch.Tensor], Callable[[], None] | None]

_packs: "weakref.WeakValueDictionary[int, FlatBuffer]" = (
    weakref.WeakValueDictionary()
)  # by convolution


class FlatBuffer:
    def __init__(self, region: Region, places: Sequence[Place]) -> None:
        self.region = region
        self._wants_pinning = self._was_refused = False
        self.buffer = region.tensor(0, region.nbytes)
        self.tensors = [place.shaped(region.tensor(place.offset, place.nbytes)) for place in places]
        convolutions = {tensor.data_ptr(): self for tensor in self.tensors if tensor.ndim > 3}
        self._has_convolutions = bool(convolutions)
        _packs.update(convolutions)

    def fill(self, tensors: Sequence[torch.Tensor]) -> None:
        for packed, tensor in zip(self.tensors, tensors, strict=True):
            packed.copy_(tensor.detach())
        self.region.forget_pages()

    def forget_convolutions(self) -> None:
        """A CPU's programs keep those weights in a layout of their own, and read only that."""
        if self._has_convolutions:
            self.region.forget_pages()

    @property
    def in_file(self) -> bool:
        return self.region.in_file

    @property
    def pinned(self) -> bool | None:
        """None if it does not apply, or has not been tried."""
        return self.region.is_pinned if self._wants_pinning and not self.in_file else None

    def pin(self, pinner: Pinner) -> None:
        """Pin the buffer until the pack ends or yields to another. A refusal only slows copies."""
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


def forget_pages_of(convolution: torch.Tensor) -> None:
    if pack := _packs.get(convolution.data_ptr()):
        pack.forget_convolutions()


def _unpin(unpin: Callable[[], None], buffer: torch.Tensor) -> None:
    """`buffer` is an argument so that it stays mapped until the device has let go of it."""
    unpin()
