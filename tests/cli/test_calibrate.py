"""`hotplate calibrate`, and the quantization flags that it shares with `generate`."""

import json
import re
from pathlib import Path

import diffusers
import numpy as np
import pytest
import tiny
import torch
from PIL import Image

import hotplate
from hotplate.quantize.calibration import store
from hotplate.quantize.calibration.measure import ErrorMeter

INT8 = ("--device", "cpu", "--quantize", "int8")


@pytest.fixture(autouse=True)
def empty_cache(runtime, tmp_path, monkeypatch):
    monkeypatch.setenv("HOTPLATE_CACHE", str(tmp_path / "cache"))


def forbid_calibrating(monkeypatch):
    monkeypatch.setattr(ErrorMeter, "__init__", lambda *_: pytest.fail("it calibrated again"))


def read_json(name):
    return json.loads(Path(name).read_text(), parse_constant=pytest.fail)


@pytest.mark.slow
def test_generate_and_python_use_what_calibrate_stored(
    hotplate_command, saved_pipeline, monkeypatch
):
    flags = ("--model", saved_pipeline("sd15"), *INT8, "--quality-level", 2)
    with monkeypatch.context() as patch:
        patch.setattr(diffusers.AutoencoderKL, "decode", lambda *_, **__: pytest.fail("an image"))
        outcome = hotplate_command("calibrate", *flags, "--height", 32, "--width", 32)
    assert outcome.status == 0
    forbid_calibrating(monkeypatch)

    pipe = diffusers.DiffusionPipeline.from_pretrained(saved_pipeline("sd15"))
    hotplate.accelerate(pipe, quantize=hotplate.Quantize("int8", 2), compile=False)
    expected = tiny.generate(pipe, steps=2)[0]
    calibration = hotplate.report(pipe).calibration["unet"]
    assert calibration.saved_bytes > 0
    assert outcome.out.startswith(f"unet: {calibration}\n  calibrated in ")

    image = ("--prompt", "a red fox", "--steps", 2, "--seed", 0, "--no-compile")
    generated = hotplate_command("generate", *flags, *image, "--calibration-json", "a.json")
    assert f"unet: {calibration}" in generated.out
    assert read_json("a.json")["unet"]["error"] == calibration.error
    with Image.open("output.png") as written:
        assert np.abs(np.asarray(written) - 255 * expected).max() < 0.51
    assert "calibrated before" in hotplate_command("calibrate", *flags).out


@pytest.mark.native
def test_it_needs_no_compiler(hotplate_command, saved_ddpm, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert hotplate_command("calibrate", "--model", saved_ddpm, *INT8).status == 0


@pytest.mark.slow
def test_a_compiled_run_uses_it_too(hotplate_command, saved_ddpm, monkeypatch):
    hotplate_command("calibrate", "--model", saved_ddpm, *INT8)
    forbid_calibrating(monkeypatch)
    outcome = hotplate_command("generate", "--model", saved_ddpm, *INT8, "--steps", 1)
    assert outcome.status == 0
    assert re.search(r"blocks +[1-9]\d* compiled, 0 eager", outcome.out)


def test_flags_reach_the_choice_and_the_files_show_it(hotplate_command, saved_ddpm):
    flags = ["--quantize", "INT8", "--exclude", "up_blocks", "--conv-mae-threshold", 0.5]
    flags += ["--linear-compute-density-threshold", "inf", "--compute-density-threshold", 20]
    flags += ["--calibration-dir", "kept", "--plot-calibrate-info", "--device", "cpu"]
    flags += ["--calibration-json", "a.json", "--calibration-plot", "a.html"]
    outcome = hotplate_command("calibrate", "--model", saved_ddpm, *flags)
    unet = read_json("a.json")["unet"]
    assert unet["thresholds"] == {"conv": [0.5, 20], "linear": [None, None]}
    chosen = [layer for layer in unet["layers"] if layer["quantized"]]
    assert 0 < unet["saved_bytes"] == sum(layer["saved_bytes"] for layer in chosen)
    for layer in chosen:
        assert (layer["kind"], layer["mae"] <= 0.5, layer["density"] >= 20) == ("conv", True, True)
        assert "up_blocks" not in layer["name"]
    assert unet["summary"] in outcome.out
    assert Path("a.html").read_text().count('<circle class="quantized"') == len(chosen)
    assert sorted(path.suffix for path in Path("kept").iterdir()) == [".html", ".json"]
    assert sorted(path.name for path in Path().iterdir()) == ["a.html", "a.json", "kept"]


@pytest.mark.parametrize("command", ["calibrate", "generate"])
@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        (["--quantize", "int3"], ["--quantize", "fp8"]),
        (["--quantize", "FP8"], ["cpu has no fp8", "int8"]),
        (["--quality-level", 8], ["--quality-level 8 is out of range"]),
        (["--quality-level", "high"], ["--quality-level", "high"]),
        (["--compute-density-threshold", -1], ["--compute-density-threshold -1", "0 or more"]),
        (["--linear-mae-threshold", "nan"], ["--linear-mae-threshold nan", "0 to 1"]),
        (["--calibration-dir", __file__], ["--calibration-dir", "is a file"]),
        (["--calibration-json", "absent/a.json"], ["absent does not exist"]),
        (["--calibration-plot", "."], ["--calibration-plot . is a folder"]),
        (["--calibration-plot", "a", "--calibration-json", "./a"], ["written twice"]),
    ],
)
def test_a_bad_value_is_refused_before_the_model_loads(command, flags, parts, hotplate_command):
    outcome = hotplate_command(command, "--model", "./absent", *INT8, *flags)
    assert outcome.failed_with(*parts)
    assert outcome.status == 2
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "flags", [["--quality-level", 0], ["--plot-calibrate-info"], ["--calibration-json", "a.json"]]
)
def test_a_flag_of_quantization_needs_a_format(flags, hotplate_command):
    outcome = hotplate_command("generate", "--model", "./absent", *flags)
    assert outcome.failed_with(flags[0], "without --quantize")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "part"),
    [
        (["--include", "nowhere"], "'nowhere' matches no"),
        (["--exclude", "unet"], "left to quantize"),
        (["--calibration-prompts", "a frog"], "takes no --calibration-prompts"),
        (["--height", 64], "takes no --height"),
    ],
)
def test_what_does_not_fit_the_model_is_one_message(flags, part, hotplate_command, saved_ddpm):
    assert hotplate_command("calibrate", "--model", saved_ddpm, *INT8, *flags).failed_with(part)


@pytest.mark.gpu
def test_it_calibrates_on_cuda(hotplate_command, saved_pipeline):
    format = "FP8" if torch.cuda.get_device_capability() >= (8, 9) else "INT8"
    flags = ("--model", saved_pipeline("flux"), "--device", "cuda", "--quantize", format)
    outcome = hotplate_command("calibrate", *flags, "--height", 64, "--width", 64)
    assert f"linears in {format.lower()}" in outcome.out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_file_may_be_saved_again_on_windows_but_not_edited(encoding, tmp_path):
    file, record = tmp_path / "a.json", store.Record(ranges={"layer": 1.5})
    store.update(file, record)
    text = file.read_text()
    file.write_text(text, encoding, newline="\r\n")
    assert store.read(file) == record
    file.write_text(text.replace("1.5", "2.5"), encoding)
    with pytest.warns(hotplate.HotplateWarning, match=r"a\.json is unreadable, edited"):
        assert store.read(file) == store.Record()
