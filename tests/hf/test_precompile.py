"""On a GPU, a cold pipeline builds the plain programs of all its components in one round."""

import copy

import diffusers
import interpreter
import numpy as np
import pytest
import standin
import tiny
import torch
from helpers import assert_same_image

import hotplate
from hotplate.hf import precompile
from hotplate.programs import program_cache, rewrites


@pytest.fixture
def rounds(monkeypatch):
    """The builds of each pool of workers. On an accelerator, a pool ends with its round."""
    rounds = []

    class CompilePool(interpreter.CompilePool):
        def __init__(self, device, cache):
            rounds.append(0)

        def submit(self, job, folder):
            rounds[-1] += 1
            return super().submit(job, folder)

    monkeypatch.setattr(rewrites, "AUTOTUNED_DEVICES", {standin.TYPE})
    monkeypatch.setattr(program_cache, "CompilePool", CompilePool)
    return rounds


def dit(cls=diffusers.DiTPipeline):
    torch.manual_seed(0)
    transformer = diffusers.DiTTransformer2DModel(2, 8, 4, 8, 1, sample_size=4, patch_size=2)
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8,), norm_num_groups=4, mid_block_add_attention=False
    )
    return cls(transformer.eval(), vae.eval(), diffusers.DDIMScheduler(clip_sample=False))


def draw(pipe):
    torch.manual_seed(1)
    generator = torch.Generator().manual_seed(2)
    image = pipe([1], generator=generator, num_inference_steps=2, output_type="np").images
    return image, torch.rand(3).tolist(), torch.rand(3, generator=generator).tolist()


def test_all_components_build_at_once_and_the_call_shows_no_sign_of_it(
    rounds, tmp_path, monkeypatch
):
    outcomes = []
    for is_fast in (False, True):
        pipe = dit()
        if is_fast:
            hotplate.accelerate(pipe, device=standin.DEVICE, cache_dir=tmp_path)
        outcomes.append(draw(pipe))
    np.testing.assert_allclose(outcomes[1][0], outcomes[0][0], atol=1e-4)
    assert outcomes[1][1:] == outcomes[0][1:]
    built = [hotplate.report(each).programs_built for each in (pipe.transformer, pipe.vae, pipe)]
    # The VAE's ResNets get their `temb` by position or by name, and share a build all the same.
    assert min(built) > 0 and rounds == [built[-1] - 1]

    program_cache.program_cache_for.cache_clear()
    monkeypatch.setattr(precompile, "dry_run", lambda *_: rounds.append("a dry run"))
    warm = hotplate.accelerate(dit(), device=standin.DEVICE, cache_dir=tmp_path)
    assert np.array_equal(draw(warm)[0], outcomes[1][0]) and len(rounds) == 1
    warm.vae.to(standin.DEVICE, torch.float64).to(torch.float32)  # as fp16 SDXL widens its VAE
    assert np.array_equal(draw(warm)[0], outcomes[1][0]) and len(rounds) == 1


@pytest.mark.parametrize("place", ["subclass", "class", "scheduler", "hook"])
def test_the_users_own_code_is_not_run_twice(rounds, tmp_path, monkeypatch, place):
    calls = []

    def stop(*args, **kwargs):
        calls.append(1)
        raise ValueError("far enough")

    pipe = (
        dit(type("Custom", (diffusers.DiTPipeline,), {"__call__": stop}))
        if place == "subclass"
        else dit()
    )
    if place == "class":
        monkeypatch.setattr(diffusers.DiTPipeline, "progress_bar", stop, raising=False)
    elif place == "scheduler":
        pipe.scheduler.set_timesteps = stop
    elif place == "hook":
        pipe.transformer.register_forward_pre_hook(stop)
    with pytest.raises(ValueError, match="far enough"):
        draw(hotplate.accelerate(pipe, device=standin.DEVICE, cache_dir=tmp_path))
    assert calls == [1]


@pytest.mark.slow
def test_sdxl_needs_at_most_34_builds_in_one_round(rounds, tmp_path):
    """Its blocks, with a tenth of their widths, in the arrangement that decides which are alike."""
    plain = tiny.pipeline("sdxl")
    unet = {"block_out_channels": (32, 64, 128), "attention_head_dim": (1, 2, 4)}
    vae = {"block_out_channels": (16, 32, 64, 64)}
    for name, widths in {"unet": unet, "vae": vae}.items():
        model = getattr(plain, name)
        config = {k: v for k, v in model.config.items() if not k.startswith("_")}
        setattr(plain, name, type(model)(**config | widths | {"layers_per_block": 2}).eval())
    config = copy.deepcopy(plain.text_encoder_2.config)
    config.hidden_act = "gelu"
    plain.text_encoder_2 = type(plain.text_encoder_2)(config).eval()
    pipe = hotplate.accelerate(copy.deepcopy(plain), device=standin.DEVICE, cache_dir=tmp_path)
    assert_same_image(plain, pipe, height=128, width=128, steps=1)
    report = hotplate.report(pipe)
    assert len(rounds) == 1 and 0 < rounds[0] <= 34 and not report.eager_blocks
