"""Lending a unit's slots to device copies for a while, so that no write is lost or comes late.

Only library code gets those copies: their memory may be reused for the next block, a LoRA may be
merged in, and not every write to them would show. Other code, such as a hook, gets the user's own
tensor, or a `Mirror` of it on the device.
"""

import contextlib
import contextvars
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import nn

from hotplate.errors import HotplateError
from hotplate.torch_private import stack_frame, version
from hotplate.weights.aliases import Held
from hotplate.weights.edits import reachable
from hotplate.weights.flatten import leaves_of, like, with_leaves
from hotplate.weights.layout import conform
from hotplate.weights.readers import TRUSTED, Reader, is_owner_running

if TYPE_CHECKING:
    from hotplate.weights.group import WeightGroup

ORIGINAL = "_hotplate_original"
_is_capturing = contextvars.ContextVar("capturing", default=False)


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """Around the capture of a pass that has just run and edited nothing. It may read no values."""
    token = _is_capturing.set(True)
    try:
        yield
    finally:
        _is_capturing.reset(token)


class Mirror:
    """A device copy of a user's tensor, which passes writes on for as long as it lives."""

    def __init__(self, data: torch.Tensor, weight: torch.Tensor) -> None:
        """`data` is only read, to tell what has been written."""
        self._held, self._before = Held([like(weight, _cloned(data))]), data.detach()

    @property
    def tensor(self) -> torch.Tensor:
        return self._held[0]

    @property
    def is_held(self) -> bool:
        return bool(reachable(self._held))

    @property
    def is_written(self) -> bool:
        pairs = zip(leaves_of(self.tensor), leaves_of(self._before), strict=True)
        return not all(a.dtype == b.dtype and a.device == b.device and a.equal(b) for a, b in pairs)

    def settle(self) -> None:
        """Take what it holds now for unwritten."""
        self._before = _cloned(self.tensor.detach())

    def follow(self, source: torch.Tensor) -> None:
        assign(self.tensor, source)
        self.settle()


def _cloned(tensor: torch.Tensor) -> torch.Tensor:
    return with_leaves(tensor, torch.Tensor.clone)


def assign(target: torch.Tensor, value: torch.Tensor) -> None:
    """Write in place where the forms allow it, so that aliases of `target` go on working."""
    for leaf, new in zip(leaves_of(target), leaves_of(value), strict=True):
        if (leaf.dtype, leaf.shape) != (new.dtype, new.shape):
            leaf.data = new.detach().to(leaf.device, copy=True)
            continue
        with torch.inference_mode():  # the only mode in which any tensor may be written
            leaf.copy_(new)


class Binding:
    def __init__(
        self,
        group: "WeightGroup",
        weights: list[torch.Tensor],
        runs_other_code: bool,
        leaks_weights: bool,
    ) -> None:
        """With `runs_other_code`, what the user holds may be written between any two layers.

        With `leaks_weights`, a library's `forward` may pass its weights to other code.
        """
        self._leaks_weights = leaks_weights
        self._group, self._monitor = group, group.monitor
        self.weights, self.thread = list(weights), threading.get_ident()
        self._conditions = list(map(_condition, weights))
        self._exposed: set[int] = set()
        self._lent = [i for i, source in enumerate(group.sources) if weights[i] is not source]
        if self._lent:
            self._monitor.watch()
        self.is_wary = bool(
            leaks_weights or group.mirrors or (runs_other_code and self._monitor.reachable)
        )

    def begin(self) -> None:
        slots = self._group.slots
        for position in self._lent:
            table, name = slots[position]
            table.lend(name, self, position)

    def shown(self, position: int, reader: Reader) -> torch.Tensor:
        group = self._group
        if _is_capturing.get():
            return self.weights[position]
        source, ties = group.sources[position], group.ties[position]
        if reader is Reader.LIBRARY and self._leaks_weights and group.payloads[position] is source:
            reader = Reader.OTHER  # a quantized weight refuses writes by itself
        if reader not in TRUSTED and not isinstance(source, nn.Parameter):
            self._keep_writes()
        self._catch_up(ties)
        weight, is_merged = self.weights[position], position in self._merged()
        # Layerwise casting has widened it for this call, say.
        if reader in TRUSTED or _condition(weight) != self._conditions[position]:
            return weight
        # A layer whose class was patched must still compute with its LoRA.
        if is_merged and is_owner_running(group.slots[position].table, stack_frame()):
            return weight
        self.is_wary = True
        if reader is Reader.SAVE or source.device == weight.device:
            self._exposed.update(ties)
            self._monitor.expose(ties)
            return source
        mirror = group.mirrors.get(ties[0])
        if mirror is None or (weight.grad_fn and not mirror.tensor.grad_fn):
            self._free_mirrors()
            if is_merged or group.payloads[position] is not source:
                data = with_leaves(source, lambda leaf: leaf.to(weight.device))
            else:  # a module may update its own buffers
                data = weight if isinstance(source, nn.Parameter) else _cloned(weight)
            mirror = group.mirrors[ties[0]] = Mirror(data, weight)
            # Whatever the user has put on the tensor, but not the parts of a subclass.
            vars(mirror.tensor).update(vars(source) | vars(mirror.tensor))
        return mirror.tensor

    def _free_mirrors(self) -> None:
        """A model of the user's own layers would otherwise hold each block twice."""
        mirrors = self._group.mirrors
        for position in [position for position, each in mirrors.items() if not each.is_held]:
            self._catch_up(self._group.ties[position])
            del mirrors[position]

    def _merged(self) -> set[int | None]:
        return self._group.adaptation.slots if self._group.adaptation else set()

    def _catch_up(self, ties: list[int]) -> None:
        if self._group.catch_up(ties[0]):
            for position in ties:
                self._renew(position)

    def _renew(self, position: int) -> None:
        """Lend a new copy. The old one may be in use, and is dropped at the next look."""
        group, adaptation = self._group, self._group.adaptation
        layer = adaptation.layer_of(position) if adaptation else set()
        device = self.weights[position].device
        for i in layer | {position}:
            old = self.weights[i]
            value = group.payload_of(i) if hasattr(old, "__tensor_flatten__") else group.sources[i]
            new = with_leaves(value, lambda leaf: leaf.to(device, copy=True))
            if type(new) is torch.Tensor and new.shape == old.shape:
                new = conform(new, old.stride())  # or the block would need another program
            self.weights[i] = like(old, new)
        if adaptation and layer:
            adaptation.reapply(self.weights, position)
        for i in layer | {position}:
            self._conditions[i] = _condition(self.weights[i])

    def take_back(self) -> None:
        group = self._group
        for position, (table, name) in enumerate(group.slots):
            table.take_back(name)
            if (held := dict.get(table, name)) is not group.sources[position]:
                mirror = group.mirrors.get(group.ties[position][0])
                if held is self.weights[position] or (mirror and held is mirror.tensor):
                    table[name] = group.sources[position]  # the module has stored what it read

    def end(self) -> None:
        """Keep what was done to the weights meanwhile."""
        self._group.collect_mirrors()
        self._monitor.compare(self._exposed)
        self._keep_writes()

    def _keep_writes(self) -> None:
        """Carry what library code wrote into the copies back to the sources."""
        group, before = self._group, self._conditions
        self._conditions = now = list(map(_condition, self.weights))
        if now == before:
            return
        for i in self._lent:
            weight, source = self.weights[i], group.sources[i]
            # Batch norm updates its statistics without moving their counters.
            is_written = now[i] != before[i] or not isinstance(source, nn.Parameter)
            if not is_written or _undo_casts(weight, before[i]):
                continue
            # A source that was written meanwhile, as by another thread, keeps that.
            if i not in self._merged() and not self._monitor.recheck(i):
                group.write(i, weight)
            self._monitor.is_outdated = True
        self._conditions = now = list(map(_condition, self.weights))
        if any(now[i] != before[i] for i in self._merged() if i is not None):
            raise HotplateError(
                f"a layer of {group.name or 'the model'} edited its own weight while it ran with a "
                "LoRA merged in, which would write that LoRA into the model; edit it in a hook"
            )


def _condition(weight: torch.Tensor) -> tuple[int, int]:
    return version(weight), weight.data_ptr()


def _undo_casts(weight: torch.Tensor, before: tuple[int, int]) -> bool:
    """Layerwise casting widens an 8-bit weight for a call, and then narrows it again."""
    original = vars(weight).get(ORIGINAL)
    if original is None or weight.data_ptr() == before[1]:
        return False
    if is_undone := weight.dtype == original.dtype and weight.itemsize == 1:
        weight.data = original
    return is_undone
