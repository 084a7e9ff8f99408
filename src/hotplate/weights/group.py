"""A weight group: weights that reach the device, and leave it, together. Most are one block's."""

from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any, Protocol

import torch
from torch import nn

from hotplate.weights.aliases import memory_of, private_views
from hotplate.weights.binding import ORIGINAL, Binding, MergedLayers
from hotplate.weights.derived import DerivedWeights
from hotplate.weights.flat_buffer import FlatBuffer
from hotplate.weights.flatten import flatten, leaves_of, rebuild
from hotplate.weights.host import HostAllocator, make_room, spare_ram
from hotplate.weights.layout import ALIGNMENT, WeightLayout, conform, lay_out, same_order
from hotplate.weights.mapped import is_in_a_checkpoint, region_of
from hotplate.weights.relocate import aliased_payloads, relocate
from hotplate.weights.tables import Redirect, Slot, held_in
from hotplate.weights.tracked import Converter, TrackedWeights
from hotplate.weights.use import Use


def identity_of(slots: Sequence[Slot]) -> tuple[Any, ...]:
    """Return a key that is equal for the same slots, whatever they hold now."""
    return tuple((id(table), name) for table, name in slots)


class Adaptation(MergedLayers, Protocol):
    """A change to a group's device copy, such as merged LoRAs. Equal ones give equal weights."""

    @property
    def factors(self) -> "Sequence[tuple[WeightGroup, int]]":
        """The groups that `apply` reads, each with its revision."""

    def stand_ins(self, weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return `weights` with the types and shapes that `apply` gives them."""

    def branch_bytes(self, weights: Sequence[torch.Tensor]) -> int:
        """Return how much device memory `apply` adds."""

    def apply(
        self,
        weights: list[torch.Tensor],
        values: "Mapping[WeightGroup, Sequence[torch.Tensor]]",
        are_sources: bool,
    ) -> None:
        """Change `weights` in place, or replace them with changed copies if they `are_sources`."""


class WeightGroup(TrackedWeights):
    """Keeps a group's host copy, makes its device copies, and binds them to the modules.

    The host copy is a flat buffer of the payloads, made when it is first needed. It becomes their
    storage, so it takes no second copy's RAM. A converted source stays where it is.
    """

    def __init__(
        self,
        name: str,
        slots: Sequence[Slot],
        host: HostAllocator,
        converter: Converter | None = None,
    ) -> None:
        super().__init__(name, slots, converter)
        self.flat_buffer: FlatBuffer | None = None
        self.revision = 0  # rises with each edit, which outdates every device copy
        self.adaptation: Adaptation | None = None
        self.branch_bytes = 0  # what the adaptation adds to a device copy
        self.use = Use(host.in_every_step)
        self.derived = DerivedWeights(host)
        # A mapped copy's tensors, one for each slot. They outlast its pages, and so do graphs and
        # derived forms.
        self.mapped_weights: list[torch.Tensor] | None = None
        self._merged: FlatBuffer | None = None  # those of them that have a LoRA
        self._host = host
        self._redirect = Redirect()
        self._binding: Binding | None = None
        self._left_out = 0  # how many tensors stayed outside the flat buffer for their aliases
        self._is_in_place = self._was_copied = False
        self._read({})
        if region := region_of(self._data, self.places, self.nbytes):  # a bundle's file
            self.flat_buffer = FlatBuffer(region, self.places)

    def _read(self, hashes: Mapping[int, bytes]) -> None:
        """Read the slots, and lay out the plain tensors of each distinct payload."""
        self._read_sources(hashes)
        leaves: list[torch.Tensor] = []
        self._distinct = [
            (tie, flatten(self.payloads[position], leaves))
            for position, tie in enumerate(self.ties)
            if position == tie[0]
        ]
        self._is_parameter = [isinstance(source, nn.Parameter) for source in self.sources]
        self.places, self.nbytes = lay_out(leaves)
        self.devices = {leaf.device for leaf in leaves}
        # While these keep the old bytes alive, new data cannot turn up at a stamped address.
        self._data = private_views(leaves)
        self._relaid: dict[WeightLayout, list[int]] = {}

    # Following edits

    def refresh(self, *, thoroughly: bool = False) -> None:
        """Look for edits. `thoroughly` also hashes the weights that foreign code still holds."""
        if self._binding or (not thoroughly and self._is_untouched()):
            return
        self.collect_mirrors()
        if self.is_replaced() or self.monitor.changed(thoroughly):
            self.reread()
            if self.is_converted and not self.flat_buffer and spare_ram() < 0:
                self.ensure_flat_buffer()  # off the heap, before the next group is converted
        elif thoroughly and self.flat_buffer and self._has_lost_an_alias():
            self._move_into(self.flat_buffer)
        if self.monitor.has_read_bytes and self.flat_buffer:
            self.monitor.has_read_bytes = False
            self.forget_pages()
            if self.derived.nbytes:  # which programs read in place of the weights
                self.flat_buffer.region.forget_pages()

    def _is_untouched(self) -> bool:
        return self.monitor.is_untouched() and not self.mirrors and not self.is_replaced()

    def _has_lost_an_alias(self) -> bool:
        return bool(self._left_out) and len(aliased_payloads(self)) < self._left_out

    def reread(self) -> None:
        """Start again from the slots, after the sources or the converter's choice have changed."""
        kept = list(map(is_, held_in(self.slots), self.sources))
        self.mirrors = {i: mirror for i, mirror in self.mirrors.items() if kept[i]}
        self._read({})
        self.revision += 1
        self.forget_mapping()
        if self.flat_buffer and not self._lives_in(self.flat_buffer):
            self.flat_buffer, self._left_out = None, 0
        for position, mirror in self.mirrors.items():
            mirror.update(self.sources[position])

    # The host copy

    def ensure_flat_buffer(self, in_file: bool = False) -> FlatBuffer:
        """Move the payloads into a flat buffer, unless they are in one, and free their old memory.

        It is backed by a file if `in_file` says so, or if RAM has no room for it.
        """
        if self._needs_new_buffer(in_file):
            self.monitor.watch()
            with torch.inference_mode(False), torch.no_grad():
                region = self._host.allocate(self.nbytes, in_file, self.use)
                buffer = FlatBuffer(region, self.places)
                buffer.fill(self._data)
            self.forget_pages()
            self.forget_mapping()
            # A checkpoint's pages are not the heap's, and a trim makes later allocations slower.
            freed = 0 if self._lies_in_checkpoints() else self.nbytes
            self._move_into(buffer)
            self._host.return_freed_memory(freed)
        assert self.flat_buffer is not None
        self._was_copied, self._is_in_place = True, False
        return self.flat_buffer

    def _needs_new_buffer(self, in_file: bool) -> bool:
        if self.flat_buffer is None:
            return True
        if in_file:
            return not self.flat_buffer.in_file
        # A file's pages cannot be pinned, which pays only for weights that are copied again.
        return self.flat_buffer.in_file and self._was_copied and make_room(self.nbytes, self.use)

    def _move_into(self, buffer: FlatBuffer) -> None:
        # Another thread may have written while the buffer was filled. The next refresh drops it.
        if self.monitor.changed(thoroughly=True) or self.is_replaced():
            self.flat_buffer, self._left_out = buffer, len(self._data)
            return
        self._left_out = relocate(self, self._data, self.flat_buffer, buffer)
        self.flat_buffer = buffer
        self._read(self.monitor.hashes)  # the bytes have only moved
        self.monitor.watch()

    def _lies_in_checkpoints(self) -> bool:
        return all(is_in_a_checkpoint(leaf) for each in self.payloads for leaf in leaves_of(each))

    def _lives_in(self, buffer: FlatBuffer) -> bool:
        return list(map(memory_of, self._data)) == list(map(memory_of, buffer.tensors))

    def forget_pages(self) -> None:
        """Drop a file-backed buffer's pages from RAM, unless a CPU is computing with them."""
        if self.flat_buffer and not self._is_in_place:
            self.flat_buffer.region.forget_pages()

    # What a device copy looks like

    def adapt(self, adaptation: Adaptation | None) -> None:
        """Set the LoRAs that device copies get from now on."""
        self.adaptation = adaptation
        self.forget_mapping()
        self.branch_bytes = adaptation.branch_bytes(self.payloads) if adaptation else 0

    @property
    def merged_bytes(self) -> int:
        """The memory that the LoRAs take where the user's own tensors are not copied."""
        changed = (
            self.payloads[i]
            for i in (self.adaptation.slots if self.adaptation else ())
            if i is not None
        )
        copied = (each for each in changed if not hasattr(each, "__tensor_flatten__"))
        return self.branch_bytes + sum(each.nbytes for each in copied)

    def stand_ins(self) -> list[torch.Tensor]:
        """Return for each slot a tensor with the type and shape of its device copy."""
        return self.adaptation.stand_ins(self.payloads) if self.adaptation else self.payloads

    def relaid_bytes(self, layout: WeightLayout) -> list[int]:
        """Return the sizes of the tensors whose bytes `layout` puts in another order."""
        if layout not in self._relaid:
            moved = (p for p in self.places if not same_order(p.shape, p.stride, layout.stride(p)))
            self._relaid[layout] = [place.nbytes for place in moved]
        return self._relaid[layout]

    def transient_bytes(self, layout: WeightLayout) -> int:
        """Return the device memory that is needed for a moment beyond the copy itself."""
        # Plain 8-bit floats are of use only to layerwise casting, which makes copies of them.
        plain = (
            t for t in self.sources if t.itemsize == 1 and not hasattr(t, "__tensor_flatten__")
        )
        narrow = [t.nbytes for t in plain if t.is_floating_point()]
        return max(self.relaid_bytes(layout), default=0) + sum(narrow) + 4 * max(narrow, default=0)

    # Four ways to a device copy's plain tensors. A backend picks one, and `weights` takes any.

    def is_usable_in_place(self) -> bool:
        return all(t.data_ptr() % ALIGNMENT == 0 for t in self._data)

    def in_place(self, device: torch.device, layout: WeightLayout) -> list[torch.Tensor]:
        """Return the payloads' own memory, and copy only those that `layout` rearranges."""
        self.forget_mapping()
        self._is_in_place = True
        data, buffer = self._data, self.flat_buffer
        self.derived.sources = [buffer.region] if buffer else []
        if buffer and self._left_out and buffer.buffer.device.type == device.type:
            data = buffer.tensors  # those that were left out may be unaligned, or elsewhere
        pairs = zip(data, self.places, strict=True)
        return [conform(leaf, layout.stride(place)) for leaf, place in pairs]

    def mapped(self) -> list[torch.Tensor]:
        """Return the flat buffer's tensors, as new objects on which nothing is cached."""
        assert self.flat_buffer is not None
        self._is_in_place = True
        return [tensor.data for tensor in self.flat_buffer.tensors]

    def copied_to(self, device: torch.device, layout: WeightLayout) -> list[torch.Tensor]:
        """Copy the tensors one by one, with no flat buffer."""
        pairs = zip(self._data, self.places, strict=True)
        moved = ((leaf.to(device), place) for leaf, place in pairs)
        return [
            t if t.stride() == layout.stride(p) else conform(t, layout.stride(p)) for t, p in moved
        ]

    def views_of(self, buffer: torch.Tensor, layout: WeightLayout) -> list[torch.Tensor]:
        """Return views of a copy of the flat buffer. This rearranges it, so call it only once."""
        leaves = []
        for place in self.places:
            stride = layout.stride(place)
            leaf = place.view(buffer, stride).data  # with a version counter of its own
            if stride is not place.stride and not same_order(place.shape, place.stride, stride):
                leaf.copy_(place.view(buffer).clone())
            leaves.append(leaf)
        return leaves

    def weights(self, leaves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Rebuild the subclasses, parameters and ties around `leaves`: one tensor for each slot."""
        remaining = iter(leaves)
        weights: list[Any] = [None] * len(self.slots)
        for tie, wrapper in self._distinct:
            weight = data = rebuild(wrapper, remaining) if wrapper else next(remaining)
            for position in tie:
                if weight is data and self._is_parameter[position]:
                    # Even without gradients, this flag decides how `matmul` folds a batch.
                    weight = nn.Parameter(data, self.sources[position].requires_grad)
                    vars(weight)[ORIGINAL] = data
                weights[position] = weight
        return weights

    # A mapped copy, whose pages stand for device memory

    def keep_mapped(self, weights: list[torch.Tensor]) -> None:
        """Keep what was made of `mapped` until an edit or another LoRA. Merges go to a file."""
        assert self.flat_buffer is not None
        own = {tensor.data_ptr() for tensor in self.flat_buffer.tensors}
        leaves = (leaf for weight in weights for leaf in leaves_of(weight) if leaf.numel())
        merged = list({id(leaf): leaf for leaf in leaves if leaf.data_ptr() not in own}.values())
        self.derived.clear()
        if merged:
            places, nbytes = lay_out(merged)
            with torch.inference_mode(False), torch.no_grad():
                self._merged = FlatBuffer(self._host.allocate(nbytes, True, self.use), places)
                self._merged.fill(merged)
                for leaf, stored in zip(merged, self._merged.tensors, strict=True):
                    leaf.data = stored
            self.flat_buffer.region.forget_pages()
        self.derived.sources = [each.region for each in (self.flat_buffer, self._merged) if each]
        self.mapped_weights, self.derived.in_file = weights, True

    def forget_mapping(self) -> None:
        """Free the merged and the derived weights of a mapped copy."""
        if self.mapped_weights is not None:
            self.mapped_weights = self._merged = None
            self.derived.clear()
            self.derived.in_file = False
        self.derived.sources = ()

    def bytes_to_map(self) -> list[torch.Tensor]:
        """Return the bytes that the block is likely to read from files."""
        assert self.flat_buffer is not None
        if self.mapped_weights is None:
            return [self.flat_buffer.buffer[: self.nbytes]]
        leaves = (leaf for weight in self.mapped_weights for leaf in leaves_of(weight))
        return [self.derived.bytes_read_for(leaf) for leaf in leaves if leaf.numel()]

    def map(self) -> None:
        """Let the pages of `mapped_weights` stay until `unmap`."""
        self._is_in_place = True

    def unmap(self) -> None:
        self._is_in_place = False
        self.forget_pages()
        self.derived.forget_pages()
        if self._merged:
            self._merged.region.forget_pages()

    # Binding

    @property
    def is_bound(self) -> bool:
        return self._binding is not None

    def bind(
        self, weights: list[torch.Tensor], runs_other_code: bool = True, leaks_weights: bool = False
    ) -> None:
        """Make this thread's modules compute with `weights`. `Binding` explains the flags."""
        self._redirect.attach(self.slots)
        self._binding = Binding(self, weights, self.adaptation, runs_other_code, leaks_weights)
        self._redirect.target = self._binding

    def unbind(self) -> None:
        """Show the user's tensors again, with whatever was written to their copies."""
        if binding := self._binding:
            self._redirect.target = None
            binding.restore_slots()
            self._binding = None
            binding.keep_writes()
