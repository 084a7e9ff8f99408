"""The backend for any device that torch can copy a tensor to, such as MPS or DirectML."""

from collections.abc import Sequence

import torch

from hotplate.residency.backends.base import Backend, Loader
from hotplate.residency.copies import DeviceCopy
from hotplate.weights.group import WeightGroup
from hotplate.weights.layout import WeightLayout


class PlainLoader(Loader):
    """Copies tensor by tensor, when the weights are first asked for.

    That takes neither a stream nor a view of a byte buffer as another dtype.
    """

    def copy(
        self, group: WeightGroup, layout: WeightLayout, buffer: torch.Tensor | None = None
    ) -> DeviceCopy:
        group.monitor.watch()
        return DeviceCopy(
            group,
            group.nbytes,
            lambda: group.copied_to(self.device, layout),
            factors=self._copy_factors(group),
        )

    def load(self, group: WeightGroup, layout: WeightLayout) -> DeviceCopy:
        if self._can_borrow(group):
            return self.borrow(group, layout)
        if group.devices != {torch.device("cpu")}:
            self.pack(group)  # or it would take device memory twice
        return self.copy(group, layout)


class PlainBackend(Backend):
    """A device without streams, memory figures, programs or graphs."""

    @property
    def notes(self) -> Sequence[str]:
        return (f"{self.torch_device.type} has no streams, so weights move by plain copies",)

    def loader(self, has_budget: bool) -> Loader:
        return PlainLoader(self.torch_device)
