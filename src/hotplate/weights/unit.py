"""A unit of residency: weights that reach the device, and leave it, together."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn

from hotplate.errors import HotplateError
from hotplate.torch_private import WeakData, can_set_data, version
from hotplate.weights.edits import Sample, count_edits, stamp
from hotplate.weights.flatten import Wrapper, flatten, rebuild
from hotplate.weights.host import Host, make_room, spare_ram
from hotplate.weights.layout import ALIGNMENT, conform, lay_out, same_order
from hotplate.weights.lora import Adaptation
from hotplate.weights.mapped import region_of
from hotplate.weights.pack import Pack
from hotplate.weights.recipe import Recipe
from hotplate.weights.tables import WeightTable
from hotplate.weights.use import Use

_ORIGINAL = "_hotplate_original"


class Slot(NamedTuple):
    """A place where a module keeps a weight: its table of parameters or of buffers, and a name."""

    table: WeightTable
    name: str


def identity_of(slots: Sequence[Slot]) -> tuple[Any, ...]:
    """Equal for the same places, whatever they hold now."""
    return tuple((id(table), name) for table, name in slots)


class Converter(Protocol):
    """Makes what the device gets in place of some sources, such as their quantized form."""

    def converts(self, slot: Slot) -> bool: ...

    def convert(self, slot: Slot, source: torch.Tensor) -> torch.Tensor: ...


# Two components may share a tensor. It lives in the first one's pack, and the other copies it.
_homes: weakref.WeakValueDictionary[int, Pack] = weakref.WeakValueDictionary()


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Equal for tied tensors, be they one object or two views of the same bytes."""
    if hasattr(tensor, "__tensor_flatten__") or not tensor.data_ptr():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


class Unit:
    """The user's tensors are the source. Once packed, the pack is their storage.

    A converted source stays where it is, and the pack holds what was made from it.
    """

    def __init__(
        self, name: str, slots: Sequence[Slot], host: Host, converter: Converter | None = None
    ) -> None:
        self.name = name
        self.slots = slots
        self.pack: Pack | None = None
        self.revision = 0  # rises whenever a device copy goes out of date
        self.adaptation: Adaptation | None = None  # so does a device copy that was made for another
        self.branch_bytes = 0  # what that adds to a device copy
        self.use = Use(host.in_every_step)
        self._host, self.converter = host, converter
        self._bound: list[torch.Tensor] | None = None
        self._has_aliases = self._is_in_place = self._was_copied = False
        self._read()
        if region := region_of(self._data, self.places, self.nbytes):
            self.pack = Pack(region, self.places)

    def _read(self) -> None:
        self.sources: list[torch.Tensor] = [table[name] for table, name in self.slots]
        self._leaves: list[torch.Tensor] = []
        self._wrappers: list[Wrapper | None] = []
        self._shares: list[int] = []  # for each source, which distinct tensor it is
        distinct: dict[Hashable, int] = {}
        self.payloads = list(map(self._payload, self.slots, self.sources))
        for source, payload in zip(self.sources, self.payloads, strict=True):
            count_edits(source)
            index = distinct.setdefault(memory_of(source), len(distinct))
            if index == len(self._wrappers):
                self._wrappers.append(flatten(payload, self._leaves))
            self._shares.append(index)
        self._subclasses = [s for s in self.sources if hasattr(s, "__tensor_flatten__")]
        self._plain = [s for s in self.sources if not hasattr(s, "__tensor_flatten__")]
        self.places, self.nbytes = lay_out(self._leaves)
        self.devices = {leaf.device for leaf in self._leaves}
        # While these keep the old bytes alive, new data cannot turn up at a stamped address.
        self._data = [leaf.detach() for leaf in self._leaves]
        self._stamp = self._take_stamp()
        self._sample: Sample | None = None
        self._sample_apart = Sample(self._sources_apart())
        self._relaid: dict[Recipe, list[int]] = {}

    def _sources_apart(self) -> list[torch.Tensor]:
        """The data that the device gets only by way of a copy: converted, aliased or shared."""
        apart: list[torch.Tensor] = []
        for source, payload in zip(self.sources, self.payloads, strict=True):
            if source is not payload:
                flatten(source, apart)
        if self.pack:
            packed = {tensor.data_ptr() for tensor in self.pack.tensors}
            apart += [data for data in self._data if data.data_ptr() not in packed]
        return apart

    def _payload(self, slot: Slot, source: torch.Tensor) -> torch.Tensor:
        if self.converter is None or not self.converter.converts(slot):
            return source
        if not source.is_cpu:  # only the converted form is wanted on the device
            source.data = source.data.cpu()
        return self.converter.convert(slot, source)

    def _take_stamp(self) -> list[Any]:
        leaves = list(self._plain)
        wrappers = [(flatten(source, leaves), version(source)) for source in self._subclasses]
        return stamp(leaves) + wrappers

    def refresh(self, *, sample: bool = False, is_copied: bool = False) -> None:
        """Look for edits. `sample` also looks at the bytes of which there is a copy."""
        if self._bound is not None:
            return
        replaced = any(t[n] is not s for (t, n), s in zip(self.slots, self.sources, strict=True))
        edited = replaced or self._take_stamp() != self._stamp
        edited = edited or (sample and self._sample_apart.changed())
        if sample and is_copied and self._sample and not edited:
            edited = self._sample.changed()
            self.forget_pages()
        if edited:
            self.reread()
            if self.is_converted and not self.pack and spare_ram() < 0:
                self.packed()  # off the heap, before the next unit is converted
        elif sample and self.pack and self._has_aliases:
            with torch.inference_mode(False), torch.no_grad():
                self._move_into(self.pack)
            if is_copied:
                self.watch_bytes()

    def reread(self) -> None:
        """Start again from the sources, since they or the converter's choice have changed."""
        self._read()
        self.revision += 1
        if self.pack and not self._lives_in(self.pack):
            self.pack = None

    @property
    def is_converted(self) -> bool:
        return any(s is not p for s, p in zip(self.sources, self.payloads, strict=True))

    def _lives_in(self, pack: Pack) -> bool:
        return [memory_of(t) for t in self._data] == [memory_of(t) for t in pack.tensors]

    def forget_pages(self) -> None:
        if self.pack and not self._is_in_place:
            self.pack.region.forget_pages()

    # The host copy

    def packed(self, in_file: bool = False) -> Pack:
        """Move the sources into a pack, unless they are in one. This frees their old memory."""
        if self._wants_a_pack(in_file):
            with torch.inference_mode(False), torch.no_grad():
                pack = Pack(self._host.allocate(self.nbytes, in_file, self.use), self.places)
                pack.fill(self._data)
                self.forget_pages()
                self._move_into(pack)
            self._host.return_freed_memory(self.nbytes)
        assert self.pack is not None
        self._was_copied, self._is_in_place = True, False
        return self.pack

    def _wants_a_pack(self, in_file: bool) -> bool:
        if self.pack is None:
            return True
        if in_file:
            return not self.pack.in_file
        # A file's pages cannot be pinned, which pays only for weights that are copied again.
        return self.pack.in_file and self._was_copied and make_room(self.nbytes, self.use)

    def _move_into(self, pack: Pack) -> None:
        moves = {}
        for leaf, packed in zip(self._leaves, pack.tensors, strict=True):
            if _homes.get(leaf.data_ptr()) in (None, self.pack):
                moves[memory_of(leaf)] = packed
                _homes[packed.data_ptr()] = pack
        rebuilt, left = self.weights(pack.tensors), []
        for (table, name), source, fresh in zip(self.slots, self.payloads, rebuilt, strict=True):
            leaves: list[torch.Tensor] = []
            wrapped = flatten(source, leaves) is not None
            # A subclass records its device, some backends refuse data from another, and a tensor
            # that was made in inference mode would never count its edits.
            is_movable = source.is_cpu or (not wrapped and can_set_data(source, fresh))
            if not is_movable or source.is_inference():
                table[name] = fresh.requires_grad_(source.requires_grad)
                continue
            for leaf in leaves:
                target = moves.get(memory_of(leaf))
                if target is not None and target.data_ptr() != leaf.data_ptr():
                    left += [(leaf, WeakData(leaf))] if leaf.is_cpu else []
                    leaf.data = target
        self.pack, self._data, self._sample, self._sample_apart = pack, [], None, Sample([])
        # Data that outlives our move has an alias, such as a state dict's, through which the user
        # may still write. It stays the source until that alias is gone.
        aliased = [(leaf, data) for leaf, old in left if (data := old()) is not None]
        for leaf, data in aliased:
            leaf.data = data
        self._has_aliases = bool(aliased)
        self._read()

    # The device copy

    def watch_bytes(self, afresh: bool = True) -> None:
        """Call before copying, so that `refresh` can tell when the copy's source has changed."""
        if self._sample is None:
            self._sample = Sample(self._data)
        elif afresh:
            self._sample.retake()

    def adapt(self, adaptation: Adaptation | None) -> None:
        self.adaptation = adaptation
        self.branch_bytes = adaptation.branch_bytes(self.payloads) if adaptation else 0

    def stand_ins(self) -> list[torch.Tensor]:
        """For each slot, a tensor in the form that the device gets."""
        return self.adaptation.stand_ins(self.payloads) if self.adaptation else self.payloads

    def is_usable_in_place(self) -> bool:
        return all(t.data_ptr() % ALIGNMENT == 0 and not t.is_inference() for t in self._data)

    def relaid_bytes(self, recipe: Recipe) -> list[int]:
        """The sizes of the tensors whose bytes `recipe` puts in another order."""
        if recipe not in self._relaid:
            moved = (p for p in self.places if not same_order(p.shape, p.stride, recipe.stride(p)))
            self._relaid[recipe] = [place.nbytes for place in moved]
        return self._relaid[recipe]

    def transient_bytes(self, recipe: Recipe) -> int:
        """What the device needs for a moment beyond the copy itself."""
        # Plain 8-bit floats are of use only to layerwise casting, which makes copies of them.
        narrow = [t.nbytes for t in self._plain if t.is_floating_point() and t.itemsize == 1]
        return max(self.relaid_bytes(recipe), default=0) + sum(narrow) + 4 * max(narrow, default=0)

    def in_place(self, recipe: Recipe) -> list[torch.Tensor]:
        """The sources themselves, or for a few of them a copy in the recipe's layout."""
        self._is_in_place = True
        data = self.pack.tensors if self.pack and self._has_aliases else self._data
        pairs = zip(data, self.places, strict=True)
        return [conform(leaf, recipe.stride(place)) for leaf, place in pairs]

    def mapped(self) -> list[torch.Tensor]:
        """The pack's own tensors, as new objects: what a program keeps on them goes with them."""
        assert self.pack is not None
        self._is_in_place = True
        return [tensor.data for tensor in self.pack.tensors]

    def unmap(self) -> None:
        self._is_in_place = False
        self.forget_pages()

    def copied_to(self, device: torch.device, recipe: Recipe) -> list[torch.Tensor]:
        """Plain copies, one for each tensor."""
        pairs = zip(self._data, self.places, strict=True)
        moved = ((leaf.to(device), place) for leaf, place in pairs)
        return [
            t if t.stride() == recipe.stride(p) else conform(t, recipe.stride(p)) for t, p in moved
        ]

    def unpacked(self, buffer: torch.Tensor, recipe: Recipe) -> list[torch.Tensor]:
        """Views of a copy of the pack. This rearranges `buffer`, so call it once for each copy."""
        leaves = []
        for place in self.places:
            stride = recipe.stride(place)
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
                vars(distinct[index])[_ORIGINAL] = data
                count_edits(distinct[index])
            weights.append(distinct[index])
        return weights

    # Lending the slots

    @property
    def is_bound(self) -> bool:
        return self._bound is not None

    def bind(self, weights: list[torch.Tensor]) -> None:
        self._as_bound = list(map(_condition, weights))
        self._as_lent = list(map(_condition, self.sources))
        self._bound = weights
        for (table, name), weight in zip(self.slots, weights, strict=True):
            table.lend(name, weight)

    def unbind(self) -> None:
        """Give the slots back. What the module did to its weights meanwhile is kept."""
        weights = self._bound
        if weights is None:
            return
        for table, name in self.slots:
            table.take_back(name)
        self._bound = None
        if list(map(_condition, weights)) != self._as_bound:
            self._refuse_adapted_edits(weights)
            with torch.no_grad():
                states = zip(weights, self.sources, self._as_bound, self._as_lent, strict=True)
                for weight, source, before, then in states:
                    # A source that was written meanwhile, as by another thread, keeps that.
                    if _condition(source) == then:
                        _write_back(weight, source, before)

    def _refuse_adapted_edits(self, weights: list[torch.Tensor]) -> None:
        merged = self.adaptation.slots if self.adaptation else ()
        if any(i in merged and _condition(w) != self._as_bound[i] for i, w in enumerate(weights)):
            self.revision += 1
            raise HotplateError(
                f"a weight of {self.name or 'the model'} was edited while it ran with a LoRA "
                "merged in, which would write that LoRA into the model; edit it between steps"
            )


def _condition(weight: torch.Tensor) -> tuple[int, int]:
    return version(weight), weight.data_ptr()


def _write_back(weight: torch.Tensor, source: torch.Tensor, before: tuple[int, int]) -> None:
    if weight is source:
        return
    if weight.data_ptr() != before[1]:
        original = vars(weight).get(_ORIGINAL)
        # Layerwise casting widens an 8-bit weight for a call, and then narrows it again.
        if original is not None and weight.dtype == original.dtype and weight.itemsize == 1:
            weight.data = original
        else:
            source.data = weight.detach().to(source.device, copy=True)
    # Batch norm updates its statistics without moving their counters.
    elif version(weight) != before[0] or not isinstance(source, nn.Parameter):
        source.copy_(weight)
