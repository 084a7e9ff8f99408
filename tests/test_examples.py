"""The scripts in examples/, on tiny checkpoints. Each test asserts what its script is about."""

import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import standin
import tiny
import torch
from helpers import FLOAT32_TOLERANCE, deep_cache, distance
from PIL import Image
from torchao import quantization

import hotplate
from hotplate.bundle import bundled_cache
from hotplate.programs import program_cache
from hotplate.residency.backends import BACKENDS

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Run a script as `python` would on a machine with no GPU, and return its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return SimpleNamespace(**runpy.run_path(str(EXAMPLES / name), run_name="__main__"))

    return run


def saved(pipe, folder):
    pipe.save_pretrained(folder)
    return folder


def distance_of(file, image):
    """From a PNG to an image that is rounded as the PNG was."""
    pixels = np.asarray(Image.open(file))
    assert pixels.shape == image.shape[-3:]
    return distance(pixels, (image * 255).round()) / 255


def assert_shows(file, image):
    assert distance_of(file, image) < FLOAT32_TOLERANCE / 50


def programs(report):
    """Whether a program is built or loaded depends on the tests that ran before."""
    return report.programs_built + report.programs_loaded


@pytest.mark.slow
def test_checkpoints_take_turns_and_share_their_programs(run, capsys):
    plains = [tiny.pipeline("sdxl", seed) for seed in range(3)]
    folders = [saved(plain, f"sdxl-{seed}") for seed, plain in enumerate(plains)]
    budget = 3 * sum(weight.nbytes for weight in plains[0].unet.parameters()) // 2
    script = run("rotate_checkpoints.py", "--models", *folders, "--memory", budget, "--steps", 3)

    assert distance_of("rotation-0.png", tiny.generate(plains[0])) > FLOAT32_TOLERANCE
    for plain in plains:
        deep_cache(plain, 3, "up_blocks.1")
    for request, plain in enumerate(plains * 2):
        assert_shows(f"rotation-{request}.png", tiny.generate(plain, seed=request))
    first, *others = reports = [hotplate.report(pipe) for pipe in script.pipes.values()]
    assert programs(first) > 0 and [programs(report) for report in others] == [0, 0]
    assert first.plan["unet"].device_bytes == 0 < others[-1].plan["unet"].device_bytes
    assert all(r.peak_device_bytes <= budget and not r.eager_blocks for r in reports)
    assert "sdxl-2: 0 programs built" in capsys.readouterr().out


def test_a_worker_needs_no_checkpoint_no_cache_and_no_compiler(run, monkeypatch):
    plain, prompts = tiny.pipeline("sdxl"), ["a", "a snowy owl", "a red fox in the deep snow"]
    run("build_once.py", "build", "bundle", "--model", saved(plain, "sdxl"))

    shutil.rmtree("sdxl")
    monkeypatch.setenv("HOTPLATE_CACHE", "empty-cache")
    monkeypatch.setattr(bundled_cache, "_caches", {})
    monkeypatch.setattr(program_cache, "CompilePool", lambda *_: pytest.fail("the worker compiles"))
    program_cache.program_cache_for.cache_clear()
    worker = run("build_once.py", "work", "bundle", *prompts, "--steps", 3)

    for index, image in enumerate(tiny.generate(plain, prompts)):
        assert_shows(f"worker-{index}.png", image)
    report = hotplate.report(worker.pipe)
    assert report.programs_built == 0 < report.programs_loaded and not report.eager_blocks
    assert all(folder.name == "checks" for folder in Path("empty-cache").glob("*"))


@pytest.mark.slow
def test_torchao_weights_stream_through_compiled_blocks(run):
    plain, budget = tiny.pipeline("qwen"), 1 << 20
    with torch.random.fork_rng(devices=[]):  # deep enough to outgrow a budget that suits the VAE
        torch.manual_seed(0)
        config = plain.transformer.config
        plain.transformer = type(plain.transformer).from_config(config, num_layers=8).eval()
    how = ("--memory", budget, "--size", 32, "--steps", 3)
    script = run("qwen_torchao.py", "--model", saved(plain, "qwen"), *how)

    call = {"prompt": script.prompt, "height": 32, "width": 32, "max_sequence_length": 512}
    assert distance_of("qwen.png", tiny.generate(plain, **call)) > FLOAT32_TOLERANCE / 5
    int8 = quantization.Int8WeightOnlyConfig(set_inductor_config=False)
    quantization.quantize_(plain.transformer, int8)
    assert_shows("qwen.png", tiny.generate(plain, **call))
    report = hotplate.report(script.pipe)
    assert report.compiled_blocks > 8 and not report.eager_blocks
    assert report.streamed_bytes_per_step > 0
    assert report.peak_device_bytes <= budget < report.plan["transformer"].weight_bytes


@pytest.mark.slow
def test_the_second_offloaded_call_stays_on_its_device(run, monkeypatch):
    monkeypatch.delitem(BACKENDS, standin.TYPE)  # a device that hotplate has never heard of
    folder = saved(tiny.pipeline("sdxl"), "sdxl")
    with pytest.warns(hotplate.HotplateWarning, match="has no compiler"):
        script = run("offload_without_cuda.py", standin.DEVICE, "--model", folder, "--steps", 2)

    plain = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.float16)
    for call in range(2):
        assert distance_of(f"offload-{call}.png", tiny.generate(plain, seed=call, steps=2)) == 0
    report, device = hotplate.report(script.pipe), standin.model
    assert report.device == str(standin.DEVICE)
    assert device.allocated < 10_000 and device.peak < report.weight_bytes
    assert device.copied_bytes > 2 * report.plan["unet"].weight_bytes


@pytest.mark.slow
def test_another_size_calibrates_and_builds_nothing(run, monkeypatch, capsys):
    monkeypatch.setattr("hotplate.quantize.quantizer._BACKWARD_PASSES", 4)
    # Under 128 pixels the deepest feature map is too small for some layers to get a program.
    plain, sizes = tiny.pipeline("sdxl"), ("--warm-up", 128, 128, "--size", 160, 128)
    script = run("quantize_any_size.py", "--model", saved(plain, "sdxl"), *sizes, "--steps", 3)

    report = hotplate.report(script.pipe)
    assert report.quantized and report.calibration == script.warm.calibration
    assert programs(report) == programs(script.warm) and not report.eager_blocks
    assert "0 programs built at 160x128" in capsys.readouterr().out
    error = distance_of("quantized.png", tiny.generate(plain, width=160, height=128))
    assert FLOAT32_TOLERANCE < error < 0.01
