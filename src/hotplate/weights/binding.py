"""Binds a weight group's slots to device copies while a block runs, and keeps any write to them.

Only library code gets those copies: their memory may be reused for the next block, a LoRA may be
merged in, and not every write to them would show. Foreign code, such as a hook, gets the user's own
tensor, or a `Mirror` of it on the device.
"""

import contextlib
import contextvars
import threading
from collections.abc import Iterator, Sequence
from operator import is_, methodcaller
from typing import Protocol

import torch
from torch import nn

from hotplate.errors import HotplateError
from hotplate.torch_private import stack_frame, version, versions
from hotplate.weights.flatten import like, with_leaves
from hotplate.weights.layout import conform
from hotplate.weights.mirror import Mirror, cloned
from hotplate.weights.readers import TRUSTED, Reader, is_owner_running
from hotplate.weights.tracked import TrackedWeights

# The attribute of a device copy that keeps its data, which layerwise casting replaces.
ORIGINAL = "_hotplate_original"
_is_capturing = contextvars.ContextVar("capturing", default=False)
_data_ptr = methodcaller("data_ptr")


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """Give all code the device copies, since a graph capture cannot read values to check them.

    Use it only around the capture of a forward pass that has just run and edited nothing.
    """
    token = _is_capturing.set(True)
    try:
        yield
    finally:
        _is_capturing.reset(token)


class MergedLayers(Protocol):
    """What a binding must know about the LoRAs in its device copies."""

    @property
    def slots(self) -> set[int | None]:
        """The positions of the weights that differ from their sources."""

    def layer_of(self, position: int) -> set[int]:
        """Return the positions of the weight and bias of the adapted layer at `position`."""

    def reapply(self, weights: list[torch.Tensor], position: int) -> None:
        """Change only the layer at `position`, whose weights are fresh copies, in place."""


class Binding:
    """One use of a group's device copies, by one thread. It is made for every call of a block."""

    def __init__(
        self,
        group: TrackedWeights,
        weights: list[torch.Tensor],
        loras: MergedLayers | None,
        runs_other_code: bool,
        leaks_weights: bool,
    ) -> None:
        """With `runs_other_code`, what the user holds may be written between any two layers.

        With `leaks_weights`, a library's `forward` may pass its weights to foreign code.
        """
        self._group, self._monitor, self._loras = group, group.monitor, loras
        self._leaks_weights = leaks_weights
        self.weights, self.thread = list(weights), threading.get_ident()
        self._stamps = _stamps(weights)
        self._exposed: set[int] = set()
        self.source_ids = list(map(id, group.sources))
        if any(map(is_, weights, group.sources)):  # a source that is used as it is needs no care
            pairs = zip(self.source_ids, map(id, weights), strict=True)
            self.source_ids = [0 if source == weight else source for source, weight in pairs]
        if any(self.source_ids):
            self._monitor.watch()
        self.checks_reads = bool(
            leaks_weights or group.mirrors or (runs_other_code and self._monitor.reachable)
        )

    def read(self, position: int, reader: Reader) -> torch.Tensor:
        """Return the tensor that `reader` may have, with every write so far in it."""
        group = self._group
        if _is_capturing.get():
            return self.weights[position]
        source, ties = group.sources[position], group.ties[position]
        if reader is Reader.LIBRARY and self._leaks_weights and group.payloads[position] is source:
            reader = Reader.OTHER  # a quantized weight refuses writes by itself
        if reader not in TRUSTED and not isinstance(source, nn.Parameter):
            self._write_back()
        self._sync(ties)
        weight = self.weights[position]
        # A copy has another stamp if layerwise casting has widened it for this call, say.
        if reader in TRUSTED or _stamp(weight) != self._stamps[position]:
            return weight
        # A layer whose class was patched must still compute with its LoRA.
        is_merged = position in self._merged()
        if is_merged and is_owner_running(group.slots[position].table, stack_frame()):
            return weight
        self.checks_reads = True
        if reader is Reader.SAVE or source.device == weight.device:
            self._exposed.update(ties)
            self._monitor.expose(ties)
            return source
        return self._mirror(position).tensor

    def _mirror(self, position: int) -> Mirror:
        group = self._group
        source, weight = group.sources[position], self.weights[position]
        first = group.ties[position][0]
        mirror = group.mirrors.get(first)
        if mirror is None or (weight.grad_fn and not mirror.tensor.grad_fn):
            self._free_mirrors()
            if position in self._merged() or group.payloads[position] is not source:
                data = with_leaves(source, lambda leaf: leaf.to(weight.device))
            else:  # a module may update its own buffers
                data = weight if isinstance(source, nn.Parameter) else cloned(weight)
            mirror = group.mirrors[first] = Mirror(data, weight)
            # Whatever the user has put on the tensor, but not the parts of a subclass.
            vars(mirror.tensor).update(vars(source) | vars(mirror.tensor))
        return mirror

    def _free_mirrors(self) -> None:
        """Drop the mirrors that nobody holds, or custom layers would keep each block twice."""
        mirrors = self._group.mirrors
        for position in [position for position, each in mirrors.items() if not each.is_held]:
            self._sync(self._group.ties[position])
            del mirrors[position]

    def _merged(self) -> set[int | None]:
        return self._loras.slots if self._loras else set()

    def _sync(self, ties: list[int]) -> None:
        if self._group.sync_mirror(ties[0]):
            for position in ties:
                self._recopy(position)

    def _recopy(self, position: int) -> None:
        """Bind a new copy of an edited source. The old one may be in use, so it is not written."""
        group, loras = self._group, self._loras
        layer = loras.layer_of(position) if loras else set()
        device = self.weights[position].device
        for i in layer | {position}:
            old = self.weights[i]
            value = group.payload_of(i) if hasattr(old, "__tensor_flatten__") else group.sources[i]
            new = with_leaves(value, lambda leaf: leaf.to(device, copy=True))
            if type(new) is torch.Tensor and new.shape == old.shape:
                new = conform(new, old.stride())  # or the block would need another program
            self.weights[i] = like(old, new)
        if loras and layer:
            loras.reapply(self.weights, position)
        for i in layer | {position}:
            self._stamps[i] = _stamp(self.weights[i])

    def restore_slots(self) -> None:
        """Put the source back wherever a module has stored the copy or the mirror that it read."""
        group = self._group
        if not group.is_replaced():
            return
        for position, (table, name) in enumerate(group.slots):
            held, mirror = dict.get(table, name), group.mirrors.get(group.ties[position][0])
            if held is self.weights[position] or (mirror and held is mirror.tensor):
                table[name] = group.sources[position]

    def keep_writes(self) -> None:
        """Pass on to the sources whatever was written while they were bound."""
        if self._group.mirrors:
            self._group.collect_mirrors()
        if self._exposed:
            self._monitor.compare(self._exposed)
        self._write_back()

    def _write_back(self) -> None:
        """Copy what library code wrote into the device copies back to the sources."""
        group, before = self._group, self._stamps
        self._stamps = now = _stamps(self.weights)
        if now == before:
            return
        for i in (i for i, source_id in enumerate(self.source_ids) if source_id):
            weight, source = self.weights[i], group.sources[i]
            # Batch norm updates its statistics without moving their counters.
            is_written = now[i] != before[i] or not isinstance(source, nn.Parameter)
            if not is_written or _undo_casts(weight, before[i]):
                continue
            # A source that was written meanwhile, as by another thread, keeps that.
            if i not in self._merged() and not self._monitor.recheck(i):
                group.write(i, weight)
            self._monitor.is_outdated = True
        self._stamps = now = _stamps(self.weights)
        if any(now[i] != before[i] for i in self._merged() if i is not None):
            raise HotplateError(
                f"a layer of {group.name or 'the model'} edited its own weight while it ran with a "
                "LoRA merged in, which would write that LoRA into the model; edit it in a hook"
            )


def _stamp(weight: torch.Tensor) -> tuple[int, int]:
    return version(weight), weight.data_ptr()


def _stamps(weights: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    """`_stamp` of each, in a loop that runs no Python, since every call of a block takes two."""
    return list(zip(versions(weights), map(_data_ptr, weights), strict=True))


def _undo_casts(weight: torch.Tensor, before: tuple[int, int]) -> bool:
    """Give back its first data to a copy that layerwise casting has widened and narrowed again."""
    original = vars(weight).get(ORIGINAL)
    if original is None or weight.data_ptr() == before[1]:
        return False
    if is_undone := weight.dtype == original.dtype and weight.itemsize == 1:
        weight.data = original
    return is_undone
