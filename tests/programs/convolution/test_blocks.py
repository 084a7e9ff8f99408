"""Real blocks through the rewrites that give them Winograd's convolution."""

import pytest
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKL, AutoencoderKLWan
from diffusers.models.resnet import ResnetBlock2D
from helpers import model_pair, rows
from torch import nn

import hotplate
from hotplate.programs.block import BlockRunner
from hotplate.programs.convolution import winograd
from hotplate.programs.convolution.direct import has_onednn
from hotplate.programs.convolution.operator import convolve
from hotplate.programs.convolution.tiles import TILES
from hotplate.programs.inputs import InputPlan
from hotplate.programs.trace import trace
from hotplate.torch_private import tensors as private

pytestmark = pytest.mark.skipif(not has_onednn(torch.float32), reason="needs oneDNN on x86")
BOUND = 2e-5  # of the output's norm


@pytest.fixture
def tiles(monkeypatch):
    """The tile of each convolution that ran by Winograd's algorithm."""
    used, convolve = [], winograd.convolve
    monkeypatch.setattr(winograd, "convolve", lambda *a: used.append(str(a[3])) or convolve(*a))
    return used


def assert_close(result, expected):
    assert result.shape == expected.shape
    assert (result - expected).norm() < BOUND * expected.norm()


def operations_of(block, *tensors):
    """Check the block's rewritten graph against the block. Return what the graph computes."""
    runner = BlockRunner(block.eval().requires_grad_(False), torch.device("cpu"), True)
    runner.state(lambda hook: True)
    key, given, leaves = runner.describe(runner._tables, tensors, {}, ())
    traced = trace(block, runner.call(key))
    graph, plan = traced.job.graph(), InputPlan(traced.interface, runner.call(key))
    assert_close(graph(*plan.inputs(plan.weights(leaves, None), given))[0], block(*tensors))
    return [getattr(node.target, "__name__", "").partition(".")[0] for node in graph.graph.nodes]


def test_all_of_a_resnet_is_fused_into_its_convolutions():
    block = ResnetBlock2D(in_channels=32, out_channels=64, temb_channels=8)
    found = operations_of(block, rows(2, 32, 9, 7), rows(2, 8))
    assert not any("pointwise" in name and "linear" not in name for name in found)
    assert [found.count(name) for name in ("convolve", "add", "addcmul", "silu")] == [2, 0, 0, 1]


class Varied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.norm, self.conv, self.function = nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3, 1, 1), function

    def forward(self, x, y):
        return self.function(self.conv, self.norm, x, y)


def written_in_between(conv, norm, x, y):
    x = x * 2
    convolved = conv(F.silu(x))
    return convolved + x.mul_(3)


def doubled_and_then_written(conv, norm, x, y):
    doubled = F.interpolate(x, scale_factor=2.0, mode="nearest")
    doubled[:, :2] += 1
    return conv(doubled)


@pytest.mark.quick("itself", "written", "doubled")
@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda conv, norm, x, y: (h := conv(x)) + h, id="itself"),
        pytest.param(written_in_between, id="written"),
        pytest.param(doubled_and_then_written, id="doubled"),
        pytest.param(lambda conv, norm, x, y: conv(x) + x + y + x, id="three sums"),
        pytest.param(lambda conv, norm, x, y: torch.add(conv(x), x, alpha=2), id="alpha"),
        pytest.param(lambda conv, norm, x, y: conv(x) + y[:1] + y[:, :1], id="broadcast"),
        pytest.param(lambda conv, norm, x, y: conv(h := F.silu(norm(x))) * h, id="shared"),
        pytest.param(lambda conv, norm, x, y: conv(norm(x) * y) + norm(x), id="modulated"),
        pytest.param(lambda conv, norm, x, y: conv(conv(norm(x))), id="twice"),
    ],
)
def test_what_only_looks_like_a_resnet(function):
    assert "convolve" in operations_of(Varied(function), rows(2, 8, 5, 6), rows(2, 8, 1, 1))


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([ResnetBlock2D(in_channels=64, temb_channels=None)])

    def forward(self, x):
        return self.layers[0](x, None)


@pytest.fixture
def amx(monkeypatch):
    """Pretend to have a processor that heeds the settings, which are returned."""
    monkeypatch.setattr(private, "_HAS_AMX", True)
    settings = torch.backends.mkldnn
    before = settings.matmul.fp32_precision, settings.conv.fp32_precision
    yield settings
    settings.matmul.fp32_precision, settings.conv.fp32_precision = before


def test_transforms_do_not_magnify_a_lower_precision_of_float32(monkeypatch, tiles, amx):
    """With AMX, `torch.set_float32_matmul_precision("medium")` has `torch.mm` use bfloat16."""

    def rounding_mm(*factors, mm=torch.mm, **named):
        return mm(
            *(x.bfloat16().float() if x.dtype == torch.float32 else x for x in factors), **named
        )

    amx.matmul.fp32_precision = "bf16"
    weight, tile = rows(64, 64, 3, 3), TILES[1]
    x = rows(2, 64, 48, 48).contiguous(memory_format=torch.channels_last)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "mm", rounding_mm)
        form = winograd.transformed(weight, tile, 1, 128)
    result = convolve(x, form, None, 64, 1, False, chooses_form=False)
    assert_close(result, F.conv2d(x, weight, padding=1))

    _, model = model_pair(Wide().eval().requires_grad_(False))
    for precision, is_winograd in [("ieee", True), ("bf16", False), ("ieee", True)]:
        amx.conv.fp32_precision = precision
        tiles.clear()
        model(x)
        assert bool(tiles) == is_winograd
    assert hotplate.report(model).eager_blocks == {}


@pytest.mark.slow
def test_a_vae_follows_sizes_and_edits(tiles):
    torch.manual_seed(0)
    blocks = {
        "up_block_types": ["UpDecoderBlock2D"] * 2,
        "down_block_types": ["DownEncoderBlock2D"] * 2,
    }
    plain, vae = model_pair(
        AutoencoderKL(block_out_channels=(64, 128), **blocks).requires_grad_(False)
    )
    for size in [(1, 4, 24, 24), (3, 4, 13, 17), (1, 4, 4, 4), (2, 4, 16, 16)]:
        assert_close(vae.decode(rows(*size))[0], plain.decode(rows(*size))[0])
        for each in (plain, vae):
            each.decoder.mid_block.resnets[0].conv1.weight.data[::2] *= -1
    assert set(tiles) == {"4x4", "6x6", "doubled-6x6"}
    assert hotplate.report(vae).eager_blocks == {}


@pytest.mark.slow
def test_a_video_vae(tiles):
    torch.manual_seed(0)
    config = {
        "base_dim": 64,
        "dim_mult": [1, 2],
        "num_res_blocks": 1,
        "temperal_downsample": [True],
    }
    plain, vae = model_pair(AutoencoderKLWan(**config).eval().requires_grad_(False))
    latents = rows(1, 16, 3, 26, 30)
    assert_close(vae.decode(latents)[0], plain.decode(latents)[0])
    assert {"6x6", "doubled-6x6"} <= set(tiles)


@pytest.mark.slow
@pytest.mark.native
def test_the_trained_vae(tiles):
    plain, vae = model_pair(
        AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse").requires_grad_(False)
    )
    for latents in (4 * rows(1, 4, 16, 16), rows(2, 4, 7, 11)):
        assert_close(image := vae.decode(latents)[0], plain.decode(latents)[0])
    assert_close(vae.encode(image)[0].mean, plain.encode(image)[0].mean)
    assert set(tiles) == {"4x4", "6x6", "doubled-6x6"}
