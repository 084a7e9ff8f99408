"""`hotplate::convolve` and the group norm's factors, against torch's own layers in float64."""

import itertools
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import rows
from hypothesis import given, settings
from hypothesis import strategies as st

from hotplate.programs.convolution import algorithms, group_norm, strips, winograd
from hotplate.programs.convolution.direct import has_onednn
from hotplate.programs.convolution.kernels import INPUT_KERNELS, OUTPUT_KERNELS
from hotplate.programs.convolution.operator import convolve
from hotplate.programs.convolution.strips import Geometry
from hotplate.programs.convolution.tiles import TILES
from hotplate.programs.convolution.transforms import TANH_LIMIT, _silu_of_twice
from hotplate.programs.program import BuildStats
from hotplate.programs.program_cache import program_cache_for

pytestmark = pytest.mark.skipif(not has_onednn(torch.float32), reason="needs oneDNN on x86")
BOUND = 2e-5  # of the output's norm


def error(result, exact):
    assert result.shape == exact.shape
    return float((result - exact).norm() / exact.norm())


def by_winograd(tile, x, weight, bias, padding, *rest):
    form = winograd.transformed(weight, tile, weight.shape[2] if x.ndim == 5 else 1, 4)
    result = convolve(x, form, bias, len(weight), padding, tile.doubles, *rest, chooses_form=False)
    assert result.movedim(1, -1).is_contiguous()
    return result


@settings(max_examples=60)
@given(
    st.sampled_from(TILES),
    st.tuples(st.integers(1, 5), st.integers(1, 27), st.integers(1, 27)),
    st.lists(st.booleans(), min_size=6, max_size=6),
    st.sampled_from([1, 5, 128]),
)
def test_every_size_strip_and_fusion(tile, size, flags, strip_tiles):
    (batch, *sides), (pads, normalizes, activates, *adds) = size, flags
    padding = int(pads or tile.doubles or min(sides) < 3)
    x, weight, bias = 3 * rows(batch, 32, *sides), rows(16, 32, 3, 3, seed=1) / 17, rows(16, seed=2)
    scale, shift = rows(2, batch, 1, 1, 32) if normalizes and not tile.doubles else (None, None)
    activates &= not tile.doubles

    exact = x.double() if scale is None else x.double() * scale.movedim(3, 1) + shift.movedim(3, 1)
    exact = F.silu(exact) if activates else exact
    exact = F.interpolate(exact, scale_factor=2) if tile.doubles else exact
    exact = F.conv2d(exact, weight.double(), padding=padding)
    terms = bias, rows(batch, 16, 1, 1, seed=3), rows(*exact.shape, seed=4)
    bias, *others = terms = [term if add else None for term, add in zip(terms, adds, strict=True)]
    exact += sum(
        each[:, None, None] if each.ndim == 1 else each for each in terms if each is not None
    )

    fused = scale, shift, activates, *others
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(strips, "_MOST_TILES", strip_tiles)
        patch.setattr(strips, "_MOST_TILES_PER_THREAD", 0)
        assert error(by_winograd(tile, x, weight, bias, padding, *fused), exact) < BOUND
    assert error(convolve(x, weight, bias, 16, padding, tile.doubles, *fused), exact) < BOUND


@pytest.mark.parametrize("tile", [tile for tile in TILES if not tile.doubles], ids=str)
@pytest.mark.parametrize(("frames", "taps", "padding"), [(3, 3, 0), (6, 3, 1), (2, 1, 1)])
def test_videos(monkeypatch, tile, frames, taps, padding):
    monkeypatch.setattr(strips, "_MOST_TILES", 20)
    x, weight, bias = rows(2, 16, frames, 21, 15), rows(32, 16, taps, 3, 3, seed=1), rows(32)
    exact = F.conv3d(x.double(), weight.double(), bias.double(), padding=(0, padding, padding))
    assert error(by_winograd(tile, x, weight, bias, padding), exact) < BOUND
    assert error(convolve(x, weight, bias, 32, padding, False), exact) < BOUND


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_the_widest_layers(tile):
    x, weight = F.silu(rows(1, 2560, 6, 6)), rows(16, 2560, 3, 3, seed=1)
    weight = weight.contiguous(memory_format=torch.channels_last)
    exact = F.interpolate(x, scale_factor=2) if tile.doubles else x
    exact = F.conv2d(exact.double(), weight.double(), padding=1)
    assert error(by_winograd(tile, x, weight, None, 1), exact) < BOUND


def test_silu_holds_far_from_zero_and_hands_on_nan():
    x = torch.logspace(-6, 6, 16 * 8).view(1, 16, 8, 1) * torch.tensor([1.0, -1.0])
    half = x / 2
    limit = torch.tensor(TANH_LIMIT)
    assert ((_silu_of_twice(half, limit) - F.silu(x.double())).abs() <= 3e-7 * x.abs()).all()
    assert _silu_of_twice(torch.tensor(torch.nan), limit).isnan()


def first_form(channels, image, doubles=False, dtype=torch.float32):
    shapes = (channels, channels, 3, 3), dtype, (image[0], channels, *image[1:])
    form = algorithms.forms(*shapes, 1, doubles)[0]
    return str(form.arguments[0]) if form.make is winograd.transformed else "direct"


def test_the_shape_chooses_the_algorithm():
    assert first_form(128, (1, 256, 256)) == "6x6"
    assert first_form(512, (1, 32, 32)) == first_form(256, (4, 8, 8)) == "4x4"
    assert first_form(512, (1, 32, 32), doubles=True) == "doubled-6x6"
    assert first_form(256, (1, 4, 4)) == first_form(32, (1, 256, 256)) == "direct"
    assert first_form(1280, (1, 8, 8)) == "direct"  # a fifth faster, for 170 MiB more
    assert first_form(128, (1, 256, 256), dtype=torch.float64) == "direct"


@given(st.sampled_from(TILES), st.tuples(*[st.integers(1, 40)] * 2, st.integers(1, 2000)))
def test_strips_are_equal_and_cover_every_row(tile, size):
    geometry = Geometry(*size, 1, tile.doubles)
    found = strips.strips(geometry, tile, *strips.strip_size(geometry, tile, 128, False))
    assert len({(len(s.rows), s.input_tables[-1].shape) for s in found}) == 1
    covered = torch.cat([strip.rows.flatten() for strip in found]).unique()
    assert covered[covered >= 0].tolist() == list(range(size[0] * geometry.output_sides[0]))


@pytest.mark.parametrize("shape", [(1, 1, 1, 24), (3, 7, 11, 24), (2, 130, 24)])
@pytest.mark.parametrize("mean", [0, 1000])
def test_group_norm_factors(shape, mean):
    x, weight, bias = rows(*shape) + mean, rows(24, seed=1), rows(24, seed=2)
    scale, shift = group_norm.factors(x, weight, bias, 4, 1e-6)
    exact = F.group_norm(x.movedim(-1, 1).double(), 4, weight.double(), bias.double(), 1e-6)
    # A mean of 1000 deviations has cost the input itself three of its digits.
    assert error((x * scale + shift).movedim(-1, 1), exact) < 2e-7 * (1 + mean)


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.filterwarnings("error::hotplate.HotplateWarning")  # of a size that a guard shuts out
def test_native_kernels_hold_at_every_size():
    kernels = [*INPUT_KERNELS.values(), *OUTPUT_KERNELS.values(), *group_norm.KERNELS.values()]
    cache = program_cache_for(Path(os.environ["HOTPLATE_CACHE"]), torch.device("cpu"))
    assert cache.build_kernels(kernels, BuildStats()) == ""
    weight, sides = rows(16, 16, 3, 3), [*range(1, 14), 19, 97]
    for tile, batch, height, width in itertools.product(TILES, (1, 3), sides, sides):
        x = rows(batch, 16, height, width) + 3
        exact = F.interpolate(x, scale_factor=2) if tile.doubles else x
        exact = F.conv2d(exact, weight, padding=1)
        assert error(by_winograd(tile, x, weight, None, 1), exact) < BOUND
    for dtype, batch, height, groups in itertools.product(
        group_norm.KERNELS, (1, 3), (1, 257), (1, 4)
    ):
        x, ones = rows(batch, height, 3, 12).to(dtype), torch.ones(12)
        scale, shift = group_norm.factors(x, ones, ones, groups, 1e-5)
        exact = F.group_norm(x.movedim(-1, 1).float(), groups, ones, ones)
        assert error((x * scale + shift).movedim(-1, 1), exact) < BOUND
