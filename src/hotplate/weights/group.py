"""A unit of residency: weights that reach the device, and leave it, together."""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from operator import is_
from typing import Any, Protocol

import torch
from torch import nn

from hotplate.torch_private import can_set_data
from hotplate.weights.aliases import Held, aliased, on_storage, shadow
from hotplate.weights.binding import ORIGINAL, Binding, Mirror, assign
from hotplate.weights.edits import Monitor
from hotplate.weights.flat_buffer import FlatBuffer
from hotplate.weights.flatten import Wrapper, flatten, leaves_of, like, rebuild
from hotplate.weights.host import HostAllocator, make_room, spare_ram
from hotplate.weights.layout import ALIGNMENT, WeightLayout, conform, lay_out, same_order
from hotplate.weights.mapped import region_of
from hotplate.weights.tables import Slot, held_in
from hotplate.weights.use import Use


def identity_of(slots: Sequence[Slot]) -> tuple[Any, ...]:
    """Equal for the same places, whatever they hold now."""
    return tuple((id(table), name) for table, name in slots)


class Converter(Protocol):
    """Makes what the device gets in place of some sources, such as their quantized form."""

    def converts(self, slot: Slot) -> bool: ...

    def convert(self, slot: Slot, source: torch.Tensor) -> torch.Tensor: ...


class Adaptation(Protocol):
    """A change to a group's device copy, such as merged LoRAs. Equal ones give equal weights."""

    @property
    def factors(self) -> "Sequence[tuple[WeightGroup, int]]":
        """The groups that `apply` reads, each with its revision."""

    @property
    def slots(self) -> set[int | None]:
        """The positions of the weights that `apply` changes."""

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

    def layer_of(self, position: int) -> set[int]:
        """Return the positions of the weight and bias of the adapted layer at `position`."""

    def reapply(self, weights: list[torch.Tensor], position: int) -> None:
        """Change only the layer at `position`, whose weights are fresh copies, in place."""


# Two components may share a tensor. It lives in the first one's pack, and the other copies it.
_homes: weakref.WeakValueDictionary[int, FlatBuffer] = weakref.WeakValueDictionary()


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tied tensors, be they one object or two views of the same bytes."""
    if hasattr(tensor, "__tensor_flatten__") or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class WeightGroup:
    """The user's tensors are the source. Once packed, the pack is their storage.

    A converted source stays where it is, and the pack holds what was made from it.
    """

    def __init__(
        self,
        name: str,
        slots: Sequence[Slot],
        host: HostAllocator,
        converter: Converter | None = None,
    ) -> None:
        self.name = name
        self.slots = slots
        self.flat_buffer: FlatBuffer | None = None
        self.revision = 0  # rises whenever a device copy goes out of date
        self.adaptation: Adaptation | None = None  # so does a device copy that was made for another
        self.branch_bytes = 0  # what that adds to a device copy
        self.use = Use(host.in_every_step)
        self._host, self.converter = host, converter
        self.mirrors: dict[int, Mirror] = {}  # by position, for as long as other code holds them
        self._binding: Binding | None = None
        self._left = 0  # how many tensors stayed out of the pack for the sake of their aliases
        self._is_in_place = self._was_copied = False
        self._read()
        if region := region_of(self._data, self.places, self.nbytes):
            self.flat_buffer = FlatBuffer(region, self.places)

    def _read(self) -> None:
        self.sources = Held(held_in(self.slots))
        self._release_device_memory()
        self.monitor = Monitor(self.slots, self.sources)
        if self.converter and any(map(self.converter.converts, self.slots)):
            self.monitor.watch()
        self.payloads = Held(map(self.payload_of, range(len(self.slots))))
        leaves: list[torch.Tensor] = []
        self._wrappers: list[Wrapper | None] = []
        self._shares: list[int] = []  # for each source, which distinct tensor it is
        distinct: dict[Hashable, int] = {}
        ties: dict[int, list[int]] = {}
        for position, source in enumerate(self.sources):
            index = distinct.setdefault(memory_of(source), len(distinct))
            if index == len(self._wrappers):
                self._wrappers.append(flatten(self.payloads[position], leaves))
            self._shares.append(index)
            ties.setdefault(index, []).append(position)
        self.ties = [ties[index] for index in self._shares]  # the positions of one tensor
        self.places, self.nbytes = lay_out(leaves)
        self.devices = {leaf.device for leaf in leaves}
        # While these keep the old bytes alive, new data cannot turn up at a stamped address.
        self._data = list(map(shadow, leaves))
        self._relaid: dict[WeightLayout, list[int]] = {}

    def _release_device_memory(self) -> None:
        """Of a converted source, only what is made from it is wanted on the device."""
        for slot, source in zip(self.slots, self.sources, strict=True):
            is_converted = self.converter and self.converter.converts(slot)
            if is_converted and not source.is_cpu and not aliased(leaves_of(source)):
                with torch.inference_mode(source.is_inference()):
                    source.data = source.data.cpu()

    def payload_of(self, position: int) -> torch.Tensor:
        slot, source = self.slots[position], self.sources[position]
        if self.converter is None or not self.converter.converts(slot):
            return source
        return self.converter.convert(slot, source)

    # Following edits

    def refresh(self, *, thoroughly: bool = False) -> None:
        """Look for edits. `thoroughly` also hashes the weights that other code has held on to."""
        if self._binding or (not thoroughly and self._is_untouched()):
            return
        self.collect_mirrors()
        if self._is_replaced() or self.monitor.changed(thoroughly):
            self.reread()
            if self.is_converted and not self.flat_buffer and spare_ram() < 0:
                self.ensure_flat_buffer()  # off the heap, before the next unit is converted
        elif (
            thoroughly
            and self.flat_buffer
            and self._left
            and len(aliased(self._leaves())) < self._left
        ):
            self._move_into(self.flat_buffer)
        if self.monitor.has_read_bytes and self.flat_buffer:
            self.monitor.has_read_bytes = False
            self.forget_pages()
            self.flat_buffer.forget_convolutions()

    def _is_untouched(self) -> bool:
        return self.monitor.is_untouched() and not self.mirrors and not self._is_replaced()

    def _is_replaced(self) -> bool:
        return not all(map(is_, held_in(self.slots), self.sources))

    def reread(self) -> None:
        """Start again from the sources, since they or the converter's choice have changed."""
        kept = list(map(is_, held_in(self.slots), self.sources))
        self.mirrors = {i: mirror for i, mirror in self.mirrors.items() if kept[i]}
        self._read()
        self.revision += 1
        if self.flat_buffer and not self._lives_in(self.flat_buffer):
            self.flat_buffer, self._left = None, 0
        for position, mirror in self.mirrors.items():
            mirror.follow(self.sources[position])

    def write(self, position: int, value: torch.Tensor) -> None:
        """Give a source the value that a copy of it has got."""
        assign(self.sources[position], value)
        self.monitor.recheck(position)
        self.monitor.is_outdated = True
        if mirror := self.mirrors.get(self.ties[position][0]):
            mirror.follow(value)

    def catch_up(self, position: int) -> bool:
        """Make a source and its mirror agree. Return whether the source has changed."""
        mirror = self.mirrors.get(position)
        if has_changed := self.monitor.recheck(position):
            if mirror:
                mirror.follow(self.sources[position])
        elif mirror and (has_changed := mirror.is_written):
            self.write(position, mirror.tensor)
        return has_changed

    def collect_mirrors(self) -> None:
        for position, mirror in list(self.mirrors.items()):
            is_held = mirror.is_held
            self.catch_up(position)
            if is_held:
                mirror.settle()
            else:
                del self.mirrors[position]

    @property
    def is_converted(self) -> bool:
        return any(s is not p for s, p in zip(self.sources, self.payloads, strict=True))

    def _lives_in(self, pack: FlatBuffer) -> bool:
        return [memory_of(t) for t in self._data] == [memory_of(t) for t in pack.tensors]

    def forget_pages(self) -> None:
        if self.flat_buffer and not self._is_in_place:
            self.flat_buffer.region.forget_pages()

    # The host copy

    def ensure_flat_buffer(self, in_file: bool = False) -> FlatBuffer:
        """Move the sources into a pack, unless they are in one. This frees their old memory."""
        if self._wants_a_pack(in_file):
            self.monitor.watch()
            with torch.inference_mode(False), torch.no_grad():
                pack = FlatBuffer(self._host.allocate(self.nbytes, in_file, self.use), self.places)
                pack.fill(self._data)
            self.forget_pages()
            self._move_into(pack)
            self._host.return_freed_memory(self.nbytes)
        assert self.flat_buffer is not None
        self._was_copied, self._is_in_place = True, False
        return self.flat_buffer

    def _wants_a_pack(self, in_file: bool) -> bool:
        if self.flat_buffer is None:
            return True
        if in_file:
            return not self.flat_buffer.in_file
        # A file's pages cannot be pinned, which pays only for weights that are copied again.
        return self.flat_buffer.in_file and self._was_copied and make_room(self.nbytes, self.use)

    def _leaves(self) -> list[torch.Tensor]:
        return [leaf for payload in self.payloads for leaf in leaves_of(payload)]

    def _move_into(self, pack: FlatBuffer) -> None:
        # Another thread may have written while the pack was filled. The next look drops it.
        if self.monitor.changed(thoroughly=True) or self._is_replaced():
            self.flat_buffer, self._left = pack, len(self._data)
            return
        self._left = self._repoint(pack)
        self.flat_buffer = pack
        self._read()
        self.monitor.watch()

    def _repoint(self, pack: FlatBuffer) -> int:
        """Return how many tensors stay where they are, because a write to an alias must count."""
        left, moves = aliased(self._leaves()), {}
        for data, packed in zip(self._data, pack.tensors, strict=True):
            if _homes.get(data.data_ptr()) in (None, self.flat_buffer):
                # With a storage of its own, whose users are then only the user's.
                moves[memory_of(data)] = packed.untyped_storage()[:], packed
                _homes[packed.data_ptr()] = pack

        def moved(leaf: torch.Tensor) -> torch.Tensor:
            with torch.inference_mode(leaf.is_inference()):
                return on_storage(*moves[memory_of(leaf)]) if leaf.numel() else leaf.detach().cpu()

        made: dict[int, torch.Tensor] = {}
        for position, source in enumerate(self.payloads):
            leaves: list[torch.Tensor] = []
            wrapper = flatten(source, leaves)
            movable = [
                t for t in leaves if id(t) not in left and (memory_of(t) in moves or not t.numel())
            ]
            # A subclass records its device, and some backends refuse data from another.
            if source.is_cpu or (not wrapper and movable and can_set_data(source, moved(source))):
                for leaf in movable:
                    leaf.data = moved(leaf)
            elif len(movable) == len(leaves) and position not in self.monitor.reachable:
                with torch.inference_mode(False):
                    fresh = like(source, rebuild(wrapper, map(moved, leaves)))
                table, name = self.slots[position]
                table[name] = made.setdefault(id(source), fresh)
        return len(left)

    # The device copy

    def adapt(self, adaptation: Adaptation | None) -> None:
        self.adaptation = adaptation
        self.branch_bytes = adaptation.branch_bytes(self.payloads) if adaptation else 0

    def stand_ins(self) -> list[torch.Tensor]:
        """For each slot, a tensor in the form that the device gets."""
        return self.adaptation.stand_ins(self.payloads) if self.adaptation else self.payloads

    def is_usable_in_place(self) -> bool:
        return all(t.data_ptr() % ALIGNMENT == 0 for t in self._data)

    def relaid_bytes(self, layout: WeightLayout) -> list[int]:
        """The sizes of the tensors whose bytes `recipe` puts in another order."""
        if layout not in self._relaid:
            moved = (p for p in self.places if not same_order(p.shape, p.stride, layout.stride(p)))
            self._relaid[layout] = [place.nbytes for place in moved]
        return self._relaid[layout]

    def transient_bytes(self, layout: WeightLayout) -> int:
        """What the device needs for a moment beyond the copy itself."""
        # Plain 8-bit floats are of use only to layerwise casting, which makes copies of them.
        plain = (
            t for t in self.sources if t.itemsize == 1 and not hasattr(t, "__tensor_flatten__")
        )
        narrow = [t.nbytes for t in plain if t.is_floating_point()]
        return max(self.relaid_bytes(layout), default=0) + sum(narrow) + 4 * max(narrow, default=0)

    def in_place(self, device: torch.device, layout: WeightLayout) -> list[torch.Tensor]:
        """The sources themselves, or for a few of them a copy in the recipe's layout."""
        self._is_in_place = True
        data = (
            self.flat_buffer.tensors
            if self.flat_buffer and self._left and device.type == "cpu"
            else self._data
        )
        pairs = zip(data, self.places, strict=True)
        return [conform(leaf, layout.stride(place)) for leaf, place in pairs]

    def mapped(self) -> list[torch.Tensor]:
        """The pack's own tensors, as new objects: what a program keeps on them goes with them."""
        assert self.flat_buffer is not None
        self._is_in_place = True
        return [tensor.data for tensor in self.flat_buffer.tensors]

    def unmap(self) -> None:
        self._is_in_place = False
        self.forget_pages()

    def copied_to(self, device: torch.device, layout: WeightLayout) -> list[torch.Tensor]:
        """Plain copies, one for each tensor."""
        pairs = zip(self._data, self.places, strict=True)
        moved = ((leaf.to(device), place) for leaf, place in pairs)
        return [
            t if t.stride() == layout.stride(p) else conform(t, layout.stride(p)) for t, p in moved
        ]

    def views_of(self, buffer: torch.Tensor, layout: WeightLayout) -> list[torch.Tensor]:
        """Views of a copy of the pack. This rearranges `buffer`, so call it once for each copy."""
        leaves = []
        for place in self.places:
            stride = layout.stride(place)
            leaf = place.view(buffer, stride).data  # with a version counter of its own
            if not same_order(place.shape, place.stride, stride):
                leaf.copy_(place.view(buffer).clone())
            leaves.append(leaf)
        return leaves

    def weights(self, leaves: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """What to put in each slot so that the modules compute with `leaves`."""
        remaining = iter(leaves)
        distinct = [rebuild(wrapper, remaining) for wrapper in self._wrappers]
        weights = []
        for source, index in zip(self.sources, self._shares, strict=True):
            if isinstance(source, nn.Parameter) and not isinstance(distinct[index], nn.Parameter):
                # Even without gradients, this flag decides how `matmul` folds a batch.
                data = distinct[index]
                distinct[index] = nn.Parameter(data, source.requires_grad)
                vars(distinct[index])[ORIGINAL] = data
            weights.append(distinct[index])
        return weights

    # Lending the slots

    @property
    def is_bound(self) -> bool:
        return self._binding is not None

    def bind(
        self, weights: list[torch.Tensor], runs_other_code: bool = True, leaks_weights: bool = False
    ) -> None:
        self._binding = Binding(self, weights, runs_other_code, leaks_weights)
        self._binding.begin()

    def unbind(self) -> None:
        if binding := self._binding:
            binding.take_back()
            self._binding = None
            binding.end()
