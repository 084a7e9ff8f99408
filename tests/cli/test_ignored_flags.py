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

SMALL = ("--prompt", "a fox", "--steps", 2, "--height", 32, "--width", 48, "--no-compile")
pipeline = functools.cache(tiny.pipeline)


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
