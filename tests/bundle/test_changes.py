"""Whatever was changed in a pipeline is kept by `save`, or refused by name."""

import copy
import functools
import json
import types

import diffusers
import numpy as np
import pytest
import tiny
import torch
from helpers import assert_same_image, distance, rows
from tokenizers import normalizers

import hotplate
from hotplate.bundle import attributes, manifest, weight_file, weightless
from hotplate.bundle.comparison import are_alike
from hotplate.hf import calibration

SMALL = {"height": 32, "width": 32, "steps": 2}


def saved_and_loaded(pipe, folder):
    loaded = hotplate.load(hotplate.save(pipe, folder / "bundle"))
    if not isinstance(loaded, torch.nn.Module):
        loaded.set_progress_bar_config(disable=True)
    return loaded


def assert_kept(family, changes, folder):
    """Each change alters the image of plain diffusers, and the bundle gives the last one."""
    plain, pipe = tiny.pipeline(family), hotplate.accelerate(tiny.pipeline(family), compile=False)
    image = tiny.generate(plain, **SMALL)
    for index, change in enumerate(changes):
        change(plain), change(pipe)
        image, earlier = tiny.generate(plain, **SMALL), image
        assert distance(image, earlier) > 1e-4, index
    assert_same_image(plain, pipe, **SMALL)
    loaded = saved_and_loaded(pipe, folder)
    for each in (pipe, loaded):
        assert_same_image(plain, each, **SMALL)
    return loaded


def set_backend(name, value):
    return lambda pipe: setattr(pipe.tokenizer.backend_tokenizer, name, value)


def test_settings_of_the_pipeline_its_tokenizer_and_its_image_processor(tmp_path):
    changes = [
        lambda p: setattr(p.config, "force_zeros_for_empty_prompt", False),
        lambda p: setattr(p.tokenizer, "padding_side", "left"),
        set_backend("normalizer", normalizers.Replace("o", "a")),
        lambda p: p.image_processor.register_to_config(do_normalize=False),
    ]
    assert_kept("sdxl", changes, tmp_path)


@pytest.mark.slow
def test_a_schedulers_shift(tmp_path):
    loaded = assert_kept("sd3", [lambda p: p.scheduler.set_shift(7)], tmp_path)
    assert loaded.scheduler.shift == 7


@pytest.mark.slow
def test_what_a_pipelines_constructor_would_undo_and_a_loras_layers(tmp_path):
    from peft import LoraConfig

    def add_lora(pipe):
        torch.manual_seed(0)
        pipe.unet.add_adapter(LoraConfig(r=2, target_modules=["conv1"], init_lora_weights=False))

    def tile_seamlessly(pipe):
        for layer in pipe.unet.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.padding_mode = "circular"

    def replace_scheduler(pipe):  # the constructor would switch off its clipping
        pipe.scheduler = diffusers.DDIMScheduler()

    loaded = assert_kept("sd15", [replace_scheduler, add_lora, tile_seamlessly], tmp_path)
    assert loaded.unet.mid_block.resnets[0].conv1.lora_A.default.padding_mode == "circular"


def test_a_schedulers_table_is_kept_and_the_last_images_latents_are_not(small, tmp_path):
    pipe = hotplate.accelerate(small.pipeline(), compile=False)
    pipe.scheduler = diffusers.DPMSolverMultistepScheduler()
    before = small.draw(pipe)
    pipe.scheduler.alphas_cumprod = pipe.scheduler.alphas_cumprod**0.5
    image = small.draw(pipe)
    loaded = saved_and_loaded(pipe, tmp_path)
    assert pipe.scheduler.model_outputs[0] is not None and loaded.scheduler.model_outputs[0] is None
    assert torch.equal(small.draw(loaded), image) and distance(image, before) > 1e-3


@torch.no_grad()
def test_a_modules_private_deleted_and_unusual_attributes(small, tmp_path):
    unet = hotplate.accelerate(small.pipeline().unet, compile=False)
    before = unet(rows(1, 3, 8, 8), 1).sample
    unet.conv_in.padding_mode = "circular"
    unet.conv_in._reversed_padding_repeated_twice = (2, 0, 1, 1)
    unet.mid_block = None
    unet.config.note, unet._table = "mine", {1: np.arange(3), (2, 3): torch.ones(2).bfloat16()}
    del unet.sample_size
    loaded = saved_and_loaded(unet, tmp_path)
    output = loaded(rows(1, 3, 8, 8), 1).sample
    assert torch.equal(output, unet(rows(1, 3, 8, 8), 1).sample) and distance(output, before) > 1e-3
    assert loaded.config.note == "mine" and "sample_size" not in vars(loaded)
    assert loaded._table[1].tolist() == [0, 1, 2] and loaded._table[2, 3].dtype == torch.bfloat16


class Own(torch.nn.SiLU):
    pass


class OwnScheduler(diffusers.DDPMScheduler):
    pass


class OwnProcessor:
    pass


def put(path, value):
    def change(pipe):
        *parents, name = path.split(".")
        setattr(functools.reduce(getattr, parents, pipe), name, value)

    return change


def borrow_a_method(pipe):
    pipe.unet.conv_in._conv_forward = pipe.unet.conv_out._conv_forward


def subclass(pipe):
    pipe.__class__ = type("Mine", (type(pipe),), {})


def reorder(pipe):
    layers = pipe.unet.up_blocks[0].resnets._modules
    layers["0"] = layers.pop("0")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p.unet.conv_in.register_forward_hook(print), "unet.conv_in.*forward hook"),
        (lambda p: p.unet.register_forward_pre_hook(print), "unet.*forward pre hook"),
        (lambda p: p.unet.register_load_state_dict_post_hook(print), "unet.*state dict post hook"),
        (put("unet.conv_in.forward", abs), "unet.conv_in.*replaced forward"),
        (borrow_a_method, "unet.conv_in.*replaced _conv_forward"),
        (put("unet.conv_act", Own()), "unet.conv_act.*a Own"),
        (put("unet.mid_block.processor", OwnProcessor()), "mid_block.processor"),
        (put("unet.conv_in._table", torch.ones(1 << 19)), "conv_in._table.*over 1 MiB"),
        (put("unet.config.extra", OwnProcessor()), "unet.config.extra"),
        (reorder, "up_blocks.0.resnets.*arrangement"),
        (put("scheduler", OwnScheduler()), "scheduler.*OwnScheduler"),
        (put("scheduler.step", print), "scheduler.*replaced step"),
        (put("scheduler._get_variance", print), "scheduler.*replaced _get_variance"),
        (put("numpy_to_pil", print), "pipe.numpy_to_pil.*replaced"),
        (put("_upscaler", torch.nn.Linear(1, 1)), "pipe._upscaler"),
        (subclass, "pipeline.*a Mine"),
    ],
)
def test_what_cannot_be_held_is_refused_before_any_work(
    change, message, small, tmp_path, monkeypatch
):
    pipe = hotplate.accelerate(small.pipeline(), compile=False)
    change(pipe)
    monkeypatch.delattr(calibration, "before_saving")
    monkeypatch.delattr(weight_file, "write")
    with pytest.raises(hotplate.BundleError, match=message):
        hotplate.save(pipe, tmp_path / "new/bundle")
    assert not any(tmp_path.iterdir())


def test_what_looks_alike_only_from_outside_differs():
    def scaled(gain):
        return lambda x: x * gain

    def nested(value):
        return functools.reduce(lambda inner, _: [inner], range(9), value)

    def circle(value):
        holder = types.SimpleNamespace(value=value)
        holder.back = holder
        return holder

    for make in (scaled, nested, circle, lambda value: functools.partial(max, value)):
        assert are_alike(make(1), make(1), set()) and not are_alike(make(1), make(2), set())


@pytest.mark.parametrize(
    "change",
    [
        {"attributes": {"__class__": None}},
        {"deleted": ["_parameters"]},
        {"inner": {"_modules": {"attributes": {"x": 1}}}},
        {"inner": {"_internal_dict": {"attributes": {"_attn_implementation_internal": "a/b"}}}},
    ],
)
def test_a_manifest_reaches_only_settings(change, bundle, reseal):
    reseal(bundle[0], manifest.NAME, lambda m: m["parts"]["unet"].update(changes={"": change}))
    with pytest.raises(hotplate.BundleError, match="not a setting"):
        hotplate.load(bundle[0])


@pytest.mark.parametrize(
    "name",
    ["PNDM", "EulerDiscrete", "HeunDiscrete", "DPMSolverMultistep", "SASolver", "LCM", "IPNDM"],
)
def test_a_scheduler_that_has_run_differs_in_nothing(name, tmp_path):
    scheduler = weightless.write(getattr(diffusers, f"{name}Scheduler")(), tmp_path)
    twin, sample = copy.deepcopy(scheduler), rows(1, 4, 2, 2)
    scheduler.set_timesteps(5)
    for timestep in scheduler.timesteps:
        sample = scheduler.step(scheduler.scale_model_input(sample, timestep), timestep, sample)[0]
    assert not are_alike(scheduler, twin, set())
    assert not attributes.differences(scheduler, twin, name, set())


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_checkpoint_that_has_drawn_needs_no_changes(family, tmp_path):
    plain = tiny.pipeline(family)
    plain.save_pretrained(tmp_path / "plain")
    pipe = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "plain")
    hotplate.accelerate(pipe, compile=False).set_progress_bar_config(disable=True)
    tiny.generate(pipe, **SMALL)
    assert_same_image(plain, saved_and_loaded(pipe, tmp_path), **SMALL)
    for file in (tmp_path / "bundle").glob("*/model.json"):
        assert not json.loads(file.read_text())["changes"]
    text = (tmp_path / "bundle" / manifest.NAME).read_text()
    assert '"attributes"' not in text and str(tmp_path) not in text
