"""Every family gives plain diffusers' image, from a bounded set of programs."""

import diffusers
import numpy as np
import pytest
import tiny
import torch
from helpers import DDPM, FLOAT32_TOLERANCE, assert_same_image, distance, pipelines

import hotplate

LATER_CALLS = [
    {"prompt": ["a", "a much longer prompt", "fox"], "height": 80, "width": 112},
    {"prompt": "x" * 23, "height": 32, "width": 32},
    {"prompt": ["a"] * 17, "height": 32, "width": 48, "steps": 1},
]


def check_family(family):
    plain, pipe = pipelines(family)
    first = tiny.generate(pipe)
    assert_same_image(plain, pipe, prompt=["a fox", "a fox"])
    built = hotplate.report(pipe).programs_built
    for call in LATER_CALLS:
        assert_same_image(plain, pipe, **call)
    assert np.array_equal(tiny.generate(pipe), first)

    report = hotplate.report(pipe)
    assert report.programs_built == built
    assert report.eager_blocks == {}
    for name, model in pipe.components.items():
        if isinstance(model, torch.nn.Module):
            assert hotplate.report(model).compiled_blocks > 0, name

    other_plain, other = pipelines(family, seed=1)
    assert distance(assert_same_image(other_plain, other), first) > 0.01
    assert hotplate.report(other).programs_built == 0


@pytest.mark.quick("sd15", "flux")
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_traced_graphs(family):
    check_family(family)


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_native_programs(family):
    check_family(family)


@pytest.mark.slow
def test_odd_latent_sizes_build_nothing():
    plain, pipe = pipelines("sd15")
    tiny.generate(pipe)
    built = hotplate.report(pipe).programs_built
    for height, width in [(136, 152), (8, 8), (128, 128)]:
        assert_same_image(plain, pipe, height=height, width=width, steps=1)
    assert hotplate.report(pipe).programs_built == built


@pytest.mark.slow
def test_prompt_lengths_build_nothing():
    plain, pipe = pipelines("qwen")
    tiny.generate(pipe, steps=1)
    built = hotplate.report(pipe).programs_built
    for length in range(1, 13):
        assert_same_image(plain, pipe, prompt="x" * length, steps=2)
    assert hotplate.report(pipe).programs_built == built


@pytest.mark.slow
def test_longer_videos():
    plain, pipe = pipelines("wan")
    for frames in (1, 13):
        assert_same_image(plain, pipe, num_frames=frames, height=32, width=32, steps=1)
    assert hotplate.report(pipe).eager_blocks == {}


def check_16_bits(family, dtype):
    exact = tiny.generate(tiny.pipeline(family))
    plain = tiny.generate(tiny.pipeline(family, dtype=dtype))
    pipe = hotplate.accelerate(tiny.pipeline(family, dtype=dtype))
    image = tiny.generate(pipe)
    assert distance(image, exact) <= 1.5 * distance(plain, exact)
    assert np.array_equal(tiny.generate(pipe), image)
    assert hotplate.report(pipe).eager_blocks == {}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["sdxl", "sd3", "wan"])
def test_16_bits_traced(family, dtype):
    check_16_bits(family, dtype)


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_native(dtype):
    check_16_bits("flux", dtype)


@pytest.mark.slow
@pytest.mark.native
def test_trained_model():
    def generate(pipe, batch):
        generator = torch.Generator().manual_seed(0)
        return pipe(batch, generator=generator, num_inference_steps=10, output_type="np").images

    plain = diffusers.DDPMPipeline.from_pretrained(DDPM)
    pipe = hotplate.accelerate(diffusers.DDPMPipeline.from_pretrained(DDPM))
    for batch in (1, 3):
        assert distance(generate(pipe, batch), generate(plain, batch)) < FLOAT32_TOLERANCE
    report = hotplate.report(pipe)
    assert (report.compiled_blocks, report.eager_blocks) == (28, {})


def test_unlisted_diffusers_family():
    def model():
        torch.manual_seed(0)
        sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 2}
        return diffusers.PixArtTransformer2DModel(
            sample_size=8, cross_attention_dim=16, caption_channels=8, **sizes
        ).eval()

    plain, fast = model(), hotplate.accelerate(model())
    for side in (8, 12):
        inputs = torch.randn(2, 4, side, side), torch.randn(2, 7, 8), torch.tensor([3, 4])
        conditions = {"added_cond_kwargs": {"resolution": None, "aspect_ratio": None}}
        with torch.no_grad():
            expected, output = (m(*inputs, **conditions).sample for m in (plain, fast))
        torch.testing.assert_close(output, expected)
    assert (hotplate.report(fast).compiled_blocks, hotplate.report(fast).eager_blocks) == (2, {})


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_without_compiling_the_image_is_bit_identical(family):
    plain, pipe = pipelines(family, compile=False)
    assert np.array_equal(tiny.generate(pipe), tiny.generate(plain))
    report = hotplate.report(pipe)
    assert (report.programs_built, set(report.eager_blocks.values())) == (0, {"compile=False"})
