"""A trained model, with real builds, on a picture."""

import copy

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKL
from helpers import distance
from PIL import Image, ImageDraw

import hotplate

pytestmark = [pytest.mark.slow, pytest.mark.native]


def picture():
    """A sun and a hill before a sky, from -1 to 1."""
    shade = Image.linear_gradient("L").resize((256, 192))
    canvas = Image.composite(*(Image.new("RGB", shade.size, c) for c in ("wheat", "navy")), shade)
    ImageDraw.Draw(canvas).ellipse((160, 24, 220, 84), "gold")
    ImageDraw.Draw(canvas).polygon([(0, 192), (90, 80), (220, 192)], "darkgreen")
    pixels = np.array(canvas.resize((96, 72)), np.float32) / 127.5 - 1
    return torch.from_numpy(pixels).permute(2, 0, 1).unsqueeze(0).contiguous()


@torch.no_grad()
def round_trip(vae):
    latents = vae.encode(picture().to(vae.dtype)).latent_dist.mode()
    return latents.float(), vae.decode(latents).sample.float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_it_encodes_and_decodes_fully_compiled_as_plain_diffusers_does(dtype):
    plain = AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse")
    exact = round_trip(plain)
    assert distance(exact[1], picture()) < 0.05  # it is the trained one
    vae = hotplate.accelerate(copy.deepcopy(plain.to(dtype)))
    # The second pass is the programs' alone, whatever the first does to check them.
    passes, expected = [round_trip(vae) for _ in range(2)], round_trip(plain)
    for results in passes:
        for ours, theirs, truth in zip(results, expected, exact, strict=True):
            if dtype == torch.float32:
                torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-3)
            else:  # two right results round differently, so both are measured against float32
                assert distance(ours, truth) <= 1.5 * distance(theirs, truth)
    report = hotplate.report(vae)
    assert report.eager_blocks == {} and not [note for note in report.notes if "eager" in note]
    assert report.compiled_blocks >= sum(name.endswith("conv2") for name, _ in vae.named_modules())
    assert report.programs_built + report.programs_loaded > 0
