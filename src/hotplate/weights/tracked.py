"""The user's side of a weight group: the source tensors, their ties, and the edits to them."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from operator import is_
from typing import Protocol

import torch

from hotplate.weights.aliases import Held, aliased, memory_of
from hotplate.weights.edits import EditMonitor
from hotplate.weights.flatten import leaves_of, parts_of
from hotplate.weights.mirror import Mirror, assign
from hotplate.weights.tables import Slot, held_in


class Converter(Protocol):
    """Makes what the device gets in place of some sources, such as their quantized form."""

    def converts(self, slot: Slot) -> bool: ...

    def convert(self, slot: Slot, source: torch.Tensor) -> torch.Tensor: ...


class TrackedWeights:
    """The tensors in some slots, each known by its position.

    A source is the user's tensor. Its payload is what the device gets: the source itself, or what
    the converter makes of it.
    """

    def __init__(self, name: str, slots: Sequence[Slot], converter: Converter | None) -> None:
        self.name, self.slots, self.converter = name, slots, converter
        self.mirrors: dict[int, Mirror] = {}  # for as long as foreign code holds them

    def _read_sources(self, hashes: Mapping[int, bytes]) -> None:
        """Start tracking what the slots hold now. `hashes` are those that are known to hold."""
        self.sources = Held(held_in(self.slots))
        converter = self.converter
        converted = [i for i, s in enumerate(self.slots) if converter and converter.converts(s)]
        for position in converted:
            _move_to_host(self.sources[position])
        self.monitor = EditMonitor(self.slots, self.sources, hashes)
        if converted:
            self.monitor.watch()
        self.payloads = Held(map(self.payload_of, range(len(self.slots))))
        # The payload of a bundle's quantized weight is another wrapper around the same parts.
        remade = [i for i in converted if self.payloads[i] is not self.sources[i]]
        if remade:
            wrappers = {id(self.payloads[i]): i for i in remade}.values()
            self.monitor.discount(
                Counter(id(x) for i in wrappers for x in parts_of(self.payloads[i]))
            )
        tied: dict[Hashable, list[int]] = {}
        # For each position, all the positions of its tensor. The first stands for them all.
        self.ties = [tied.setdefault(memory_of(source), []) for source in self.sources]
        for position, tie in enumerate(self.ties):
            tie.append(position)

    def payload_of(self, position: int) -> torch.Tensor:
        """Convert a source as it is now, where `payloads` has it as it was last read."""
        slot, source = self.slots[position], self.sources[position]
        if self.converter is None or not self.converter.converts(slot):
            return source
        return self.converter.convert(slot, source)

    @property
    def is_converted(self) -> bool:
        return not all(map(is_, self.sources, self.payloads))

    def is_replaced(self) -> bool:
        """Whether a slot holds another tensor than its source."""
        return not all(map(is_, held_in(self.slots), self.sources))

    def write(self, position: int, value: torch.Tensor) -> None:
        """Write the value of an edited copy back to its source."""
        assign(self.sources[position], value)
        self.monitor.recheck(position)
        self.monitor.is_outdated = True
        if mirror := self.mirrors.get(self.ties[position][0]):
            mirror.update(value)

    def sync_mirror(self, position: int) -> bool:
        """Make a source and its mirror, if it has one, agree. Return whether the source changed."""
        mirror = self.mirrors.get(position)
        if has_changed := self.monitor.recheck(position):
            if mirror:
                mirror.update(self.sources[position])
        elif mirror and (has_changed := mirror.is_written):
            self.write(position, mirror.tensor)
        return has_changed

    def collect_mirrors(self) -> None:
        """Sync every mirror, and drop those that foreign code no longer holds."""
        for position, mirror in list(self.mirrors.items()):
            is_held = mirror.is_held  # asked first, or a last write could come after the sync
            self.sync_mirror(position)
            if is_held:
                mirror.mark_clean()
            else:
                del self.mirrors[position]


def _move_to_host(source: torch.Tensor) -> None:
    """Free the device memory of a converted source, since only its payload is wanted there."""
    if not source.is_cpu and not aliased(leaves_of(source)):
        with torch.inference_mode(source.is_inference()):
            source.data = source.data.cpu()
