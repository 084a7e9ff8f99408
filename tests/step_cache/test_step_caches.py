"""Reuse between steps."""

import diffusers
import numpy as np
import pytest
import tiny
import torch
from diffusers.hooks import FirstBlockCacheConfig, TaylorSeerCacheConfig
from helpers import assert_same_image, deep_cache, distance, pipelines
from standin import DEVICE, model

import hotplate

SMALL = {"height": 32, "width": 32}


@pytest.mark.quick("sd15-0-0-up_blocks.1-cpu")
@pytest.mark.parametrize(
    ("family", "layer", "block", "feeder", "device"),
    [
        ("sd15", 0, 0, "up_blocks.1", "cpu"),
        ("sd15", 0, 1, "up_blocks.1.attentions.0", DEVICE),
        ("sdxl", 1, 1, "up_blocks.0.attentions.0", "cpu"),
        ("sdxl", 2, 0, "mid_block", DEVICE),
    ],
)
def test_deep_cache_equals_its_definition(family, layer, block, feeder, device):
    plain, pipe = pipelines(family, device=device)
    exact = assert_same_image(plain, pipe, steps=7)
    programs = hotplate.report(pipe).programs_built
    hotplate.accelerate(pipe, cache_interval=3, cache_layer_id=layer, cache_block_id=block)
    for call in ({"seed": 1, "height": 72}, {}, {}):  # nothing survives into the next call
        hooks = deep_cache(plain, 3, feeder)
        image = assert_same_image(plain, pipe, steps=7, **call)
        for hook in hooks:
            hook.remove()
    report = hotplate.report(pipe)
    assert distance(image, exact) > 1e-4 and report.programs_built == programs
    assert any("DeepCache" in note for note in report.notes)
    assert device == "cpu" or model.replays > 6


@pytest.mark.slow
def test_deep_cache_with_a_controlnet_and_guidance_that_stops_halfway():
    base = tiny.pipeline("sd15")
    kind = diffusers.StableDiffusionControlNetPipeline
    plain, pipe = (
        kind.from_pipe(tiny.pipeline("sd15"), controlnet=tiny.controlnet(base)) for _ in "ab"
    )
    hotplate.accelerate(pipe, cache_interval=2)
    deep_cache(plain, 2, "up_blocks.1")
    assert_same_image(plain, pipe, steps=4, image=torch.rand(1, 3, 64, 64))

    hotplate.accelerate(base, cache_interval=3)
    cutoff = diffusers.callbacks.SDCFGCutoffCallback(cutoff_step_ratio=0.25)
    passes = []
    base.unet.mid_block.register_forward_hook(lambda _, args, output: passes.append(len(output)))
    tiny.generate(base, steps=6, callback_on_step_end=cutoff)
    assert passes == [2, 1, 1]


def test_an_interval_in_the_call_holds_for_that_call():
    plain, pipe = pipelines("sd15", compile=False)
    exact = tiny.generate(plain, **SMALL)
    deep_cache(plain, 3, "up_blocks.1")
    reused = tiny.generate(pipe, cache_interval=3, **SMALL)
    assert np.array_equal(reused, tiny.generate(plain, **SMALL))
    assert np.array_equal(tiny.generate(pipe, **SMALL), exact) and distance(reused, exact) > 1e-4
    with pytest.raises(hotplate.OptionError, match="give 0 to 2"):
        tiny.generate(pipe, cache_interval=3, cache_layer_id=9)


def test_skipped_blocks_are_not_streamed():
    pipe = hotplate.accelerate(tiny.pipeline("sd15"), cache_interval=2, compile=False)
    hotplate.accelerate(pipe, memory=hotplate.report(pipe).plan["unet"].weight_bytes * 3 // 4)
    streamed = []

    def watch(pipe, step, timestep, tensors):
        streamed.append(hotplate.report(pipe).streamed_bytes_per_step)
        return tensors

    tiny.generate(pipe, steps=4, callback_on_step_end=watch, **SMALL)
    assert streamed[0] > 0 and streamed[2] > 0 and streamed[1] == streamed[3] == 0


@pytest.mark.parametrize("family", ["flux", "qwen"])
@pytest.mark.quick("flux")
def test_a_transformer_gets_diffusers_taylorseer(family):
    plain, pipe = pipelines(family, cache_interval=3)
    exact = tiny.generate(plain, steps=9, **SMALL)
    config = TaylorSeerCacheConfig(3, use_lite_mode=True, taylor_factors_dtype=torch.float32)
    plain.transformer.enable_cache(config)
    for _ in range(2):
        assert distance(assert_same_image(plain, pipe, steps=9, **SMALL), exact) > 1e-4
    assert not hotplate.report(pipe).eager_blocks


def test_diffusers_own_cache_stays_compiled_and_streams_no_skipped_block():
    plain, pipe = pipes = pipelines("flux", device=DEVICE, cache_interval=2)
    pipe.enable_sequential_cpu_offload(device=DEVICE)
    tiny.generate(pipe, steps=1, **SMALL)
    full = hotplate.report(pipe).streamed_bytes_per_step
    for each in pipes:
        each.transformer.enable_cache(FirstBlockCacheConfig(threshold=1e9))
    assert_same_image(plain, pipe, steps=3, **SMALL)
    report = hotplate.report(pipe)
    assert not report.eager_blocks and 0 < report.streamed_bytes_per_step < full / 3


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("sd15", {"cache_interval": 0}, "from 1 up"),
        ("sd15", {"cache_interval": 2.5}, "whole number"),
        ("sd15", {"cache_interval": 2, "cache_layer_id": 3}, "give 0 to 2"),
        ("sd15", {"cache_interval": 2, "cache_block_id": 2}, "give 0 to 1"),
        ("flux", {"cache_interval": 2, "cache_layer_id": 1}, "branch of a UNet"),
    ],
)
def test_bad_options_are_named(family, options, message):
    with pytest.raises(hotplate.OptionError, match=message):
        hotplate.accelerate(tiny.pipeline(family), **options)


def test_a_lone_model_has_no_steps():
    with pytest.raises(hotplate.OptionError, match="needs a pipeline"):
        hotplate.accelerate(tiny.pipeline("sd15").unet, cache_interval=2)


@pytest.mark.slow
def test_checkpoints_and_loras_in_rotation_with_deep_cache(tmp_path):
    """Room for about one UNet, three checkpoints, and another LoRA for each request."""
    call = SMALL | {"steps": 4}
    files = [
        tiny.write_lora(tiny.pipeline("sdxl"), tmp_path / f"{s}.safetensors", seed=s, rank=2 + s)
        for s in range(2)
    ]
    pipes = [
        hotplate.accelerate(tiny.pipeline("sdxl", seed), device=DEVICE, cache_interval=3)
        for seed in range(3)
    ]
    for pipe in pipes:
        for name, file in enumerate(files):
            pipe.load_lora_weights(file, adapter_name=str(name))
    random, images = np.random.default_rng(0), []
    for request in range(7):
        checkpoint, lora = request % 3, random.integers(2)
        pipes[checkpoint].to(DEVICE).set_adapters(str(lora))
        images.append((checkpoint, lora, tiny.generate(pipes[checkpoint], **call)))
        pipes[checkpoint].to("cpu")
    for checkpoint, lora, image in images[2:]:
        fresh = hotplate.accelerate(
            tiny.pipeline("sdxl", checkpoint), device=DEVICE, cache_interval=3
        )
        fresh.load_lora_weights(files[lora])
        assert np.array_equal(tiny.generate(fresh, **call), image)
