"""Choosing layers. Plain data in, plain data out."""

import bisect
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from hotplate.quantize.layers import Layer
from hotplate.quantize.measure import Measurement
from hotplate.quantize_options import Quantize

Choice = frozenset[str]
# Each pattern of quantized layers within a kind of block is a program.
MAX_PATTERNS = 3
_CANDIDATE_PATTERNS = 24


def scaled_errors(measured: Mapping[str, Measurement]) -> dict[str, float]:
    """OneDiff's MAE: each layer's error, scaled to 0..1 over all layers."""
    errors = [each.error for each in measured.values()]
    low, high = min(errors, default=0), max(errors, default=0)
    return {name: (each.error - low) / ((high - low) or 1) for name, each in measured.items()}


def eligible(
    layers: Sequence[Layer], measured: Mapping[str, Measurement], settings: Quantize
) -> list[Layer]:
    """The layers within the thresholds, those that cost least error for a byte first."""
    maes = scaled_errors(measured)

    def passes(layer: Layer) -> bool:
        highest, lowest = settings.thresholds(layer.kind)
        if layer.name not in measured:  # calibration never reached it
            return highest is None and not lowest and settings.level == 0
        is_accurate = highest is None or maes[layer.name] <= highest
        return is_accurate and measured[layer.name].density >= lowest

    def cost(layer: Layer) -> tuple[float, str]:
        error = measured[layer.name].error if layer.name in measured else math.inf
        return error**2 / layer.saved_bytes, layer.name

    return sorted((layer for layer in layers if layer.saved_bytes > 0 and passes(layer)), key=cost)


def choose(
    layers: Sequence[Layer],
    ranked: Sequence[Layer],
    measured: Mapping[str, Measurement],
    settings: Quantize,
    error_of: Callable[[Choice], float],
) -> tuple[Choice, float]:
    """Return a choice among `ranked` and its measured error, which is within the level's bound.

    Levels are walked up from 0, each starting from the last, so error never rises with the level.
    """
    error_of = functools.cache(error_of)

    @functools.cache
    def first(count: int) -> Choice:
        return within_patterns(layers, frozenset(layer.name for layer in ranked[:count]))

    def estimate(count: int) -> float:
        return math.hypot(*(measured[name].error for name in first(count) if name in measured))

    count = len(ranked)
    for level in range(1, settings.level + 1):
        bound, margin = settings.bound(level), 0.97
        while (error := error_of(first(count))) > bound:
            # Errors add up in squares, and the measurement says by how much that is off.
            aim = margin * estimate(count) * bound / error
            count = max(0, bisect.bisect(range(count), aim, key=estimate) - 1)
            margin *= margin
    return first(count), error_of(first(count))


def within_patterns(layers: Sequence[Layer], wanted: Choice) -> Choice:
    """The most bytes of `wanted` that need at most MAX_PATTERNS programs for a kind of block."""
    kinds: dict[str, dict[str, set[str]]] = defaultdict(dict)
    savings: dict[str, dict[str, int]] = defaultdict(dict)
    for layer in layers:
        roles = kinds[layer.block_kind].setdefault(layer.block, set())
        savings[layer.block_kind][layer.role] = layer.saved_bytes
        if layer.name in wanted:
            roles.add(layer.role)
    chosen = []
    for kind, blocks in kinds.items():
        patterns = _best_patterns(Counter(map(frozenset, blocks.values())), savings[kind])
        for block, roles in blocks.items():
            chosen += [block + role for role in next(p for p in patterns if p <= roles)]
    return frozenset(chosen)


def _best_patterns(wishes: Counter[Choice], savings: Mapping[str, int]) -> list[Choice]:
    """Return patterns, largest first. The last one fits every wish."""

    @functools.cache
    def rank(pattern: Choice) -> tuple[int, list[str]]:
        return sum(savings[role] for role in pattern), sorted(pattern)

    def saved(patterns: Sequence[Choice]) -> int:
        best = (max(rank(p)[0] for p in patterns if p <= wish) for wish in wishes)
        return sum(size * count for size, count in zip(best, wishes.values(), strict=True))

    common = frozenset.intersection(*wishes)
    shared = {a & b for a, b in itertools.combinations_with_replacement(wishes, 2)} - {common}
    promising = sorted(shared, key=lambda p: (saved([common, p]), rank(p)))[-_CANDIDATE_PATTERNS:]
    sets = itertools.combinations(promising, min(len(promising), MAX_PATTERNS - 1))
    best = max(sets, key=lambda patterns: saved([common, *patterns]))
    return sorted([common, *best], key=rank, reverse=True)
