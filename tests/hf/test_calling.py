"""A request becomes a pipeline's arguments, and what the pipeline would ignore is refused."""

import functools

import diffusers
import numpy as np
import pytest
import tiny
import torch
from PIL import Image

from hotplate import BudgetError, HotplateError, OptionError
from hotplate.hf.calling import (
    batch_arguments,
    batch_key,
    call_arguments,
    dropped_text,
    guidance,
    task_pipelines,
)
from hotplate.hf.calling.warmup import WarmUp

pipeline = functools.cache(tiny.pipeline)


def variant(name):
    """A family, or a distilled model of one."""
    family, _, distilled = name.partition(" ")
    pipe = pipeline(family)
    if not distilled:
        return pipe
    model = tiny.denoiser(pipe)
    change = {"guidance_embeds": False} if family == "flux" else {"time_cond_proj_dim": 32}
    part = {"transformer" if family == "flux" else "unet": model.from_config(model.config | change)}
    return type(pipe).from_pipe(pipe, **part)


@pytest.mark.parametrize(
    ("name", "base", "change"),
    [
        ("sd15", {"guidance_scale": 1}, {"negative_prompt": "snow"}),
        ("sd15", {}, {"negative_prompt": "snow"}),
        ("sd15 lcm", {"guidance_scale": 8}, {"negative_prompt": "snow"}),
        ("sd15 lcm", {}, {"guidance_scale": 2}),
        ("flux", {}, {"guidance_scale": 9}),
        ("flux schnell", {}, {"guidance_scale": 9}),
        ("flux schnell", {"guidance_scale": 0}, {"negative_prompt": "snow"}),
        ("flux schnell", {"negative_prompt": " "}, {"true_cfg_scale": 3}),
        ("qwen", {"true_cfg_scale": 1}, {"negative_prompt": "snow"}),
    ],
)
def test_an_argument_is_refused_exactly_if_it_changes_nothing(name, base, change):
    pipe = variant(name)
    small = {"height": 16, "width": 16, "steps": 1}
    images = [tiny.generate(pipe, **small | each) for each in (base, base | change)]
    if np.array_equal(*images):
        with pytest.raises(guidance.IgnoredArgument) as caught:
            guidance.guidance_arguments(pipe, base | change)
        assert caught.value.argument in change
    else:
        assert guidance.guidance_arguments(pipe, base | change) == base | change


def test_the_pipelines_own_rule_decides():
    z_image = diffusers.ZImagePipeline(*[None] * 5)  # guides from a scale above 0
    assert call_arguments(z_image, prompt="a", negative_prompt="b", guidance_scale=0.5)
    with pytest.raises(OptionError, match="--negative-prompt without guidance; raise --guidance"):
        call_arguments(z_image, prompt="a", negative_prompt="b", guidance_scale=0)
    klein = diffusers.Flux2KleinPipeline(*[None] * 5, is_distilled=True)
    assert call_arguments(klein, prompt="a", guidance_scale=1)
    with pytest.raises(OptionError, match="is distilled and ignores --guidance-scale"):
        call_arguments(klein, prompt="a", guidance_scale=4)


def test_the_size_that_is_asked_for_is_drawn_or_refused():
    flux = pipeline("flux")
    kontext = diffusers.FluxKontextPipeline.from_pipe(flux)
    arguments = call_arguments(kontext, prompt="a fox", steps=1, height=32, width=48)
    assert kontext(**arguments, max_sequence_length=8).images[0].size == (48, 32)
    assert call_arguments(kontext, prompt="a fox", height=32)["max_area"] == 32 * 1024
    with pytest.raises(OptionError, match="multiples of 16; use --width 80"):
        call_arguments(flux, prompt="a fox", width=74)
    assert call_arguments(diffusers.SanaPipeline(*[None] * 5), prompt="a", height=30, width=30)


@pytest.mark.parametrize(("family", "limit"), [("sdxl", 77), ("sd3", 256), ("qwen", 512)])
def test_text_is_reported_from_the_first_token_that_is_dropped(family, limit):
    pipe = pipeline(family)
    length = {} if family == "sdxl" else {"max_sequence_length": limit}
    more = {"prompt_2": None, "prompt_3": None} if family == "sd3" else {}

    def embedded(text):
        with torch.no_grad():
            return pipe.encode_prompt(text, device="cpu", **length | more)[0]

    fits = max(
        n for n in range(limit - 4, limit + 2) if not dropped_text(pipe, {"prompt": "x" * n})
    )
    assert not torch.equal(embedded("x" * fits), embedded("x" * (fits - 1) + "y"))
    assert torch.equal(embedded("x" * fits + "x"), embedded("x" * fits + "y"))
    (note,) = dropped_text(pipe, {"prompt": "a", "negative_prompt": "x" * fits + "yz"})
    assert "negative prompt" in note and f"{limit} tokens" in note and note.endswith("'yz'")


def test_a_pipeline_that_needs_more_than_flags_is_refused():
    pipe = diffusers.DiTPipeline(transformer=None, vae=None, scheduler=None)
    with pytest.raises(HotplateError, match=r"needs 'class_labels'.*from Python"):
        call_arguments(pipe, steps=2)


def test_a_request_overrides_a_default_that_has_another_name():
    qwen, defaults = pipeline("qwen"), {"guidance_scale": 6, "steps": 3}
    arguments = call_arguments(qwen, defaults=defaults, prompt="a", true_cfg_scale=2)
    assert (arguments["true_cfg_scale"], arguments["num_inference_steps"]) == (2, 3)
    with pytest.raises(OptionError, match="takes guidance_scale as true_cfg_scale; drop one"):
        call_arguments(qwen, prompt="a", guidance_scale=6, true_cfg_scale=2)


def test_an_editor_that_takes_no_size_still_has_it_checked():
    editor = diffusers.AutoPipelineForImage2Image.from_pipe(pipeline("sd15"))
    request = {"prompt": "a", "image": Image.new("RGB", (32, 32)), "height": 32}
    assert call_arguments(editor, **request, width=32).keys() == {"prompt", "image"}
    with pytest.raises(OptionError, match="multiples of 8"):
        call_arguments(editor, **request, width=30)


def test_calls_that_differ_only_in_their_prompts_join_into_a_batch():
    first, second, longer = (
        call_arguments(pipeline("sd15"), prompt=prompt, steps=steps)
        for prompt, steps in (("a", 2), ("b", 2), ("a", 3))
    )
    assert batch_key(first) == batch_key(second) != batch_key(longer)
    batch = batch_arguments([first, second], seeds=[5, 6])
    assert (batch["prompt"], batch["num_inference_steps"]) == (["a", "b"], 2)
    assert [generator.initial_seed() for generator in batch["generator"]] == [5, 6]


def test_warm_up_leaves_out_a_call_that_does_not_fit_only_if_asked():
    pipe, seen = tiny.pipeline("sd15"), []

    def at_most_two(_, args):
        if len(args[0]) > 2:
            raise BudgetError("too large")
        seen.append(len(args[0]))

    pipe.unet.register_forward_pre_hook(at_most_two)
    pipelines, size = task_pipelines(pipe, lambda each: each), {"width": 32, "height": 32}
    with pytest.raises(BudgetError):
        WarmUp(pipelines, size).run_variants()
    WarmUp(pipelines, size, skips_oversized=True).run_variants()
    assert set(seen) == {1, 2}


@pytest.mark.quick("wan")
@pytest.mark.parametrize("family", ["sd15", "sdxl", "sd3", "flux", "qwen", "wan"])
def test_warm_up_encodes_one_image_and_two(family):
    pipe, seen = tiny.pipeline(family), set()
    pipe.vae.encoder.register_forward_pre_hook(lambda _, args: seen.add(len(args[0])))
    size = {"width": 32, "height": 32, "frames": 5 if family == "wan" else None}
    warm_up = WarmUp(task_pipelines(pipe, lambda each: each), size)
    image = warm_up.run_first()
    warm_up.run_variants()
    warm_up.run_vae_encoder(image)
    assert seen == {1, 2}


def test_warm_up_gives_an_editor_of_references_one_image_within_the_limit():
    pipe, seen = diffusers.FluxKontextPipeline.from_pipe(tiny.pipeline("flux")), []
    pipe.vae.encoder.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape))
    pipelines = task_pipelines(pipe, lambda each: each)
    WarmUp(pipelines, {"width": 32, "height": 32}, max_pixels=64 * 64).run_variants()
    assert seen == [(1, 3, 32, 32)]
