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
from hotplate.residency.backends.base import Copier, GraphKind, Loader
from hotplate.residency.backends.streaming import StreamingBackend, UploadLoader
from hotplate.residency.copies import DeviceCopy, Transfer
from hotplate.weights.flat_buffer import FlatBuffer
from hotplate.weights.group import WeightGroup
from hotplate.weights.host import ram, usable_cores
from hotplate.weights.layout import Prepacking, WeightLayout

_WORTH_A_THREAD = 16 << 20


class CpuBackend(StreamingBackend):
    """Drives the CPU, with one helper thread in place of a copy stream."""

    compiles = True
    graph_kind = GraphKind.OPS
    is_selected_by_moving = False
    counts_activations = False
    # Its own group norm takes channels last, where a GPU's transposes twice.
    eager_layers = (nn.GroupNorm,)

    def __init__(self, torch_device: torch.device) -> None:
        super().__init__(torch_device)
        self._copier = forks.Worker("hotplate-copy")

    def loader(self, has_budget: bool) -> Loader:
        return MappingLoader(self) if has_budget else BorrowingLoader(self)

    def weight_layout(self, channels_last: bool) -> WeightLayout:
        return WeightLayout()  # oneDNN has a layout of its own for the weights of convolutions

    def conv_input(self, sample: torch.Tensor) -> torch.Tensor:
        # So the input decides the layout of every convolution outside the programs.
        return sample.contiguous(memory_format=torch.channels_last)

    def total_bytes(self) -> int:
        return ram()[1]

    def upload(self, destination: torch.Tensor, source: torch.Tensor) -> Transfer | None:
        if torch.get_num_threads() >= usable_cores():  # a thread would only get in compute's way
            destination.copy_(source)
            return None
        # numpy copies on this thread alone; torch would start a second team of OpenMP threads.
        into, data = destination.numpy(), source.numpy()
        return _ThreadTransfer(self._copier, lambda: into.__setitem__(..., data))

    def read_ahead(self, buffer: torch.Tensor) -> Transfer | None:
        """Start reading the pages of a mapped file."""
        # One byte of each page, since MADV_WILLNEED reads only the start of a long range.
        return _ThreadTransfer(self._copier, buffer.numpy()[:: mmap.PAGESIZE].max)

    def synchronize(self) -> None:
        self._copier.submit(int)()


class _ThreadTransfer:
    """A copy on the helper thread. The CPU has no queue, so to order work after it is to block."""

    def __init__(self, worker: forks.Worker, copy: Callable[[], Any]) -> None:
        self.wait = self.synchronize = worker.submit(copy)


class _MappedCopy(DeviceCopy):
    """The pages of a group's file, which are dropped with this object."""

    def __del__(self) -> None:
        super().__del__()
        self.group.unmap()


class MappingLoader(UploadLoader):
    """Computes with the pages of a group's file. Only merging a LoRA takes a real copy."""

    _backend: CpuBackend
    refills = False  # whether a group is mapped or copied depends on its LoRAs

    def load(self, group: WeightGroup, layout: WeightLayout) -> DeviceCopy:
        return self.copy(group, layout) if group.adaptation else self._map(group, layout, None)

    def streamer(self, groups: Sequence[WeightGroup]) -> Copier:
        # LoRAs are merged into a slot, whose pages would then count on top of any mapped ones.
        return self.copy if any(group.adaptation for group in groups) else self._map

    def _map(
        self, group: WeightGroup, layout: WeightLayout, slot: torch.Tensor | None
    ) -> DeviceCopy:
        """Map `group`. A `slot` only holds its place, and takes no pages while it is unwritten."""
        copy = _MappedCopy(group, group.nbytes, group.mapped, buffer=slot)
        source = self._stage(group)
        group.monitor.watch()
        if group.nbytes >= _WORTH_A_THREAD:
            copy.transfer = self._backend.read_ahead(source.buffer[: group.nbytes])
        return copy

    def _stage(self, group: WeightGroup) -> FlatBuffer:
        return group.ensure_flat_buffer(in_file=True)

    def pack(self, group: WeightGroup) -> None:
        self._stage(group)

    def holds_sources(self, group: WeightGroup) -> bool:
        return False

    def prepacking(self, resident: DeviceCopy | None) -> Prepacking:
        # The file's pages are dropped once a program has its own form, which takes their place.
        return Prepacking.SAME_SIZE if isinstance(resident, _MappedCopy) else Prepacking.NOTHING

    def notes(self, groups: Sequence[WeightGroup]) -> list[str]:
        return []


class BorrowingLoader(MappingLoader):
    """Computes with the user's own tensors. Only blocks that the user has offloaded are mapped."""

    prefetches = can_evict = False

    def load(self, group: WeightGroup, layout: WeightLayout) -> DeviceCopy:
        if not (group.devices <= {self.device} and group.is_usable_in_place()):
            self.pack(group)
        return self.borrow(group, layout)

    def pack(self, group: WeightGroup) -> None:
        group.ensure_flat_buffer()

    def prepacking(self, resident: DeviceCopy | None) -> Prepacking:
        return Prepacking.ALL

    def device_bytes(self, groups: Iterable[WeightGroup], held: int) -> int:
        return sum(group.nbytes for group in groups)

    def host_location(self, groups: Sequence[WeightGroup]) -> str:
        return "file" if super().host_location(groups) == "file" else "device"
