"""Quantized weights and products, against float arithmetic on the same numbers."""

import pytest
import torch
import torch.nn.functional as F
from helpers import rows
from hypothesis import given, settings
from hypothesis import strategies as st

from hotplate.quantize import formats
from hotplate.quantize.formats import Scheme
from hotplate.quantize.tensor import QuantizedWeight

# Each with about twice the relative error that its rounding gives on normal numbers.
SCHEMES = {
    Scheme("int8", True): 0.02,
    Scheme("int8", True, reduce_range=True): 0.03,
    Scheme("int8", False): 0.015,
    Scheme("fp8", True): 0.07,
    Scheme("fp8", False): 0.05,
    Scheme("int4", False): 0.16,
}
schemes = pytest.mark.parametrize("scheme", SCHEMES, ids=str)


def relative_error(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    return float((result.float() - expected.float()).norm() / expected.float().norm())


@schemes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_linear(scheme, dtype):
    x, weight, bias = (rows(*shape).to(dtype) for shape in ((2, 5, 80), (48, 80), (48,)))
    result = F.linear(x, QuantizedWeight.of(weight, scheme), bias)
    assert 1e-3 < relative_error(result, F.linear(x, weight, bias)) < SCHEMES[scheme]


@schemes
def test_convolutions_of_any_geometry(scheme):
    pairs = lambda low, high: st.tuples(st.integers(low, high), st.integers(low, high))  # noqa: E731

    @settings(max_examples=25)
    @given(pairs(1, 3), pairs(1, 2), pairs(0, 2), pairs(1, 2), pairs(5, 9))
    def check(kernel, stride, padding, dilation, size):
        x, weight = rows(2, 16, *size), rows(32, 16, *kernel, seed=1)
        arguments = rows(32), stride, padding, dilation
        result = F.conv2d(x, QuantizedWeight.of(weight, scheme), *arguments)
        assert relative_error(result, F.conv2d(x, weight, *arguments)) < SCHEMES[scheme]

    check()


@schemes
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_zeros_and_huge_values_stay_finite(scheme, dtype):
    x, weight = rows(4, 64), rows(16, 64) / 64
    x[0], x[1], weight[3] = 0, x[1] / x[1].abs().max() * 60_000, 0
    x, weight = x.to(dtype), weight.to(dtype)
    result, expected = F.linear(x, QuantizedWeight.of(weight, scheme)), F.linear(x, weight)
    assert result.isfinite().all() and not result[0].any() and not result[:, 3].any()
    for row in (1, 2):
        assert relative_error(result[row], expected[row]) < 2 * SCHEMES[scheme]


def test_an_image_does_not_depend_on_its_batch():
    x, weight = rows(2, 16, 6, 6), QuantizedWeight.of(rows(16, 16, 3, 3), Scheme("int8", True))
    x[1] *= 100
    assert torch.equal(F.conv2d(x, weight)[:1], F.conv2d(x[:1], weight))


@pytest.mark.parametrize(("format", "bits"), [("int8", 8.1), ("fp8", 8.1), ("int4", 4.6)])
def test_size(format, bits):
    weight = QuantizedWeight.of(rows(64, 1024).bfloat16(), Scheme(format, False))
    assert 8 * (weight.codes.nbytes + weight.scale.nbytes + weight.offset.nbytes) < bits * 64 * 1024


def test_other_operations_see_float_values():
    weight = rows(16, 8, 3, 3)
    quantized = QuantizedWeight.of(weight, Scheme("int8", True))
    assert relative_error(quantized * 1, weight) < 0.015


@pytest.mark.parametrize(
    ("capability", "fp8", "int8"), [((7, 5), 0, 0), ((8, 0), 0, 1), ((8, 9), 1, 1), ((9, 0), 1, 0)]
)
def test_what_each_gpu_computes_in_8_bits(monkeypatch, capability, fp8, int8):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)

    def products(*shape):
        found = (
            formats.scheme_for(f, torch.device("cuda"), torch.Size(shape)) for f in ("fp8", "int8")
        )
        return [scheme.matmul for scheme in found]

    assert products(64, 64) == products(64, 64, 1, 1) == products(1280, 64, 3, 3) == [fp8, int8]
    assert products(64, 60) == products(320, 320, 3, 3) == [False, False]
