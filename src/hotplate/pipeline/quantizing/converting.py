"""Quantizing a component unit by unit, within the host's RAM."""

from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import torch

from hotplate.errors import BudgetError
from hotplate.sizes import format_bytes
from hotplate.weights import host, pages
from hotplate.weights.flatten import flatten
from hotplate.weights.unit import Unit
from hotplate.weights.use import Use

if TYPE_CHECKING:
    from hotplate.pipeline.component import Component


def require_room(component: "Component", nbytes: int) -> None:
    """Raise unless RAM and the cache's disk together can take `nbytes` more."""
    in_ram = max(0, host.spare_ram())
    if nbytes > in_ram and nbytes > in_ram + (on_disk := component.host.spare_disk()):
        raise BudgetError(
            f"quantizing {component.label} needs {format_bytes(nbytes)} more on the host, but RAM "
            f"can spare {format_bytes(in_ram)} and {component.host.folder} {format_bytes(on_disk)}"
            "; free some of either, pass a cache_dir on another disk, or drop quantize"
        )


def bytes_to_lend(components: Iterable["Component"]) -> int:
    """What calibration adds to the host, by packing weights that are not in its RAM yet."""
    packing = (c for c in components if c.manager.device.streams and not c.manager.in_place)
    units = (unit for component in packing for unit in component.units.values())
    return sum(unit.nbytes for unit in units if not unit.pack and not _is_on_heap(unit))


def _is_on_heap(unit: Unit) -> bool:
    """Whether it is in RAM, and not on a device or mapped from a checkpoint. One page tells."""
    leaves: list[torch.Tensor] = []
    for source in unit.sources:
        flatten(source, leaves)
    largest = max(leaves, key=lambda leaf: leaf.nbytes, default=None)
    if largest is None or not largest.is_cpu:
        return False
    return pages.is_anonymous(largest.data_ptr() + largest.nbytes // 2)


def convert(component: "Component", units: Collection[Unit]) -> None:
    """Give `units` the form that the quantizer now wants. The heap never holds more than one."""
    executor, manager = component.executor, component.manager
    executor.adapt({})
    executor.forget_copies()
    # No pass reads a quantized layer's floats, so they are the first to give up their RAM.
    for unit in units:
        unit.use.clear()
    for unit in units:
        is_loose = not unit.pack and not unit.is_converted
        if is_loose and (_is_on_heap(unit) or unit.devices != {torch.device("cpu")}):
            unit.packed()  # from where they can move to a file
        unit.use, unit.converter = Use(component.host.in_every_step), component.quantizer
        unit.reread()
        if unit.is_converted:
            unit.use.count()
            unit.packed(in_file=manager.device.is_host and not manager.in_place)
    component.follow_quantizer()
