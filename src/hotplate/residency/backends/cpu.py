"""The CPU's backend, for which the host's memory is the device's.

Without a budget it computes with the user's tensors. Under one, the weights live in files, and the
pages of them that are in this process stand for device memory.
"""

import mmap
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from hotplate import forks
from hotplate.residency.backends.base import Backend, GraphKind, Loader
from hotplate.residency.copies import DeviceCopy, Transfer
from hotplate.weights import derived_ram
from hotplate.weights.allowance import Allowances, allowances
from hotplate.weights.group import WeightGroup
from hotplate.weights.host import ram
from hotplate.weights.layout import WeightLayout

_WORTH_A_THREAD = 16 << 20


class CpuBackend(Backend):
    """Drives the CPU, with one helper thread that reads files ahead."""

    compiles = True
    graph_kind = GraphKind.OPS
    is_selected_by_moving = False
    counts_activations = False
    # Its own group norm takes channels last, where a GPU's transposes twice.
    eager_layers = (nn.GroupNorm,)

    def __init__(self, torch_device: torch.device) -> None:
        super().__init__(torch_device)
        self._reader = forks.Worker("hotplate-copy")

    def loader(self, has_budget: bool) -> Loader:
        return MappingLoader(self) if has_budget else BorrowingLoader(self)

    def weight_layout(self, channels_last: bool) -> WeightLayout:
        return WeightLayout()  # oneDNN has a layout of its own for the weights of convolutions

    def conv_input(self, sample: torch.Tensor) -> torch.Tensor:
        # So the input decides the layout of every convolution outside the programs.
        return sample.contiguous(memory_format=torch.channels_last)

    def total_bytes(self) -> int:
        return ram()[1]

    def read_ahead(self, buffers: Sequence[torch.Tensor]) -> Transfer:
        """Start reading the pages of mapped files."""
        # One byte of each page, since MADV_WILLNEED reads only the start of a long range.
        samples = [buffer.numpy()[:: mmap.PAGESIZE] for buffer in buffers]
        return _ThreadTransfer(self._reader, lambda: [each.max() for each in samples])

    def synchronize(self) -> None:
        self._reader.submit(int)()


class _ThreadTransfer:
    """Work on the helper thread. The CPU has no queue, so to order work after it is to block."""

    def __init__(self, worker: forks.Worker, work: Callable[[], Any]) -> None:
        self.wait = self.synchronize = worker.submit(work)


class _MappedCopy(DeviceCopy):
    """The pages of a group's files, which are dropped with this object."""

    def weights(self) -> list[torch.Tensor]:
        if self._weights is None:
            if self.group.mapped_weights is None:
                self.group.keep_mapped(super().weights())
            self.settle()
            self.group.map()
            self._weights, self.transfer = self.group.mapped_weights, None
        return super().weights()

    def __del__(self) -> None:
        super().__del__()
        self.group.unmap()


class MappingLoader(Loader):
    """Computes with the pages of files: a group's own, its merged LoRAs and its derived weights."""

    slots = 3
    prefetches = keeps_addresses = True

    def __init__(self, backend: CpuBackend) -> None:
        super().__init__(backend.torch_device)
        self._backend = backend

    def copy(
        self, group: WeightGroup, layout: WeightLayout, buffer: torch.Tensor | None = None
    ) -> DeviceCopy:
        """Map `group`. A ring's `buffer` only holds its place, and takes no pages."""
        group.ensure_flat_buffer(in_file=True)
        group.monitor.watch()
        copy = _MappedCopy(group, group.nbytes, group.mapped, buffer=buffer)
        if group.nbytes >= _WORTH_A_THREAD:
            copy.transfer = self._backend.read_ahead(group.bytes_to_map())
        return copy

    def load(self, group: WeightGroup, layout: WeightLayout) -> DeviceCopy:
        return self.copy(group, layout)

    def allocate_slots(self, count: int, nbytes: int) -> list[torch.Tensor]:
        return [torch.empty(nbytes, dtype=torch.uint8, device="meta")] * count

    def pack(self, group: WeightGroup) -> None:
        group.ensure_flat_buffer(in_file=True)

    def holds_sources(self, group: WeightGroup) -> bool:
        return False

    def derived_allowances(self, groups: Sequence[WeightGroup], budget: int | None) -> Allowances:
        limit = derived_ram.most() if budget is None else budget
        spare = limit - sum(group.nbytes for group in groups)
        places = (place for group in groups for place in group.places)
        return allowances(places, spare, replace_weights=budget is not None)

    def derived_bytes(self, groups: Iterable[WeightGroup]) -> int:
        return sum(group.derived.growth for group in groups)


class BorrowingLoader(MappingLoader):
    """Computes with the user's own tensors. Only blocks that the user has offloaded are mapped."""

    prefetches = can_evict = keeps_addresses = False

    def load(self, group: WeightGroup, layout: WeightLayout) -> DeviceCopy:
        if not (group.devices <= {self.device} and group.is_usable_in_place()):
            self.pack(group)
        return self.borrow(group, layout)

    def pack(self, group: WeightGroup) -> None:
        group.ensure_flat_buffer()

    def derived_bytes(self, groups: Iterable[WeightGroup]) -> int:
        in_ram = [group for group in groups if not group.derived.in_file]
        return sum(group.derived.nbytes + group.merged_bytes for group in in_ram)

    def device_bytes(self, groups: Iterable[WeightGroup], held: int) -> int:
        groups = list(groups)
        return sum(group.nbytes for group in groups) + self.derived_bytes(groups)

    def host_location(self, groups: Sequence[WeightGroup]) -> str:
        return "file" if super().host_location(groups) == "file" else "device"
