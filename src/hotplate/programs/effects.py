"""Telling whether a pass did more than return its result, so that running it again would show."""

from collections.abc import Iterable

import torch

from hotplate.torch_private import version


class Effects:
    """Make one before the pass."""

    def __init__(self, tensors: Iterable[torch.Tensor], device: torch.device) -> None:
        self._tensors, self._device = list(tensors), device
        self._versions = list(map(version, self._tensors))
        self._generators = self._random_states()

    def _random_states(self) -> list[torch.Tensor]:
        on_gpu = [torch.cuda.get_rng_state(self._device)] if self._device.type == "cuda" else []
        return [torch.get_rng_state(), *on_gpu]

    def found(self) -> str:
        if list(map(version, self._tensors)) != self._versions:
            return "its code writes into an input, or into a tensor that it keeps"
        if not all(map(torch.equal, self._random_states(), self._generators)):
            return "it draws random numbers"
        return ""
