"""Projections of an input that stays the same from step to step, as a prompt does."""

import weakref
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import nn

from hotplate.programs import tape
from hotplate.torch_private import numerics, version

# A prompt and a negative one, and the copies of them that graphs read.
_MAX_SOURCES = 8


class Sighting:
    """Tells whether a later tensor is this one, with the values that it has now."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._version = weakref.ref(tensor), version(tensor)
        self._numerics = numerics(tensor.device.type)
        # On the host numpy can write unseen, and comparing waits for nothing.
        self._values = tensor.clone() if tensor.is_cpu else None

    def is_of(self, tensor: torch.Tensor) -> bool:
        if numerics(tensor.device.type) != self._numerics:  # such as autocast
            return False
        if self._values is not None:
            return torch.equal(self._values, tensor)
        return self._tensor() is tensor and version(tensor) == self._version >= 0


class Prelude:
    """Fills the projections that a graph reads, when its input has changed."""

    def __init__(self, source: torch.Tensor, steps: list[tuple[torch.Tensor, ...]]) -> None:
        self._source, self._steps = source, steps
        self.sighting: Sighting | None = None

    def follow(self, given: torch.Tensor) -> None:
        if self.sighting is None or not self.sighting.is_of(given):
            self.sighting = None
            with torch.inference_mode(False), torch.no_grad():
                for output, *weights in self._steps:
                    output.copy_(F.linear(self._source, *weights))
            self.sighting = Sighting(given)


class Steady:
    """Keeps projections of a model's own inputs, for as long as those live and stay the same."""

    def __init__(self) -> None:
        self._sources: dict[int, tuple[Sighting, dict[nn.Module, tuple[torch.Tensor, ...]]]] = {}
        self._inputs: set[int] = set()
        self._unwatched: list[weakref.ref[torch.Tensor]] = []

    def clear(self) -> None:
        self._sources.clear()

    def begin(self, inputs: Sequence[torch.Tensor]) -> None:
        """Start a pass. Whatever it derives from `inputs` is new each time, and is not kept."""
        unwatched = {id(reference()) for reference in self._unwatched}
        self._inputs = {id(tensor) for tensor in inputs if _can_be_watched(tensor)} - unwatched
        with tape.paused():
            for tensor in (tensor for tensor in inputs if id(tensor) in self._sources):
                if not self._sources[id(tensor)][0].is_of(tensor):
                    del self._sources[id(tensor)]

    def stand_in(self, copies: Sequence[torch.Tensor], given: Sequence[torch.Tensor]) -> None:
        """A graph's projections of an input that cannot be watched belong inside the graph."""
        pairs = zip(copies, given, strict=True)
        self._unwatched = [weakref.ref(copy) for copy, each in pairs if not _can_be_watched(each)]

    def project(self, layer: nn.Linear, source: torch.Tensor) -> torch.Tensor:
        if id(source) not in self._inputs:
            return F.linear(source, layer.weight, layer.bias)
        with tape.paused():
            return self._kept(layer, source)

    def _kept(self, layer: nn.Linear, source: torch.Tensor) -> torch.Tensor:
        if id(source) not in self._sources:
            if len(self._sources) >= _MAX_SOURCES:
                del self._sources[next(iter(self._sources))]
            self._sources[id(source)] = Sighting(source), {}
            weakref.finalize(source, _forget, weakref.ref(self), id(source)).atexit = False
        kept = self._sources[id(source)][1]
        if layer not in kept or kept[layer][1] is not layer.weight:  # it was copied anew
            kept[layer] = F.linear(source, layer.weight, layer.bias), layer.weight, layer.bias
        return kept[layer][0]

    def prelude(self, source: torch.Tensor) -> Prelude | None:
        """Hand over what was kept for a graph's input."""
        _, kept = self._sources.pop(id(source), (None, {}))
        return Prelude(source, list(kept.values())) if kept else None


def _can_be_watched(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu or not tensor.is_inference()


def _forget(steady: "weakref.ref[Steady]", key: int) -> None:
    if owner := steady():
        owner._sources.pop(key, None)
