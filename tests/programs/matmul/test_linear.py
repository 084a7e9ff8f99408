"""`hotplate::linear` in every form of its weight, against float64."""

import pytest
import torch
import torch.nn.functional as F
from helpers import rows
from hypothesis import given, settings
from hypothesis import strategies as st

from hotplate.programs import allocation
from hotplate.programs.matmul import algorithms
from hotplate.programs.matmul import linear as module
from hotplate.programs.matmul.linear import forms, linear


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    """Small matrices then have several groups, strips and tiles."""
    limits = {"_STRIP_BYTES": 40_000, "_FEWEST_STRIP_ROWS": 4}
    limits |= {"_TILE_BYTES": 60_000, "_WIDENED_TILE_BYTES": 30_000}
    limits |= {"_ROWS_TO_PACK": 6, "_ROWS_FOR_STRASSEN": 9, "_ROWS_TO_TRANSFORM": 60}
    for name, limit in limits.items():
        monkeypatch.setattr(module, name, limit)
    monkeypatch.setattr(allocation, "_LARGE_BYTES", 30_000)
    monkeypatch.setattr(algorithms, "_MOST_CHANNELS", 48)
    algorithms._groups.cache_clear()
    yield
    algorithms._groups.cache_clear()


def in_each_form(x, weight, bias, strassen=False, gated=False):
    """Return the results with the weight and with each form. An optional one changes nothing."""
    rest = bias, len(weight), strassen, gated
    results = [linear(x, weight, *rest)]
    for form in forms(weight.dtype, len(weight), x.shape, strassen):
        results.append(linear(x, form.of(weight), *rest))
        assert not form.is_optional or torch.allclose(results[-1], results[0], 0, 0, equal_nan=True)
    return results


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_shape(dtype):
    widths = st.sampled_from([32, 50, 96, 192, 224])

    @settings(max_examples=40)
    @given(st.integers(1, 3), st.integers(1, 70), widths, widths, st.booleans(), st.booleans())
    def check(batch, tokens, inputs, outputs, has_bias, gated):
        x, weight = rows(batch, tokens, inputs), rows(outputs, inputs, seed=1).to(dtype)
        bias = rows(outputs) if has_bias else None
        expected = F.linear(x.double(), weight.double(), bias.double() if has_bias else None)
        if gated:
            expected = expected[..., : outputs // 2] * F.gelu(expected[..., outputs // 2 :])
        can_split = algorithms.StrassenMatmul.can_split(outputs, inputs)
        for strassen in {False, can_split}:
            for result in in_each_form(x, weight, bias, strassen, gated):
                assert result.shape == expected.shape and result.is_contiguous()
                assert (result - expected).norm() < 2e-6 * expected.norm()

    check()


@pytest.mark.parametrize("tokens", [32, 33])
def test_a_sample_is_safe_from_the_rest_of_its_batch(tokens):
    x, weight = rows(3, tokens, 64), rows(64, 64)
    assert forms(weight.dtype, 64, x.shape, True)[0].nbytes == 1.75 * weight.nbytes
    x[0], x[2] = torch.nan, 1e20
    for result in in_each_form(x, weight, None, strassen=True):
        torch.testing.assert_close(result[1], F.linear(x[1], weight), atol=1e-4, rtol=0)


@pytest.mark.parametrize("tokens", [2, 70])
def test_integer_sums_are_exact_at_the_largest_codes(tokens):
    x = (127 * rows(1, tokens, 512).abs()).clamp(max=127).to(torch.int8)
    weight = (127 * rows(224, 512, seed=1)).clamp(-127, 127).to(torch.int8)
    x[0, 0], weight[0], weight[1] = 127, 127, -127
    for result in in_each_form(x, weight, None):
        assert torch.equal(result.double(), x.double() @ weight.double().T)


def test_autocast_and_another_default_dtype_change_nothing():
    x, weight = rows(1, 41, 96), rows(64, 96)
    expected = in_each_form(x, weight, None, strassen=True)
    algorithms._bags.cache_clear()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            assert all(map(torch.equal, in_each_form(x, weight, None, strassen=True), expected))
    finally:
        torch.set_default_dtype(torch.float32)
