"""One block's tensors in one host buffer, so that a single copy moves them."""

import weakref
from collections.abc import Callable, Sequence

import torch

from hotplate.weights.host import Region
from hotplate.weights.layout import Place

Pinner = Callable[[torch.Tensor], Callable[[], None] | None]

_packs: "weakref.WeakValueDictionary[int, Pack]" = weakref.WeakValueDictionary()  # by convolution


class Pack:
    def __init__(self, region: Region, places: Sequence[Place]) -> None:
        self.region = region
        self.pinned: bool | None = None  # None until it has been tried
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

    def pin(self, pinner: Pinner) -> None:
        """Page-lock the buffer for as long as the pack lives. A refusal only slows copies."""
        if self.pinned is None and not self.in_file:
            unpin = pinner(self.buffer)
            self.pinned = unpin is not None
            if unpin:
                weakref.finalize(self, _unpin, unpin, self.buffer).atexit = False


def forget_pages_of(convolution: torch.Tensor) -> None:
    if pack := _packs.get(convolution.data_ptr()):
        pack.forget_convolutions()


def _unpin(unpin: Callable[[], None], buffer: torch.Tensor) -> None:
    """`buffer` is an argument so that it stays mapped until the device has let go of it."""
    unpin()
