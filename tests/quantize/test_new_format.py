"""A weight format is one file and one line, and every feature then takes it."""

from pathlib import Path

import numpy as np
import pytest
import tiny
import toy_format
from helpers import Stack, distance, rows

import hotplate
from hotplate import cli
from hotplate.hf import calibration_samples
from hotplate.quantize import formats, quantizer
from hotplate.quantize_options import FORMATS

ROOT = Path(__file__).parents[2]
SMALL = {"height": 32, "width": 32, "steps": 2}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(FORMATS, "sqrt8", "toy_format:Sqrt8")  # the one line
    monkeypatch.setattr(calibration_samples, "STEPS", 1)
    monkeypatch.setattr(quantizer, "_BACKWARD_PASSES", 1)


def test_it_compiles_streams_takes_a_lora_and_goes_into_a_bundle(tmp_path):
    plain = tiny.pipeline("flux")
    wanted = hotplate.Quantize("sqrt8", quality_level=0, prompts="a", cache_dir=tmp_path / "c")
    pipe = hotplate.accelerate(tiny.pipeline("flux"), quantize=wanted, memory="0.9MiB")
    image = tiny.generate(pipe, **SMALL)
    assert 1e-5 < distance(image, tiny.generate(plain, **SMALL)) < 0.02
    report = hotplate.report(pipe.transformer)
    assert set(report.quantized.values()) == {"sqrt8"}
    assert report.compiled_blocks and report.eager_blocks == {}
    assert report.streamed_bytes_per_step and report.peak_device_bytes <= report.memory

    hotplate.save(pipe, tmp_path / "bundle")
    loaded = hotplate.load(tmp_path / "bundle")
    assert np.array_equal(tiny.generate(loaded, **SMALL), image)
    assert set(hotplate.report(loaded).quantized.values()) == {"sqrt8"}

    for each in (plain, loaded):
        each.load_lora_weights(tiny.write_lora(plain, tmp_path / "lora.safetensors"))
    adapted = tiny.generate(loaded, **SMALL)
    assert distance(adapted, tiny.generate(plain, **SMALL)) < distance(adapted, image) / 3
    assert hotplate.report(loaded.transformer).eager_blocks == {}


def test_its_name_is_an_option_and_a_flag(capsys):
    model = hotplate.accelerate(Stack(), quantize="sqrt8", compile=False)
    model(rows())
    assert set(hotplate.report(model).quantized.values()) == {"sqrt8"}
    with pytest.raises(SystemExit):
        cli.main(["generate", "--help"])
    assert "sqrt8" in capsys.readouterr().out


def test_a_bundle_in_an_unknown_format_is_refused(tmp_path):
    pipe = tiny.pipeline("flux")
    wanted = hotplate.Quantize("sqrt8", quality_level=0, prompts="a", cache_dir=tmp_path / "c")
    tiny.generate(hotplate.accelerate(pipe, quantize=wanted, compile=False), **SMALL)
    hotplate.save(pipe, tmp_path / "bundle")
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(FORMATS, "sqrt8")
        with pytest.raises(hotplate.HotplateError, match="'sqrt8'"):
            hotplate.load(tmp_path / "bundle")


class Clashing(toy_format.Sqrt8):
    parts = ("data", "peak")


def test_a_part_cannot_have_the_name_of_a_tensors_attribute(monkeypatch):
    monkeypatch.setattr(toy_format, "Clashing", Clashing, raising=False)
    monkeypatch.setitem(FORMATS, "clashing", "toy_format:Clashing")
    with pytest.raises(TypeError, match="a part 'data'"):
        formats.get_format("clashing")


def test_the_guide_shows_this_very_format():
    guide = (ROOT / "docs/internals/weight-formats.md").read_text()
    assert Path(toy_format.__file__).read_text() in guide
