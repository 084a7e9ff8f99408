"""Converts a model's weight groups to a selection of layers, one group at a time.

Only one group's new weights are ever on the heap, so a model can be larger than the spare RAM.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from hotplate.errors import BudgetError
from hotplate.quantize.quantizer import BaseQuantizer, Quantizer, Selection
from hotplate.residency.executor import Executor
from hotplate.residency.manager import Manager
from hotplate.sizes import format_bytes
from hotplate.weights import host, pages
from hotplate.weights.flatten import leaves_of
from hotplate.weights.group import WeightGroup
from hotplate.weights.host import HostAllocator
from hotplate.weights.use import Use


@dataclass(frozen=True)
class ModelHandle:
    """A partitioned model, and the means to move its weights. Hold the device's lock to use it."""

    label: str
    root: nn.Module
    modules: Mapping[str, nn.Module]  # by name; a weight group has the name of its module
    groups: Mapping[str, WeightGroup]
    executor: Executor
    manager: Manager
    host: HostAllocator
    quantizer: BaseQuantizer | None

    @property
    def device(self) -> torch.device:
        return self.manager.backend.torch_device


def room_maker(manager: Manager, executor: Executor) -> Callable[[int], int]:
    """Return a `Quantizer`'s `make_room`, which evicts any model but that of `executor`.

    The executor's groups hold the quantizer, so a strong reference back would be a cycle, and a
    dropped model would keep its device memory until the next garbage collection.
    """
    reference = weakref.ref(executor)

    def make_room(nbytes: int) -> int:
        own = reference()
        return manager.make_room(nbytes, but=own) if own else nbytes

    return make_room


def apply(model: ModelHandle, quantizer: Quantizer, selection: Selection) -> None:
    """Quantize the selected layers. After a failure the whole model is in float."""
    if selection == quantizer.selection:
        return
    require_host_memory(model, quantizer.added_bytes(model.groups.values(), selection))
    with model.manager.lock:  # taken once more, so that a fork waits for the end
        try:
            _convert(model, quantizer, selection)
        except BaseException:
            _convert(model, quantizer, Selection())
            raise


def _convert(model: ModelHandle, quantizer: Quantizer, selection: Selection) -> None:
    groups = quantizer.select(selection, model.groups.values())
    model.executor.adapt({})
    model.executor.forget_copies()
    # No step reads a quantized layer's floats, so they are the first to give up their RAM.
    for group in groups:
        group.use.clear()
    for group in groups:
        is_loose = not group.flat_buffer and not group.is_converted
        if is_loose and (_is_on_heap(group) or group.devices != {torch.device("cpu")}):
            group.ensure_flat_buffer()  # only from there can the floats move to a file
        group.use, group.converter = Use(model.host.in_every_step), quantizer
        group.reread()
        if group.is_converted:
            group.use.count()
            model.manager.loader.pack(group)


def require_host_memory(model: ModelHandle, nbytes: int) -> None:
    """Raise unless RAM and the cache's disk together can take `nbytes` more."""
    in_ram = max(0, host.spare_ram())
    if nbytes > in_ram and nbytes > in_ram + (on_disk := model.host.spare_disk()):
        raise BudgetError(
            f"quantizing {model.label} needs {format_bytes(nbytes)} more on the host, but RAM "
            f"can spare {format_bytes(in_ram)} and {model.host.folder} {format_bytes(on_disk)}"
            "; free some of either, pass a cache_dir on another disk, or drop quantize"
        )


def flat_buffer_bytes(models: Iterable[ModelHandle]) -> int:
    """The RAM that running `models` takes, for flat buffers of weights that are not in RAM yet."""
    copying = (m for m in models if m.manager.loader.prefetches)
    groups = (group for model in copying for group in model.groups.values())
    return sum(group.nbytes for group in groups if not group.flat_buffer and not _is_on_heap(group))


def _is_on_heap(group: WeightGroup) -> bool:
    """Whether a group is in RAM, and not on a device or mapped from a file. It samples one page."""
    leaves = (leaf for source in group.sources for leaf in leaves_of(source))
    largest = max(leaves, key=lambda leaf: leaf.nbytes, default=None)
    if largest is None or not largest.is_cpu:
        return False
    return pages.is_anonymous(largest.data_ptr() + largest.nbytes // 2)
