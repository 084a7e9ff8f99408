"""What a pipeline would ignore or override is refused, or else reported."""

import functools
from pathlib import Path

import diffusers
import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from safetensors.torch import save_file
from safety import with_safety_checker

from hotplate import OptionError
from hotplate.hf.loading import call_arguments, dropped_text, guidance

SMALL = ("--prompt", "a fox", "--steps", 2, "--height", 32, "--width", 48, "--no-compile")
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
        with pytest.raises(guidance.Ignored) as caught:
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
    with pytest.raises(OptionError, match="divisible by 16; pass --width 80"):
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


def test_generate_says_what_it_drops_and_still_draws(hotplate_command, saved_pipeline):
    def generate(family, *flags):
        return hotplate_command("generate", "--model", saved_pipeline(family), *SMALL, *flags)

    outcome = generate("sd15", "--prompt", "x" * 75 + " in snow")
    assert outcome.status == 0 and "77 tokens" in outcome.err and "'in snow'" in outcome.err
    assert generate("sd15", "--fps", 8).failed_with("--fps does nothing")
    outcome = generate("wan", "--frames", 3, "--output", "a.gif")
    assert outcome.status == 0 and "cannot draw --frames 3, and drew 1" in outcome.err


def test_an_image_that_the_safety_checker_blanks_is_not_written(hotplate_command, tmp_path):
    with_safety_checker(pipeline("sd15")).save_pretrained(tmp_path / "model")
    outcome = hotplate_command("generate", "--model", tmp_path / "model", *SMALL)
    assert outcome.status == 1 and "safety checker" in outcome.err
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("scale", "weights"), [("0.8", (0.8, 0.8)), ("1/0", (1.0, 0.0))])
def test_a_lora_reaches_both_transformers_of_wan(scale, weights, hotplate_command, tmp_path):
    parts = tiny.pipeline("wan").components
    parts["transformer_2"] = tiny.pipeline("wan", 1).transformer
    pipe = diffusers.WanPipeline(**parts, boundary_ratio=0.9)
    pipe.save_pretrained(tmp_path / "model")
    lora = tiny.write_lora(pipe, tmp_path / "lora.safetensors")
    flags = ("--frames", 1, "--seed", 0, "--lora", f"{lora}:{scale}")
    assert hotplate_command("generate", "--model", tmp_path / "model", *SMALL, *flags).status == 0
    for second in (False, True):
        pipe.load_lora_weights(lora, adapter_name="a", load_into_transformer_2=second)

    def distance(first, second):
        pipe.set_adapters("a", [{"transformer": first, "transformer_2": second}])
        size = {"height": 32, "width": 48, "num_frames": 1, "max_sequence_length": 512}
        wanted = tiny.generate(pipe, "a fox", steps=2, **size)[0, 0]
        return np.abs(np.asarray(Image.open("output.png")) - 255 * wanted).mean()

    assert distance(*weights) < 0.3 < 0.5 < distance(weights[0], 0.8 - weights[1])


def test_the_part_of_a_lora_that_diffusers_drops_is_named(hotplate_command, saved_pipeline):
    def warnings_with(gain):
        tensors = {}
        for layer, scale in (
            ("diffusion_model.double_blocks.0.img_attn.proj", 1.0),
            ("text_encoders.t5xxl.transformer.encoder.block.0.layer.0.SelfAttention.q", gain),
        ):
            tensors[f"{layer}.lora_down.weight"] = torch.full((2, 64), 0.1)
            tensors[f"{layer}.lora_up.weight"] = torch.full((64, 2), scale)
            tensors[f"{layer}.alpha"] = torch.tensor(1.0)
        save_file(tensors, f"{gain}.safetensors")
        flags = ("--model", saved_pipeline("flux"), "--lora", f"{gain}.safetensors")
        outcome = hotplate_command("generate", *flags, *SMALL)
        assert outcome.status == 0, outcome.err
        return [line for line in outcome.err.splitlines() if "warning" in line]

    (warning,) = warnings_with(0.1)
    assert "SelfAttention.q.lora_up.weight', so the LoRA runs without" in warning
    assert warnings_with(0.0) == []


def test_a_lora_that_is_ambiguous_is_refused(hotplate_command, saved_pipeline, tmp_path):
    files = [tiny.write_lora(pipeline("sd15"), tmp_path / f"{n}.safetensors") for n in "ab"]
    command = ("generate", "--model", saved_pipeline("sd15"), *SMALL, "--lora")
    assert hotplate_command(*command, tmp_path).failed_with("2 LoRAs", "'b.safetensors'")
    assert hotplate_command(*command, f"{files[0]}:1/0").failed_with("one denoiser")


def test_compile_max_reaches_accelerate(hotplate_command, saved_ddpm, monkeypatch):
    def accelerate(pipe, **options):
        raise OptionError(f"compile={options.get('compile')!r}")

    monkeypatch.setattr("hotplate.accelerate", accelerate)
    for command in (["generate"], ["build", "--output=a"]):
        assert hotplate_command(*command, "--model", saved_ddpm, "--compile=max").failed_with(
            "'max'"
        )
