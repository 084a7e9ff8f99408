import itertools
import math
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from hotplate import Quantize
from hotplate.quantize.calibration import selection
from hotplate.quantize.calibration.measure import Measurement
from hotplate.quantize.formats import Scheme
from hotplate.quantize.layers import QuantizableLayer


def model(seed, blocks=12, roles=6):
    draw = random.Random(seed)
    layers = [
        QuantizableLayer(
            f"b{b}.r{r}",
            "conv" if r else "linear",
            f"b{b}",
            f"k{b % 2}",
            Scheme("int8", True),
            400 * (r + 1),
            100,
        )
        for b in range(blocks)
        for r in range(roles)
    ]
    measured = {
        x.name: Measurement(10 ** draw.uniform(-5, -2), draw.uniform(1, 999)) for x in layers
    }
    return layers, measured


def patterns(layers, chosen):
    blocks = itertools.groupby(layers, lambda layer: (layer.block_kind, layer.block))
    return {(kind, tuple(x.name in chosen for x in own)) for (kind, _), own in blocks}


@settings(max_examples=25)
@given(st.integers(), st.floats(0.5, 4))
def test_levels_meet_their_bounds_and_error_never_rises(seed, understatement):
    layers, measured = model(seed)

    def error_of(names):  # the estimate is off, and not by the same factor for every choice
        luck = random.Random(str(sorted(names))).uniform(0.7, 1.3)
        return luck * understatement * math.hypot(*(measured[name].error for name in names))

    errors = []
    for level in range(8):
        wanted = Quantize(quality_level=level)
        ranked = selection.eligible(layers, measured, wanted)
        chosen, error = selection.choose(
            layers, ranked, measured, wanted, error_of, {}, lambda _: []
        )[level]
        assert error == error_of(chosen) <= selection.error_bound(wanted.format, level)
        assert level or len(chosen) == len(layers)
        assert len(patterns(layers, chosen)) <= 2 * selection.MAX_PATTERNS
        errors.append(error)
    assert errors == sorted(errors, reverse=True)


def test_thresholds_mean_what_they_mean_in_onediff():
    layers, measured = model(0)
    wanted = Quantize(
        conv_mae_threshold=0.006,
        linear_mae_threshold=0.07,
        conv_compute_density_threshold=500,
        linear_compute_density_threshold=300,
    )
    maes = selection.scaled_errors(measured)
    assert (min(maes.values()), max(maes.values()), wanted.level) == (0, 1, 0)
    limits = {"conv": (0.006, 500), "linear": (0.07, 300)}
    expected = {
        x.name
        for x in layers
        if maes[x.name] <= limits[x.kind][0] and measured[x.name].density >= limits[x.kind][1]
    }
    assert {x.name for x in selection.eligible(layers, measured, wanted)} == expected != set()


@given(st.sets(st.sampled_from([layer.name for layer in model(0)[0]])))
def test_patterns_only_ever_drop_layers(wanted):
    layers, _ = model(0)
    chosen = selection.within_patterns(layers, frozenset(wanted))
    assert chosen <= wanted
    assert selection.within_patterns(layers, chosen) == chosen


def test_a_few_sensitive_layers_cost_few_others():
    layers, _ = model(0, blocks=60)
    wanted = frozenset(x.name for x in layers) - {"b0.r1", "b2.r2", "b4.r1", "b6.r0"}
    assert len(wanted - selection.within_patterns(layers, wanted)) <= 5  # of 356
