"""Quantizing a component unit by unit, within the host's RAM."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import torch

from hotplate.errors import BudgetError
from hotplate.sizes import format_bytes
from hotplate.weights import host, pages
from hotplate.weights.flatten import flatten
from hotplate.weights.group import WeightGroup
from hotplate.weights.use import Use

if TYPE_CHECKING:
    from hotplate.runtime.runner import ModelRunner


def require_room(component: "ModelRunner", nbytes: int) -> None:
    """Raise unless RAM and the cache's disk together can take `nbytes` more."""
    in_ram = max(0, host.spare_ram())
    if nbytes > in_ram and nbytes > in_ram + (on_disk := component.host.spare_disk()):
        raise BudgetError(
            f"quantizing {component.label} needs {format_bytes(nbytes)} more on the host, but RAM "
            f"can spare {format_bytes(in_ram)} and {component.host.folder} {format_bytes(on_disk)}"
            "; free some of either, pass a cache_dir on another disk, or drop quantize"
        )


def bytes_to_lend(components: Iterable["ModelRunner"]) -> int:
    """What calibration adds to the host, by packing weights that are not in its RAM yet."""
    packing = (c for c in components if c.manager.device.streams and not c.manager.in_place)
    groups = (group for component in packing for group in component.groups.values())
    return sum(group.nbytes for group in groups if not group.flat_buffer and not _is_on_heap(group))


def _is_on_heap(group: WeightGroup) -> bool:
    """Whether it is in RAM, and not on a device or mapped from a checkpoint. One page tells."""
    leaves: list[torch.Tensor] = []
    for source in group.sources:
        flatten(source, leaves)
    largest = max(leaves, key=lambda leaf: leaf.nbytes, default=None)
    if largest is None or not largest.is_cpu:
        return False
    return pages.is_anonymous(largest.data_ptr() + largest.nbytes // 2)


def convert(component: "ModelRunner", groups: Collection[WeightGroup]) -> None:
    """Give `units` the form that the quantizer now wants. The heap never holds more than one."""
    executor, manager = component.executor, component.manager
    executor.adapt({})
    executor.forget_copies()
    # No pass reads a quantized layer's floats, so they are the first to give up their RAM.
    for group in groups:
        group.use.clear()
    for group in groups:
        is_loose = not group.flat_buffer and not group.is_converted
        if is_loose and (_is_on_heap(group) or group.devices != {torch.device("cpu")}):
            group.ensure_flat_buffer()  # from where they can move to a file
        group.use, group.converter = Use(component.host.in_every_step), component.quantizer
        group.reread()
        if group.is_converted:
            group.use.count()
            group.ensure_flat_buffer(in_file=manager.device.is_host and not manager.in_place)
    component.follow_quantizer()
