"""OpenVINO and ncnn as peers. The tests that run them skip where they are not installed."""

import importlib.util
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import diffusers
import pytest
import torch
from benching import settings

from hotplate.bench import random_models, runtimes


def needs(*packages):
    is_missing = not all(map(importlib.util.find_spec, packages))
    return pytest.mark.skipif(is_missing, reason=f"needs {' and '.join(packages)}")


OPENVINO, NCNN = needs("openvino"), needs("ncnn", "pnnx")
each_runtime = pytest.mark.parametrize(
    "runtime", [pytest.param("openvino", marks=OPENVINO), pytest.param("ncnn", marks=NCNN)]
)


def test_nothing_that_we_declare_or_advise_installs_openvinos_telemetry(monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert "openvino" not in str([project["dependencies"], project["optional-dependencies"]])
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "pip install --no-deps openvino" in runtimes.why_skipped("openvino", settings())


@OPENVINO
@pytest.mark.slow
def test_a_telemetry_package_that_is_installed_is_not_imported(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('imported')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}

    def errors(module):
        command = [sys.executable, "-c", f"import {module}"]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert "imported" in errors("openvino").stderr
    assert errors("hotplate.bench.runtimes.openvino").returncode == 0


def test_a_runtime_that_does_not_apply_says_why():
    assert "CPU only" in runtimes.why_skipped("ncnn", settings(device=torch.device("cuda")))
    assert "torchao" in runtimes.why_skipped("openvino-streams", settings(weights="int8"))


def test_streams_share_the_batch_and_the_threads_evenly():
    assert [runtimes.streams("ncnn-streams", batch, 4) for batch in (1, 2, 5, 8)] == [1, 2, 1, 4]
    assert runtimes.streams("ncnn", 8, 4) == 1


@each_runtime
@pytest.mark.slow
def test_a_batch_runs_whole_and_in_streams_and_is_converted_once(
    runtime, bench, saved_ddpm, tmp_path, monkeypatch
):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    flags = ("--work-dir", tmp_path, "--skip-cold", "--contenders", runtime, f"{runtime}-streams")
    whole, split = bench(saved_ddpm, "--batch", 4, *flags).rows("speed").values()
    assert (whole["notes"], split["notes"]) == ([], ["2 streams"])
    for row in (whole, split):
        assert row["figures"]["error"] < 2e-5 and "cold_build_s" in row["figures"]

    for figures in bench(saved_ddpm, "--batch", 4, *flags).figures("speed").values():
        assert "cold_build_s" not in figures and figures["first_step_s"] > 0
    (other,) = bench(saved_ddpm, "--batch", 3, *flags).figures("speed").values()
    assert other["error"] < 2e-5 and "cold_build_s" in other


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runtime", "model"),
    [
        pytest.param("openvino", "sd15", marks=OPENVINO),
        pytest.param("openvino", "flux", marks=OPENVINO),
        pytest.param("ncnn", "sd15", marks=NCNN),  # it lacks an operation of FLUX's rope
    ],
)
def test_random_models_convert(runtime, model, bench, monkeypatch):
    def narrow(settings):
        if model == "flux":
            return random_models.flux_skeleton(settings, num_attention_heads=1)
        return diffusers.UNet2DConditionModel(
            block_out_channels=(32, 32),
            layers_per_block=1,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=768,
        )

    monkeypatch.setattr(random_models, "skeleton", narrow)
    run = bench(model, "--depth", 1, "--height", 32, "--width", 48, "--contenders", runtime)
    assert run.rows("speed")[runtime]["reason"] is None
    assert run.figures("speed")[runtime]["error"] < 2e-5


@each_runtime
@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "most_error"), [("fp32", 2e-5), ("bf16", 0.1)])
def test_a_lone_vae_converts(runtime, dtype, most_error, bench, saved_pipeline, tmp_path):
    flags = ("--height", 16, "--width", 24, "--dtype", dtype, "--work-dir", tmp_path)
    run = bench(saved_pipeline("sd15") / "vae", *flags, "--contenders", runtime)
    assert run.figures("speed")[runtime]["error"] < most_error
    if runtime == "ncnn":  # the settings that make it faster have taken effect
        (graph,) = tmp_path.rglob("*.ncnn.param")
        layers = graph.read_text().splitlines()
        assert any(layer.startswith("SDPA") for layer in layers)
        assert [x for x in layers if x.startswith("Convolution")][-1].endswith("=4,3,24,16,3")
