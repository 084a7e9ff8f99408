"""Chooses the layers to quantize from their measured errors. It runs no model itself."""

import bisect
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from hotplate.quantize.calibration.measure import Measurement
from hotplate.quantize.formats import get_format
from hotplate.quantize.layers import QuantizableLayer
from hotplate.quantize_options import DEFAULT_LEVEL, Quantize

Choice = frozenset[str]
# Each pattern of quantized layers within a kind of block is a program.
MAX_PATTERNS = 3
_CANDIDATE_PATTERNS = 24
# Staying this far below a bound lets a choice serve the checkpoint's fine-tunes too.
_MARGIN = 0.92
# Another checkpoint's choice is taken if it saves this share of the bytes that our own would.
_FAMILIAR_SHARE = 0.9


def error_bound(format: str, level: int) -> float:
    """The relative error of a model's output that a quality level allows: 2/3 of the one below."""
    if not level:
        return math.inf
    return get_format(format).error_bound * (2 / 3) ** (level - DEFAULT_LEVEL)


def scaled_errors(measured: Mapping[str, Measurement]) -> dict[str, float]:
    """OneDiff's MAE: each layer's error, scaled to 0..1 over all layers."""
    errors = [each.error for each in measured.values()]
    low, high = min(errors, default=0), max(errors, default=0)
    return {name: (each.error - low) / ((high - low) or 1) for name, each in measured.items()}


def eligible(
    layers: Sequence[QuantizableLayer], measured: Mapping[str, Measurement], settings: Quantize
) -> list[QuantizableLayer]:
    """Return the layers within the thresholds, sorted by error for each byte saved."""
    maes = scaled_errors(measured)

    def passes(layer: QuantizableLayer) -> bool:
        highest, lowest = settings.thresholds(layer.kind)
        if layer.name not in measured:  # calibration never reached it
            return highest is None and not lowest and settings.level == 0
        is_accurate = highest is None or maes[layer.name] <= highest
        return is_accurate and measured[layer.name].density >= lowest

    def cost(layer: QuantizableLayer) -> tuple[float, str]:
        error = measured[layer.name].error if layer.name in measured else math.inf
        return error**2 / layer.saved_bytes, layer.name

    return sorted((layer for layer in layers if layer.saved_bytes > 0 and passes(layer)), key=cost)


def choose(
    layers: Sequence[QuantizableLayer],
    ranked: Sequence[QuantizableLayer],
    measured: Mapping[str, Measurement],
    settings: Quantize,
    error_of: Callable[[Choice], float],
    decided: Mapping[int, tuple[Choice, float]],
    familiar: Callable[[int], Sequence[Choice]],
) -> dict[int, tuple[Choice, float]]:
    """Return, for each level up to the wanted one, a choice among `ranked` and its measured error.

    A level keeps the choice of the one below unless that is beyond its bound, so error never rises
    with the level. `familiar` gives other checkpoints' choices, whose programs exist already.
    """
    error_of = functools.cache(error_of)
    savings = {layer.name: layer.saved_bytes for layer in ranked}

    @functools.cache
    def first(count: int) -> Choice:
        return within_patterns(layers, frozenset(layer.name for layer in ranked[:count]))

    def estimate(choice: Choice) -> float:
        return math.hypot(*(measured[name].error for name in choice if name in measured))

    def back_off(choice: Choice, error: float, level: int) -> Choice:
        """Drop the costliest layers until the measured error is within the level's bound."""
        bound, margin, count = error_bound(settings.format, level), _MARGIN, len(ranked)
        while error > bound:
            # Errors add up in squares, and the measurement says by how much that is off.
            aim = margin * estimate(choice) * bound / error
            count = max(0, bisect.bisect(range(count), aim, key=lambda n: estimate(first(n))) - 1)
            choice, margin = first(count), margin * _MARGIN
            enough = _FAMILIAR_SHARE * sum(map(savings.__getitem__, choice))
            for other in familiar(level):
                saves = other <= savings.keys() and sum(map(savings.__getitem__, other)) >= enough
                if saves and error_of(other) <= bound:
                    return other
            error = error_of(choice)
        return choice

    levels = dict(decided)
    for level in range(settings.level + 1):
        if level not in levels:
            choice = back_off(*levels[level - 1], level) if level else first(len(ranked))
            is_kept = level and choice == levels[level - 1][0]
            levels[level] = levels[level - 1] if is_kept else (choice, error_of(choice))
    return levels


def within_patterns(layers: Sequence[QuantizableLayer], wanted: Choice) -> Choice:
    """Cut `wanted` down to MAX_PATTERNS programs for each kind of block, losing fewest bytes."""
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


def _best_patterns(wanted: Counter[Choice], savings: Mapping[str, int]) -> list[Choice]:
    """Pick the patterns that save most, largest first. The last is a subset of every block's.

    `wanted` counts the blocks that want each set of roles quantized.
    """

    @functools.cache
    def rank(pattern: Choice) -> tuple[int, list[str]]:
        return sum(savings[role] for role in pattern), sorted(pattern)

    def saved(patterns: Sequence[Choice]) -> int:
        best = (max(rank(p)[0] for p in patterns if p <= roles) for roles in wanted)
        return sum(size * count for size, count in zip(best, wanted.values(), strict=True))

    common = frozenset.intersection(*wanted)
    shared = {a & b for a, b in itertools.combinations_with_replacement(wanted, 2)} - {common}
    promising = sorted(shared, key=lambda p: (saved([common, p]), rank(p)))[-_CANDIDATE_PATTERNS:]
    sets = itertools.combinations(promising, min(len(promising), MAX_PATTERNS - 1))
    best = max(sets, key=lambda patterns: saved([common, *patterns]))
    return sorted([common, *best], key=rank, reverse=True)
