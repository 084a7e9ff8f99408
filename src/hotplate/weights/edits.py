"""Notices that a weight was edited, however that was done.

torch counts most writes. Any other needs the tensor or an alias, so only a weight that foreign code
has fetched since the last check, or still holds, is compared byte for byte.
"""

import ctypes
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import starmap
from operator import attrgetter, methodcaller
from typing import Any

import torch
import xxhash

from hotplate.torch_private import WeakData, version, versions
from hotplate.weights.aliases import Held, aliased, private_views
from hotplate.weights.flatten import flatten, leaves_of, parts_of
from hotplate.weights.tables import Slot

# A weight is hashed in advance if it is this small, or is fetched again and again. Any other is
# taken for edited once foreign code fetches it: copying it costs what a hash does, and is rare.
_SMALL_BYTES = 256 << 10
_CHUNK_BYTES = 32 << 20
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_data_ptr, _stride = methodcaller("data_ptr"), methodcaller("stride")
_fetches = attrgetter("fetches")


def content_hash(tensor: torch.Tensor) -> bytes:
    """Hash the dtype, the shape and every byte of `tensor`."""
    state = xxhash.xxh3_128()
    for leaf in leaves_of(tensor):
        state.update(repr((leaf.dtype, leaf.shape)).encode())
        if leaf.is_meta or not leaf.numel() or _hash_in_place(state, leaf):
            continue
        order = sorted(range(leaf.ndim), key=leaf.stride, reverse=True)
        flat = private_views([leaf])[0].permute(order).resolve_conj().reshape(-1)
        for chunk in flat.split(_CHUNK_BYTES // flat.itemsize):
            state.update(chunk.cpu().contiguous()[:, None].view(torch.uint8).numpy().data)
    return state.digest()


def _hash_in_place(state: xxhash.xxh3_128, leaf: torch.Tensor) -> bool:
    """Hash a contiguous host tensor straight from its address, or return False for any other.

    For a small weight, the torch operations of the general way cost far more than its bytes.
    """
    if type(leaf) not in _PLAIN or not leaf.is_cpu or not leaf.is_contiguous() or leaf.is_conj():
        return False
    storage = leaf.untyped_storage()  # keeps the bytes alive if another thread assigns `.data`
    start, nbytes = int(leaf.storage_offset()) * leaf.itemsize, leaf.nbytes
    if start + nbytes > storage.nbytes():
        return False
    state.update((ctypes.c_char * nbytes).from_address(storage.data_ptr() + start))
    return True


def _content_hashes(tensors: list[torch.Tensor]) -> list[bytes]:
    if sum(map(_size, tensors)) < _CHUNK_BYTES or not all(tensor.is_cpu for tensor in tensors):
        return list(map(content_hash, tensors))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(content_hash, tensors))


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.itemsize


def stamp(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """Return what changes when a plain tensor is written as torch counts, or gets other data."""
    addresses, strides = map(_data_ptr, tensors), map(_stride, tensors)
    return list(zip(addresses, versions(tensors), strides, strict=True))


def _wrapper_stamp(tensor: torch.Tensor) -> tuple[Any, ...]:
    leaves: list[torch.Tensor] = []
    return flatten(tensor, leaves), version(tensor), stamp(leaves)


def exposures(slots: Sequence[Slot]) -> list[int | None]:
    """Return how often foreign code has fetched each slot, or None if it never has."""
    return [table.exposures.get(name) for table, name in slots]


def reachable(tensors: Held, slots: Counter[int] | None = None) -> set[int]:
    """Return the positions of the tensors that foreign code holds, or holds an alias of.

    `slots` says by id how many tables have each. The caller must hold none of them in a variable.
    """
    parts = [Held([tensors[i], *parts_of(tensors[i])]) for i in range(len(tensors))]
    # A wrapper refers to each of its parts.
    known = Counter({id(part): 1 for each in parts for part in each[1:]}) + (slots or Counter())
    found = {
        position
        for position, each in enumerate(parts)
        if any(each.other_references(i) > known[id(each[i])] for i in range(len(each)))
    }
    shared = aliased(leaf for tensor in tensors for leaf in leaves_of(tensor))
    return found | {i for i, each in enumerate(parts) if not shared.isdisjoint(map(id, each))}


class EditMonitor:
    """Tells whether the tensors in some slots were edited. Once they were, it stays outdated."""

    def __init__(self, slots: Sequence[Slot], sources: Held, hashes: Mapping[int, bytes]) -> None:
        """`hashes` holds, by position, those that need not be computed again."""
        self._slots, self._sources = slots, sources
        self._wrappers = {
            i for i, each in enumerate(sources) if hasattr(each, "__tensor_flatten__")
        }
        self._tables = list({id(slot.table): slot.table for slot in slots}.values())
        self._counters = [(table.exposures, name) for table, name in slots]
        self._fetches, self._exposures = self._count_fetches(), self._count_exposures()
        self._stamps = self._take_stamps()
        self.hashes = dict(hashes)
        self._own_references: Counter[int] = Counter()
        self.is_watching = self.is_outdated = self.has_read_bytes = False
        self.reachable = set(range(len(sources)))  # by foreign code, as of the last check

    @property
    def reachable_bytes(self) -> int:
        return sum(_size(self._sources[i]) for i in self.reachable) if self.is_watching else 0

    def _count_fetches(self) -> list[int]:
        return list(map(_fetches, self._tables))

    def _count_exposures(self) -> list[int | None]:
        return list(starmap(dict.get, self._counters))

    def _stamp(self, position: int) -> Any:
        source = self._sources[position]
        return _wrapper_stamp(source) if position in self._wrappers else stamp([source])[0]

    def _take_stamps(self) -> list[Any]:
        if self._wrappers:
            return list(map(self._stamp, range(len(self._sources))))
        return stamp(self._sources)

    def _reachable(self) -> set[int]:
        return reachable(self._sources, Counter(map(id, self._sources)) + self._own_references)

    def _hashes_of(self, positions: Collection[int]) -> dict[int, bytes]:
        self.has_read_bytes |= bool(positions)
        hashes = _content_hashes([self._sources[i] for i in positions])
        return dict(zip(positions, hashes, strict=True))

    def watch(self) -> None:
        """Start checking bytes. Call it before they are copied: until then no edit matters."""
        if not self.is_watching:
            self.is_watching, self._exposures = True, self._count_exposures()
            self.reachable = self._reachable()
            worthwhile = {
                i
                for i, count in enumerate(self._exposures)
                if _size(self._sources[i]) <= _SMALL_BYTES or (count or 0) > 1
            }
            self.hashes |= self._hashes_of((self.reachable | worthwhile) - self.hashes.keys())

    def discount(self, references: Counter[int]) -> None:
        """Do not take these references of ours, counted by id, for those of foreign code."""
        self._own_references = references
        if self.is_watching and self.reachable:
            self.reachable &= self._reachable()

    def is_untouched(self) -> bool:
        """Whether nobody has had any of the tensors since the last check. This is quick."""
        return not (self.reachable or self.is_outdated) and self._fetches == self._count_fetches()

    def changed(self, thoroughly: bool) -> bool:
        """Check for edits. `thoroughly` also hashes what foreign code holds from earlier."""
        self._fetches = self._count_fetches()
        self.is_outdated = self.is_outdated or self._take_stamps() != self._stamps
        if self.is_watching and not self.is_outdated:
            now, suspects = self._count_exposures(), set(self.reachable if thoroughly else ())
            if now != self._exposures:
                suspects.update(i for i, count in enumerate(now) if count != self._exposures[i])
            self._exposures = now
            self.compare(suspects)
        return self.is_outdated

    def compare(self, positions: set[int]) -> None:
        """Hash these tensors again. One that has no earlier hash counts as edited."""
        if positions and not self.is_outdated:
            # In this order: an alias that is dropped in between has written before the hash.
            self.reachable = self.reachable - positions | self._reachable() & positions
            self.is_outdated = not (
                positions <= self.hashes.keys()
                and self._hashes_of(positions).items() <= self.hashes.items()
            )

    def expose(self, positions: Collection[int]) -> None:
        """Hash tensors before foreign code gets them in mid-call, so that `recheck` is exact."""
        self.hashes |= self._hashes_of([i for i in positions if i not in self.hashes])
        self.reachable.update(positions)

    def recheck(self, position: int) -> bool:
        """Whether one tensor has changed since the last check, or the last `recheck`."""
        before = self._stamps[position], self.hashes.get(position)
        table, name = self._slots[position]
        is_exposed = table.exposures.get(name) != self._exposures[position]
        self._stamps[position] = self._stamp(position)
        if position in self.hashes and (is_exposed or position in self.reachable):
            self.hashes |= self._hashes_of([position])
        has_changed = before != (self._stamps[position], self.hashes.get(position))
        self.is_outdated |= has_changed
        return has_changed


class Snapshot:
    """Some plain tensors' data as it is now. It keeps the data, so its address is not reused."""

    def __init__(self, tensors: Sequence[torch.Tensor], hashed: bool = True) -> None:
        """Without hashes it misses the writes that torch does not count."""
        self.data = private_views(tensors)
        self._storages = list(map(WeakData, tensors))
        self._stamp = stamp(tensors)
        self._hashes = _content_hashes(self.data) if hashed else None

    def is_of(self, tensors: Sequence[torch.Tensor]) -> bool:
        if stamp(tensors) != self._stamp:
            return False
        return self._hashes is None or _content_hashes(list(tensors)) == self._hashes

    def restore(self, tensors: Sequence[torch.Tensor]) -> None:
        """Give host tensors this data, on the storage that it had."""
        for tensor, storage in zip(tensors, self._storages, strict=True):
            data = storage()
            assert data is not None
            tensor.data = data
