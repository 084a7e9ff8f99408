"""ControlNets, adapters and the pipelines that `from_pipe` derives."""

import diffusers as d
import pytest
import tiny
import torch
from helpers import assert_same_image, assert_takes_effect, distance, pipelines
from standin import DEVICE

import hotplate

SMALL = {"height": 32, "width": 32, "steps": 3}


def picture(seed=0, channels=3):
    return torch.rand(1, channels, 32, 32, generator=torch.Generator().manual_seed(seed))


def derived(kind, pipes, **parts):
    made = [
        kind.from_pipe(pipe, **{name: make(pipe) for name, make in parts.items()}) for pipe in pipes
    ]
    for each in made:
        each.set_progress_bar_config(disable=True)
    return made


def programs(pipe):
    report = hotplate.report(pipe)
    assert not report.eager_blocks
    return report.programs_built + report.programs_loaded


@pytest.mark.slow
@pytest.mark.parametrize("adopted", [True, False])
def test_several_controlnets_at_any_scale_and_range(adopted):
    base = pipelines("sd15", device=DEVICE if adopted else "cpu")
    nets = {"controlnet": lambda pipe: [tiny.controlnet(pipe, seed) for seed in range(2)]}
    plain, pipe = derived(d.StableDiffusionControlNetPipeline, base, **nets)
    counted = hotplate.accelerate(pipe) if adopted else base[1]
    call = SMALL | {"image": [picture(0), picture(1)]}
    images, first = [assert_same_image(plain, pipe, **call)], programs(counted)
    for more in (
        {"controlnet_conditioning_scale": [0.3, 1.7]},
        {"controlnet_conditioning_scale": [0.0, 0.9]},
        {"control_guidance_start": [0.5, 0.0], "control_guidance_end": [1.0, 0.4]},
    ):
        images.append(assert_same_image(plain, pipe, **call, **more))
        assert distance(*images[-2:]) > 1e-4
    assert programs(counted) == first and pipe.unet is base[1].unet


@pytest.mark.slow
def test_a_t2i_adapter_with_deep_features_shared():
    def adapter(pipe):
        model = d.T2IAdapter(channels=[32, 64, 64], num_res_blocks=1)
        tiny._randomize(model, "adapter")
        return model

    plain, pipe = derived(d.StableDiffusionAdapterPipeline, pipelines("sd15"), adapter=adapter)
    hotplate.accelerate(pipe)
    call = SMALL | {"image": picture()}
    first, count = assert_same_image(plain, pipe, **call), programs(pipe)
    assert (
        distance(assert_same_image(plain, pipe, **call, adapter_conditioning_scale=0.2), first)
        > 1e-4
    )
    assert programs(pipe) == count


@pytest.mark.slow
@pytest.mark.parametrize("adopted", [True, False])
def test_derived_pipelines_share_loras_and_the_budget(adopted, tmp_path):
    base = pipelines("sdxl", device=DEVICE)
    base[1].enable_sequential_cpu_offload(device=DEVICE)
    plain, pipe = derived(d.StableDiffusionXLInpaintPipeline, base)
    if adopted:
        hotplate.accelerate(pipe)
    file = tiny.write_lora(plain, tmp_path / "lora.safetensors", text_encoder=True)
    call = SMALL | {"image": picture(), "mask_image": picture(1, channels=1), "strength": 0.8}
    assert_takes_effect(lambda each: each.load_lora_weights(file), plain, pipe, **call)
    assert_same_image(*base, **SMALL)
    assert hotplate.report(base[1]).streamed_bytes_per_step > 0


@pytest.mark.quick("cpu")
@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_an_ip_adapters_scale_builds_nothing(device):
    plain, pipe = pipes = pipelines("sd15", device=device)
    for each in pipes:
        each.load_ip_adapter(tiny.ip_adapter(each.unet), "", "", image_encoder_folder=None)
    call = SMALL | {"steps": 5, "ip_adapter_image_embeds": [tiny._noise((2, 1, 16), "image")]}
    images, first = [assert_same_image(*pipes, **call)], programs(pipe)
    for scale in (0.0, 0.3, 2, 0.5, -1.0, {"down": 0.0, "up": {"block_1": [0.0, 1.5]}}):
        for each in pipes:
            each.set_ip_adapter_scale(scale)
        images.append(assert_same_image(*pipes, **call))
        assert distance(*images[-2:]) > 1e-4

    def fade(pipe, step, timestep, tensors):
        pipe.set_ip_adapter_scale(step / 3)
        return tensors

    assert_same_image(*pipes, **call | {"steps": 9})
    graphs = vars(pipe.unet)["_hotplate"].resources.graphs._graphs
    captured = list(graphs.values())
    assert_same_image(*pipes, **call, callback_on_step_end=fade)
    assert captured and list(map(id, graphs.values())) == list(map(id, captured))
    assert programs(pipe) == first
    for each in pipes:
        each.unload_ip_adapter()
    assert_same_image(plain, pipe, **SMALL)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::hotplate.HotplateWarning")
@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_scales_reach_a_graph_after_a_change_that_was_undone(device):
    pipes = pipelines("sd15", device=device)
    for each in pipes:
        each.load_ip_adapter(tiny.ip_adapter(each.unet), "", "", image_encoder_folder=None)
    call = SMALL | {"steps": 5, "ip_adapter_image_embeds": [tiny._noise((2, 1, 16), "image")]}
    assert_same_image(*pipes, **call)
    for each in pipes:
        each.unet.train()
        tiny.generate(each, **call | {"steps": 1}, cross_attention_kwargs={"opaque": object()})
        each.unet.eval()
    assert_takes_effect(lambda each: each.set_ip_adapter_scale(0.3), *pipes, **call)
