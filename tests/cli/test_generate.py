import os
import re
import subprocess
import sys
from pathlib import Path

import diffusers
import imageio.v2 as imageio
import numpy as np
import pytest
import tiny
import torch
from PIL import Image, ImageSequence

import hotplate

TRAINED = "google/ddpm-cifar10-32"
SMALL = ("--prompt", "a red fox", "--steps", 2, "--height", 32, "--width", 48)


@pytest.fixture
def generate(hotplate_command, saved_pipeline):
    def run(family, *arguments, compile=False):
        model = ("--model", saved_pipeline(family), "--device", "cpu", *SMALL)
        return hotplate_command("generate", *model, *["--no-compile"] * (not compile), *arguments)

    return run


@pytest.fixture
def no_slow_work(monkeypatch):
    monkeypatch.setattr(hotplate, "accelerate", lambda *_, **__: pytest.fail("refused too late"))


def plain(family, seed, dtype=torch.float32, **arguments):
    pipe = tiny.pipeline(family, dtype=dtype)
    arguments |= {"num_inference_steps": 2, "height": 32, "width": 48, "output_type": "pil"}
    result = pipe(prompt="a red fox", generator=torch.Generator().manual_seed(seed), **arguments)
    return np.asarray(result[0][0]).astype(int)


def read(path):
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB")).astype(int)


def same(actual, expected):
    """Equal, apart from a few pixels that round the other way."""
    return actual.shape == expected.shape and np.abs(actual - expected).mean() < 0.05


@pytest.mark.quick("flux")
@pytest.mark.parametrize("family", ["sd15", "sdxl", "sd3", "flux", "qwen"])
def test_an_image_equals_that_of_plain_diffusers(family, generate):
    outcome = generate(family, "--seed", 7, "--output", "fox.png")
    assert outcome.status == 0
    assert same(read("fox.png"), plain(family, 7))
    assert re.search(r"^programs +0 built", outcome.out, re.MULTILINE)
    assert outcome.out.endswith("wrote fox.png (48x32) with seed 7\n")
    assert "2/2" in outcome.err
    assert [path.name for path in Path().iterdir()] == ["fox.png"]


def test_a_compiled_image_equals_that_of_plain_diffusers(generate):
    outcome = generate("flux", "--seed", 7, compile=True)
    assert re.search(r"^blocks +[1-9]\d* compiled", outcome.out, re.MULTILINE)
    assert same(read("output.png"), plain("flux", 7))


def test_the_printed_seed_repeats_a_random_image(generate):
    seeds = [generate("sd15", "--output", name).out.split()[-1] for name in ("a.png", "b.png")]
    assert not same(read("a.png"), read("b.png"))
    assert same(read("a.png"), plain("sd15", int(seeds[0])))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flags", "arguments"),
    [
        ("sd15", ["--negative-prompt", "snow"], {"negative_prompt": "snow"}),
        ("sd15", ["--guidance-scale", 0], {"guidance_scale": 0}),
        ("qwen", ["--guidance-scale", 6], {"true_cfg_scale": 6, "negative_prompt": " "}),
        ("sd15", ["--dtype", "BF16"], {"dtype": torch.bfloat16}),
    ],
)
def test_a_flag_takes_effect(family, flags, arguments, generate):
    expected = plain(family, 0, **arguments)
    assert not same(expected, plain(family, 0))
    generate(family, "--seed", 0, *flags)
    assert same(read("output.png"), expected)


def test_the_budget_reaches_accelerate(generate):
    assert re.search(r"^memory +1GiB$", generate("sd15", "--memory", "1 GiB").out, re.MULTILINE)


@pytest.mark.parametrize(
    ("name", "kind"), [("a.JPG", "JPEG"), ("a.webp", "WEBP"), ("a.gif", "GIF")]
)
def test_the_suffix_chooses_the_format(name, kind, generate):
    generate("sd15", "--output", name)
    with Image.open(name) as image:
        assert (image.format, image.size) == (kind, (48, 32))


@pytest.mark.quick("None")
@pytest.mark.parametrize("name", [None, "fox.webm", "fox.gif"])
def test_a_video_model_writes_a_video(name, generate):
    output = ["--output", name] if name else []
    outcome = generate("wan", "--seed", 1, "--frames", 5, "--fps", 10, *output)
    assert "(48x32, 5 frames)" in outcome.out
    if name == "fox.gif":
        with Image.open(name) as gif:
            assert gif.info["duration"] == 100
            frames = [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    else:
        with imageio.get_reader(name or "output.mp4") as video:
            assert video.get_meta_data()["fps"] == 10
            frames = list(video.iter_data())
    # These formats are lossy, and the colours of a random model's noise survive them worst.
    actual = np.stack(frames).mean(-1)
    right, wrong = (plain("wan", seed, num_frames=5).mean(-1) for seed in (1, 2))
    assert np.abs(actual - right).mean() < 0.5 * np.abs(actual - wrong).mean()


def test_one_frame_of_a_video_model_is_an_image(generate):
    generate("wan", "--seed", 1, "--frames", 1)
    assert same(read("output.png"), plain("wan", 1, num_frames=1)[0])


@pytest.mark.slow
def test_the_trained_model_needs_no_prompt_and_prints_no_noise(tmp_path):
    command = [sys.executable, "-m", "hotplate", "generate", "--model", TRAINED, "--no-compile"]
    command += ["--device", "cpu", "--steps", "3", "--seed", "0", "--output", tmp_path / "a.png"]
    pipe = diffusers.DiffusionPipeline.from_pretrained(TRAINED)
    expected = pipe(num_inference_steps=3, generator=torch.Generator().manual_seed(0)).images[0]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert same(read(tmp_path / "a.png"), np.asarray(expected))
    assert {line.partition(":")[0] for line in done.stderr.strip().splitlines()} == {"generating"}


@pytest.mark.slow
def test_a_pipeline_without_a_vae_runs_in_bf16(hotplate_command):
    flags = ("--steps", 1, "--dtype", "bf16", "--no-compile")
    assert hotplate_command("generate", "--model", TRAINED, *flags).status == 0
    assert read("output.png").std() > 10


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        (["--device", "gpu"], ["device='gpu'", "cpu"]),
        (["--device", "cuda:99"], ["device='cuda:99' is not available", "cpu"]),
        (["--memory", "8"], ["no unit", "8GiB"]),
        (["--cache-dir", __file__], ["is a file"]),
        (["--dtype", "fp8"], ["--dtype", "bf16"]),
        (["--steps", "0"], ["--steps", "at least 1"]),
        (["--height", "1k"], ["--height", "whole number"]),
        (["--seed", 2**64], ["--seed", "2^64"]),
        (["--guidance-scale", "nan"], ["--guidance-scale"]),
        (["--memory", "8,5 GB"], ["comma", "8.5 GB"]),
        (["--height", "1024X1024"], ["--height", "whole number"]),
        (["--size", "1024X1024"], ["unknown arguments: --size"]),
        (["--prompt", "caf\udce9"], ["--prompt", "not UTF-8"]),
        (["--model", " "], ["not a path", "Hub id"]),
        (["--lora", "./absent/"], ["--lora", "does not exist"]),
        (["--lora", "~no-such-user/a.safetensors"], ["--lora", "home directory"]),
        (["--lora", "x" * 300], ["--lora", "too long"]),
        (["--output", "~no-such-user/a.png"], ["--output", "home directory"]),
        (["--output", "fox.txt"], ["fox.txt", ".png", ".mp4"]),
        (["--output", "fox"], ["no known format"]),
        (["--output", "."], ["is a folder"]),
        (["--output", "absent/fox.png"], ["absent does not exist"]),
        (["--output", f"{__file__}/fox.png"], ["cannot write", "choose another --output"]),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_is_looked_for(flags, parts, hotplate_command):
    assert hotplate_command("generate", "--model", "./absent", *flags).failed_with(*parts)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("family", "flags", "part"),
    [
        ("sd15", ["--frames", 9], "takes no --frames"),
        ("sd15", ["--output", "fox.mp4"], "makes an image"),
        ("wan", ["--output", "fox.png"], "makes a video"),
        ("flux", ["--negative-prompt", "snow"], "ignores --negative-prompt"),
    ],
)
def test_what_the_model_cannot_do_is_refused(family, flags, part, generate, no_slow_work):
    assert generate(family, *flags).failed_with(part)


def test_a_prompt_is_needed_exactly_where_it_is_taken(
    hotplate_command, saved_pipeline, saved_ddpm, no_slow_work
):
    without = hotplate_command("generate", "--model", saved_pipeline("sd15"))
    assert without.failed_with("needs a prompt", "--prompt")
    unwanted = hotplate_command("generate", "--model", saved_ddpm, "--prompt", "a frog")
    assert unwanted.failed_with("takes no --prompt")


def test_the_pipelines_own_refusal_is_one_message(generate):
    assert generate("sd15", "--height", 30).failed_with("multiples of 8")


@pytest.mark.slow
def test_in_the_background_it_draws_at_once_and_says_what_is_pending(generate, tmp_path):
    flags = ("--compile", "background", "--cache-dir", tmp_path / "empty")
    outcome = generate("flux", *flags, compile=True)
    assert re.search(r"^programs +0 built .*, [1-9]\d* pending$", outcome.out, re.MULTILINE)
    assert "pending builds end here" in outcome.out and "wrote " in outcome.out


@pytest.mark.native
def test_a_missing_compiler_is_one_message(generate, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    outcome = generate("sd15", "--cache-dir", tmp_path / "empty", compile=True)
    assert outcome.failed_with("no-such-compiler", "--no-compile")


def test_an_overflow_is_reported_and_not_written(hotplate_command, tmp_path):
    pipe = tiny.pipeline("sd15")
    pipe.vae.decoder.conv_in.weight.data *= 1e6
    pipe.save_pretrained(tmp_path / "model")
    flags = ("--dtype", "fp16", "--no-compile", *SMALL)
    outcome = hotplate_command("generate", "--model", tmp_path / "model", *flags)
    assert outcome.status == 1
    assert "--dtype bf16" in outcome.err
    assert not list(Path().iterdir())


def test_a_write_that_fails_leaves_the_old_file(generate, monkeypatch):
    def fill_the_disk(image, path, **options):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    Path("fox.png").write_bytes(b"old")
    monkeypatch.setattr(Image.Image, "save", fill_the_disk)
    outcome = generate("sd15", "--output", "fox.png")
    assert outcome.status == 1
    assert "cannot write fox.png (No space left on device)" in outcome.err
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"fox.png": b"old"}


def test_loras_with_scales_equal_plain_diffusers(generate, tmp_path):
    pipe = tiny.pipeline("sd15")
    files = [tiny.write_lora(pipe, tmp_path / f"my: {s}.safetensors", seed=s) for s in range(2)]
    assert (
        generate("sd15", "--seed", 1, "--lora", files[0], "--lora", f"{files[1]}:-0.5").status == 0
    )
    for name, file in zip("ab", files, strict=True):
        pipe.load_lora_weights(file, adapter_name=name)
    pipe.set_adapters(["a", "b"], [1, -0.5])
    call = {"num_inference_steps": 2, "height": 32, "width": 48}
    expected = pipe("a red fox", generator=torch.Generator().manual_seed(1), **call).images[0]
    assert same(read("output.png"), np.asarray(expected).astype(int))
    assert not same(read("output.png"), plain("sd15", 1))
    assert generate("sd15", "--lora", f"{files[0]}:strong").failed_with("'strong' is not a scale")
    assert generate("sd15", "--lora", "absent.safetensors:1").failed_with("does not exist")
    assert generate("flux", "--lora", files[0]).failed_with("my: 0.safetensors", "no layer")


def test_a_cache_interval_shows_in_the_report(generate):
    outcome = generate("sd15", "--seed", 1, "--cache-interval", 2, "--cache-block-id", 1)
    assert "DeepCache" in outcome.out and not same(read("output.png"), plain("sd15", 1))
    assert generate("sd15", "--cache-interval", 0).failed_with("--cache-interval=0", "from 1 up")


def test_flags_are_read_as_people_type_them(hotplate_command, saved_pipeline, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("my model").symlink_to(saved_pipeline("sd15"))
    tiny.write_lora(tiny.pipeline("sd15"), "my lora.safetensors")
    flags = {"--model": " ~/my model/ ", "--device": " CPU ", "--dtype": " FP32\r"}
    flags |= {"--memory": "8gb", "--cache-dir": "~/my cache/", "--output": "~/my fox.PNG\r"}
    flags |= {"--lora": " ~/my lora.safetensors : 0\r", "--seed": " 7"}
    outcome = hotplate_command("generate", "--no-compile", *SMALL, *sum(flags.items(), ()))
    assert outcome.status == 0, outcome.err
    assert same(read("my fox.PNG"), plain("sd15", 7))


def test_a_pipe_is_not_replaced_by_a_file(generate, no_slow_work):
    os.mkfifo("pipe")
    assert generate("sd15", "--quantize", "INT8", "--calibration-json", "pipe").failed_with(
        "a pipe"
    )
    assert Path("pipe").is_fifo()
