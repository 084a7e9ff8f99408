"""Kernels and autotuning on a CUDA device. Run with `pytest -m gpu`."""

import numpy as np
import pytest
import tiny
import torch
from helpers import distance
from kernel_cases import CASES, FLOAT8, Maker, assert_same

import hotplate
from hotplate.programs import block, program_cache
from hotplate.programs.kernels import activation, epilogue, group_norm, heads, norm
from hotplate.programs.kernels.operands import MatmulOutput
from hotplate.quantize import formats

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("case", "codes"), CASES)
@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (3, 1237)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_kernel_equals_its_reference(case, codes, batch, tokens, dtype):
    if codes == FLOAT8 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8")
    kernel, reference, arguments = case(Maker(batch, tokens, dtype, "cuda"), codes)
    assert_same(kernel(*arguments), reference(*arguments))


def large_cases(make):
    """For each kernel: itself, its reference, and its arguments given (batch, tokens, 256)."""
    dtype, layer = make.dtype, epilogue.LinearWeights(make(256, 256) / 16, make(256))
    residual = lambda x: norm.Residual(MatmulOutput(x), None, dtype)  # noqa: E731
    return {
        "norm": (
            norm.normalize,
            norm.reference,
            lambda x: (x, residual(x), norm.Norm(True, 1e-6), dtype, None),
        ),
        "heads": (
            heads.join_heads,
            heads.reference,
            lambda x: ([heads.Part(MatmulOutput(x), "head", 1e-6)], 2, dtype),
        ),
        "activation": (
            activation.activate,
            activation.reference,
            lambda x: (activation.Activation("gelu", MatmulOutput(x)), dtype),
        ),
        "epilogue": (
            epilogue.project,
            epilogue.reference,
            lambda x: (x, "gelu", layer, None, None),
        ),
        "group norm": (
            group_norm.normalize_groups,
            group_norm.reference,
            lambda x: (x.mT, group_norm.GroupNorm(32, 1e-6), dtype),
        ),
    }


@pytest.mark.parametrize("name", ["norm", "heads", "activation", "epilogue", "group norm"])
def test_beyond_two_to_the_31_elements(name):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 15 << 30:
        pytest.skip("needs 15 GiB")
    make = Maker(130, 65_537, torch.bfloat16, "cuda")
    kernel, reference, arguments = large_cases(make)[name]
    x = make(130, 65_537, 256)
    assert x[:-1].numel() > 2**31
    result = kernel(*arguments(x))
    for entry in (slice(0, 1), slice(129, 130)):
        expected = reference(*arguments(x[entry]))
        if name == "norm":
            assert_same((result[0][entry], result[1][entry], None), expected)
        else:
            assert_same(result[entry], expected)


@pytest.mark.parametrize(
    ("family", "eight_bits"), [*((f, False) for f in tiny.FAMILIES), ("flux", True), ("sdxl", True)]
)
def test_rewrites_build_and_agree_and_lose_on_speed_alone(monkeypatch, caches, family, eight_bits):
    # In the shared cache these winners would reach the tests of the plain programs.
    monkeypatch.setenv("HOTPLATE_CACHE", f"{caches['native']}-max")
    runners, run = set(), block.BlockRunner.run
    monkeypatch.setattr(
        block.BlockRunner, "run", lambda self, *a: runners.add(self) or run(self, *a)
    )
    format = "fp8" if formats.has_fast_matmul("fp8", torch.device("cuda")) else "int8"
    wanted = hotplate.Quantize(format, quality_level=0) if eight_bits else None

    def generate(**options):
        program_cache.program_cache_for.cache_clear()
        pipe = tiny.pipeline(family, dtype=torch.bfloat16)
        return tiny.generate(hotplate.accelerate(pipe, quantize=wanted, **options), ["a", "b c"])

    image = generate(compile="max")
    exact = tiny.generate(tiny.pipeline(family).to("cuda"), ["a", "b c"])
    results = [runner.rewrites for runner in runners if runner.rewrites]
    assert any("fused norms" in (*result.kept, *result.lost) for result in results)
    reasons = {reason for result in results for reason in result.lost.values()}
    assert [reason for reason in reasons if "not faster" not in reason] == []
    assert distance(image, exact) <= 1.5 * distance(generate(compile=False), exact)
    assert np.array_equal(generate(), image)  # the default uses the winners in the cache
