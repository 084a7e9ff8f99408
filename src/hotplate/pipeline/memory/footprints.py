"""What passes have needed for their activations, so that few calls need a rehearsal."""

from dataclasses import dataclass
from typing import Any

from hotplate.pipeline.values import tensors_in
from hotplate.residency.manager import UNLIMITED, Activations

_REMEMBERED = 256
# A call whose tensors are all within these ratios of a known call's is estimated from it.
_SMALLER, _LARGER = 0.6, 1.2
UNKNOWN = Activations(0, UNLIMITED)


@dataclass(frozen=True)
class Shape:
    entry: Any  # all that must be equal
    elements: tuple[int, ...]

    @staticmethod
    def of(entry: Any, args: Any, kwargs: Any) -> "Shape":
        tensors = tensors_in((args, kwargs))
        kinds = tuple((tensor.dtype, tensor.ndim) for tensor in tensors)
        return Shape((entry, kinds), tuple(max(1, tensor.numel()) for tensor in tensors))


def from_peak(peak: int, transient: int) -> Activations:
    """`transient` is what weights need for a moment while they are converted."""
    needed = peak + peak // 10 + transient
    return Activations(needed, needed)


# Shared by all checkpoints of an architecture, which is part of `Shape.entry`.
_known: dict[Shape, Activations] = {}


def remember(shape: Shape, activations: Activations) -> None:
    _known.pop(shape, None)
    _known[shape] = activations
    if len(_known) > _REMEMBERED:
        del _known[next(iter(_known))]


def exactly(shape: Shape) -> Activations | None:
    return _known.get(shape)


def roughly(shape: Shape) -> Activations | None:
    for other, activations in list(_known.items()):
        if other.entry == shape.entry and activations != UNKNOWN:
            ratios = [a / b for a, b in zip(shape.elements, other.elements, strict=True)]
            if all(_SMALLER <= ratio <= _LARGER for ratio in ratios):
                # Attention without a fused kernel grows with the square.
                scaled = int(activations.wanted * max([1.0, *ratios]) ** 2)
                return Activations(scaled, scaled)
    return None
