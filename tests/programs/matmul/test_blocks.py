"""Blocks whose linear layers are rewritten, and 16-bit ones that compute in float32."""

import copy

import pytest
import torch
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from helpers import Layer, Stack, model_pair, rows
from torch import nn

import hotplate
from hotplate.programs import builder
from hotplate.programs.matmul import algorithms, choices
from hotplate.programs.matmul.linear import linear
from hotplate.programs.rewrites.cpu import linears
from hotplate.quantize.formats import int8

pytestmark = pytest.mark.usefixtures("measured")


@pytest.fixture
def graphs(monkeypatch, tmp_path):
    """The graphs that are traced, in a cache that no program of other speeds has reached."""
    found, trace = [], builder.trace

    def noted(*args):
        found.append((traced := trace(*args)).job.graph().graph)
        return traced

    monkeypatch.setattr(builder, "trace", noted)
    monkeypatch.setenv("HOTPLATE_CACHE", str(tmp_path))
    return found


@pytest.fixture
def multiplied(monkeypatch):
    """The algorithm of each strip."""
    seen = []
    for kind in algorithms.Matmul.__subclasses__():

        def noted(self, *args, multiply=kind.multiply):
            seen.append(type(self))
            return multiply(self, *args)

        monkeypatch.setattr(kind, "multiply", noted)
    return seen


def transformer(width):
    return BasicTransformerBlock(width, 2, width // 2)


def error(result, expected):
    return float((result.double() - expected.double()).norm() / expected.double().norm())


@pytest.mark.parametrize(
    "how", ["interpreted", pytest.param("native", marks=[pytest.mark.native, pytest.mark.slow])]
)
def test_a_wide_block_at_any_size_and_after_an_edit(how, graphs, multiplied, monkeypatch):
    monkeypatch.setattr(choices, "_NARROWEST_FOR_STRASSEN", 128)
    monkeypatch.setattr(linears, "_FEWEST_ELEMENTS", 0)
    plain, model = model_pair(Stack(transformer, depth=2, width=128))
    for shape, kinds in [
        ((1, 256), {algorithms.StrassenMatmul}),
        ((2, 257), {algorithms.StrassenMatmul}),
        ((3, 20), {algorithms.DirectMatmul}),
        ((1, 1), set()),
    ]:
        x = rows(*shape, 128)
        multiplied.clear()
        assert error(model(x), plain(x)) < 2e-6
        assert set(multiplied) == kinds
    x = rows(1, 256, 128)
    for each in (plain, model):
        each.layers[1].ff.net[2].weight.mul_(-2)
    assert error(model(x), plain(x)) < 2e-6
    (graph,) = graphs
    gated = [node.args[-1] for node in graph.find_nodes(op="call_function", target=linear)]
    assert gated == [False] * 4 + [True, False]
    assert hotplate.report(model).eager_blocks == {}


class Resampling(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.resnet = ResnetBlock2D(in_channels=width, temb_channels=None, groups=4)
        self.up = Upsample2D(width, use_conv=True)

    def forward(self, x):
        return self.up(self.resnet(x, None))[..., ::2, ::2]


@pytest.mark.quick("transformer-bf16", "resnet-fp16")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("kind", ["transformer", "resnet"])
def test_slow_16_bit_blocks_compute_in_float32_and_say_so(kind, dtype, graphs):
    is_resnet = kind == "resnet"
    model = Stack(Resampling if is_resnet else transformer, 1, 64 if is_resnet else 128).to(dtype)
    model.first = nn.Identity()
    exact = copy.deepcopy(model).double()
    hotplate.accelerate(model)
    for shape in [(2, 64, 8, 6), (1, 64, 12, 12)] if is_resnet else [(2, 30, 128), (1, 3, 128)]:
        x = rows(*shape).to(dtype)
        result = model(x)
        assert result.dtype == dtype
        # Only the result is rounded.
        assert error(result, exact(x.double()).to(dtype)) < torch.finfo(dtype).eps / 10
    report = hotplate.report(model)
    assert report.eager_blocks == {}
    assert any("its programs compute in float32" in note for note in report.notes)
    assert {weight.dtype for weight in model.parameters()} == {dtype}


def test_a_fast_16_bit_format_is_left_alone(measured, graphs):
    measured["bfloat16"] = 8
    model = hotplate.accelerate(Stack(depth=1, width=128).bfloat16())
    model(rows(2, 5, 128).bfloat16())
    assert "float32" not in str(graphs[0]) and hotplate.report(model).notes == []


def test_an_uncompiled_model_is_told_of_its_slow_format():
    model = hotplate.accelerate(Stack(depth=1).bfloat16(), compile=False)
    (note,) = hotplate.report(model).notes
    assert "more slowly than float32; load it in float32" in note


class ReadingBits(Layer):
    def forward(self, x):
        return super().forward(x) * (x.view(torch.int16) < 0)


def test_a_block_that_reads_a_floats_bits_keeps_its_format(graphs):
    plain, model = model_pair(Stack(ReadingBits, depth=1, width=128).bfloat16())
    x = rows(2, 5, 128).bfloat16()
    assert torch.equal(model(x), plain(x))
    assert hotplate.report(model).eager_blocks == {}


@pytest.mark.quick("True-1.7")
@pytest.mark.parametrize("speed", [1.7, 1.0])
@pytest.mark.parametrize("compile", [True, False])
def test_int8_without_vnni(compile, speed, measured, multiplied, monkeypatch, tmp_path):
    measured["int8"] = speed
    monkeypatch.setattr(int8, "has_int8_instructions", lambda: False)
    monkeypatch.setattr(int8, "_FEWEST_FOR_7_BITS", 0)
    settings = hotplate.Quantize(quality_level=0, cache_dir=tmp_path)
    plain, model = model_pair(Stack(depth=1, width=128), quantize=settings, compile=compile)
    for x in (rows(2, 40, 128), rows(1, 2, 128)):
        assert 1e-3 < error(model(x), plain(x)) < 0.01
    report = hotplate.report(model)
    assert report.compiled_blocks == compile
    is_noted = any("may take longer than float" in note for note in report.notes)
    assert (algorithms.IntegerMatmul in multiplied) == (speed > 1) == (not is_noted)
