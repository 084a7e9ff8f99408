"""Noticing that a weight was edited, however that was done.

torch counts most writes. Any other needs the tensor or an alias, so only a weight that other code
has fetched since the last look, or still holds, is compared byte for byte.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import xxhash

from hotplate.torch_private import WeakData, version
from hotplate.weights.aliases import Held, aliased, shadow
from hotplate.weights.flatten import flatten, leaves_of, parts_of
from hotplate.weights.tables import Slot

# A weight is hashed in advance if it is this small, or is fetched again and again. Any other is
# taken for edited once other code fetches it: copying it costs what a hash does, and is rare.
_SMALL_BYTES = 256 << 10
_CHUNK_BYTES = 32 << 20


def content_hash(tensor: torch.Tensor) -> bytes:
    """Covers every byte, and the form."""
    state = xxhash.xxh3_128()
    for leaf in leaves_of(tensor):
        state.update(repr((leaf.dtype, leaf.shape)).encode())
        if leaf.is_meta or not leaf.numel():
            continue
        order = sorted(range(leaf.ndim), key=leaf.stride, reverse=True)
        flat = shadow(leaf).permute(order).resolve_conj().reshape(-1)
        for chunk in flat.split(_CHUNK_BYTES // flat.itemsize):
            state.update(chunk.cpu().contiguous()[:, None].view(torch.uint8).numpy().data)
    return state.digest()


def _content_hashes(tensors: list[torch.Tensor]) -> list[bytes]:
    if sum(map(_size, tensors)) < _CHUNK_BYTES or not all(tensor.is_cpu for tensor in tensors):
        return list(map(content_hash, tensors))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(content_hash, tensors))


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.itemsize


def stamp(tensors: Iterable[torch.Tensor]) -> list[Any]:
    """Changes when a plain tensor is written as torch counts, or is given other data."""
    return [(tensor.data_ptr(), version(tensor), tensor.stride()) for tensor in tensors]


def _wrapper_stamp(tensor: torch.Tensor) -> tuple[Any, ...]:
    leaves: list[torch.Tensor] = []
    return flatten(tensor, leaves), version(tensor), stamp(leaves)


def exposures(slots: Sequence[Slot]) -> list[int | None]:
    return [table.exposures.get(name) for table, name in slots]


def reachable(tensors: Held, slots: Counter[int] | None = None) -> set[int]:
    """The positions of the tensors that other code holds, or holds an alias of.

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


class Monitor:
    """Tells whether the tensors in some slots are as they were. Once not, it stays so."""

    def __init__(self, slots: Sequence[Slot], sources: Held) -> None:
        self._slots, self._sources = slots, sources
        self._wrappers = {
            i for i, each in enumerate(sources) if hasattr(each, "__tensor_flatten__")
        }
        self._tables = list({id(slot.table): slot.table for slot in slots}.values())
        self._fetches, self._exposures = self._count_fetches(), exposures(slots)
        self._stamps = self._take_stamps()
        self._hashes: dict[int, bytes] = {}
        self.is_watching = self.is_outdated = self.has_read_bytes = False
        self.reachable = set(range(len(sources)))  # by other code, as of the last look

    @property
    def reachable_bytes(self) -> int:
        return sum(_size(self._sources[i]) for i in self.reachable) if self.is_watching else 0

    def _count_fetches(self) -> list[int]:
        return [table.fetches for table in self._tables]

    def _stamp(self, position: int) -> Any:
        source = self._sources[position]
        return _wrapper_stamp(source) if position in self._wrappers else stamp([source])[0]

    def _take_stamps(self) -> list[Any]:
        if self._wrappers:
            return list(map(self._stamp, range(len(self._sources))))
        return stamp(self._sources)

    def _reachable(self) -> set[int]:
        return reachable(self._sources, Counter(map(id, self._sources)))

    def _hashes_of(self, positions: Collection[int]) -> dict[int, bytes]:
        self.has_read_bytes |= bool(positions)
        hashes = _content_hashes([self._sources[i] for i in positions])
        return dict(zip(positions, hashes, strict=True))

    def watch(self) -> None:
        """Call before anything is made from the bytes. Until then they may change freely."""
        if not self.is_watching:
            self.is_watching, self._exposures = True, exposures(self._slots)
            self.reachable = self._reachable()
            worthwhile = {
                i
                for i, count in enumerate(self._exposures)
                if _size(self._sources[i]) <= _SMALL_BYTES or (count or 0) > 1
            }
            self._hashes = self._hashes_of(self.reachable | worthwhile)

    def is_untouched(self) -> bool:
        """Whether nobody has had any of the tensors since the last look. This is quicker."""
        return not (self.reachable or self.is_outdated) and self._fetches == self._count_fetches()

    def changed(self, thoroughly: bool) -> bool:
        """`thoroughly` also compares what other code has held on to, and has not fetched anew."""
        self._fetches = self._count_fetches()
        self.is_outdated = self.is_outdated or self._take_stamps() != self._stamps
        if self.is_watching and not self.is_outdated:
            now, suspects = exposures(self._slots), set(self.reachable if thoroughly else ())
            if now != self._exposures:
                suspects.update(i for i, count in enumerate(now) if count != self._exposures[i])
            self._exposures = now
            self.compare(suspects)
        return self.is_outdated

    def compare(self, positions: set[int]) -> None:
        if positions and not self.is_outdated:
            # In this order: an alias that is dropped in between has written before the hash.
            self.reachable = self.reachable - positions | self._reachable() & positions
            self.is_outdated = not (
                positions <= self._hashes.keys()
                and self._hashes_of(positions).items() <= self._hashes.items()
            )

    def expose(self, positions: Collection[int]) -> None:
        """Call before handing tensors to other code in mid-pass, when `recheck` must be exact."""
        self._hashes |= self._hashes_of([i for i in positions if i not in self._hashes])
        self.reachable.update(positions)

    def recheck(self, position: int) -> bool:
        """Whether one tensor has changed since the last look, or the last `recheck`."""
        before = self._stamps[position], self._hashes.get(position)
        table, name = self._slots[position]
        is_exposed = table.exposures.get(name) != self._exposures[position]
        self._stamps[position] = self._stamp(position)
        if position in self._hashes and (is_exposed or position in self.reachable):
            self._hashes |= self._hashes_of([position])
        has_changed = before != (self._stamps[position], self._hashes.get(position))
        self.is_outdated |= has_changed
        return has_changed


class Snapshot:
    """Some plain tensors' data as it is now. Holding it keeps its address from being used again."""

    def __init__(self, tensors: Sequence[torch.Tensor], hashed: bool = True) -> None:
        """Without hashes it misses the writes that torch does not count."""
        self.data = list(map(shadow, tensors))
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
