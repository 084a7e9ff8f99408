"""The quantize and scale suites. Their jobs run in this process, which saves their imports."""

import json
from pathlib import Path

import diffusers
import numpy as np
import pytest
import tiny
import torch
import transformers

import hotplate
from hotplate.bench import layer_ranking, random_models, worker
from hotplate.bench.results import Row, render
from hotplate.bench.runner import Runner
from hotplate.bench.settings import Settings
from hotplate.bench.suites import quantize

QUICK = ("--device", "cpu", "--steps", 2, "--rounds", 1, "--round-steps", 1, "--samples", 2)


@pytest.fixture
def bench(hotplate_command, monkeypatch):
    """Return a suite's rows and targets by name, and what was printed."""
    monkeypatch.setattr(Runner, "_work", lambda self, contender, title, *job: worker.main(*job))
    monkeypatch.setattr("hotplate.bench.meters.link_speed", lambda device: 1e9)

    def run(model, *flags, suite="quantize"):
        flags = ("--model", model, "--suites", suite, "--json", "a.json", *QUICK, *flags)
        outcome = hotplate_command("bench", *flags)
        assert outcome.status == 0
        table = json.loads(Path("a.json").read_text())["suites"][suite]
        rows = {Row(**row).label: row["figures"] for row in table["rows"]}
        return rows, {target["name"]: target for target in table["targets"]}, outcome.out

    return run


@pytest.mark.slow
def test_a_pipelines_figures_are_those_that_a_user_would_measure(bench, saved_ddpm):
    flags = ("--no-compile", "--draws", 2, "--rank-correlation", 2, "--quality-level", 4)
    rows, targets, printed = bench(saved_ddpm, *flags)
    ours, chance = rows["hotplate-quantized"], rows["hotplate-random"]

    pipe = diffusers.DiffusionPipeline.from_pretrained(saved_ddpm)
    size = sum(weight.nbytes for weight in pipe.unet.parameters())

    def images():
        generators = (torch.Generator().manual_seed(seed) for seed in (1, 2))
        return np.stack([pipe(1, each, 2, output_type="np")[0] for each in generators])

    reference = images()
    hotplate.accelerate(pipe, quantize=hotplate.Quantize("int8", 4), compile=False)
    decibels = -10 * np.log10(np.square(images() - reference).reshape(2, -1).mean(1))
    assert ours["psnr_db"] == pytest.approx(decibels.mean(), abs=0.01)
    assert ours["worst_psnr_db"] == pytest.approx(decibels.min(), abs=0.01)
    assert ours["weight_bytes"] == hotplate.report(pipe).weight_bytes < size
    assert str(hotplate.report(pipe).calibration["unet"]) in printed
    assert chance["weight_bytes"] == pytest.approx(ours["weight_bytes"], rel=0.2)
    share = ours["weight_bytes"] / size  # packs are padded a little
    assert targets["bytes / fp32 bytes"]["value"] == pytest.approx(share, rel=0.02)
    assert targets["dB above a random choice"]["value"] == ours["psnr_db"] - chance["psnr_db"]
    assert 0.8 < targets["rank correlation"]["value"] < 1
    assert "on 2 of 12 samples" in printed
    assert targets["step / best torchao"]["met"] is None
    assert "drop --no-compile" in printed


@pytest.mark.parametrize("kind", ["sentences", "drawn pictures"])
def test_an_encoder_is_judged_on_other_inputs(kind, bench, tmp_path):
    if kind == "sentences":
        pipe = tiny.pipeline("flux")
        pipe.text_encoder_2.save_pretrained(tmp_path / "model")
        pipe.tokenizer_2.save_pretrained(tmp_path / "model")
    else:
        torch.manual_seed(0)
        config = transformers.Dinov2Config(num_attention_heads=2, patch_size=56, **tiny.LAYERS)
        transformers.Dinov2Model(config).save_pretrained(tmp_path / "model")
    flags = ("--no-compile", "--draws", 1, "--quality-level", 0, "--rank-correlation")
    rows, targets, printed = bench(tmp_path / "model", *flags)
    ours = rows["hotplate-quantized"]
    assert 1e-4 < ours["error"] < 0.1
    assert ours["weight_to_float_ratio"] < 1
    assert rows["hotplate-random"]["error"] == ours["error"]  # both take every layer
    assert targets["rank correlation"]["value"] > 0.7
    assert f"on 2 {kind}" in printed
    assert "calibrated on one sample" in printed


@pytest.mark.slow
def test_a_lone_denoiser_is_timed_beside_torchao(bench, monkeypatch):
    def small_flux(settings):
        with torch.device("meta"):
            return diffusers.FluxTransformer2DModel(
                num_layers=1, num_single_layers=1, num_attention_heads=1, guidance_embeds=True
            )

    monkeypatch.setattr(random_models, "skeleton", small_flux)
    monkeypatch.setattr(torch.nn.Module, "compile", lambda *_, **__: None)
    monkeypatch.setattr("hotplate.bench.meters.WARM_UP_STEPS", 1)
    names = ("hotplate", "hotplate-quantized", "hotplate-random", "torchao-whole")
    rows, targets, _ = bench("flux", "--height", 32, "--width", 32, "--contenders", *names)
    ours, theirs = rows["hotplate-quantized"], rows["torchao-whole"]
    assert "hotplate-random" not in rows
    assert theirs["weight_to_float_ratio"] < 0.3
    assert 0 < ours["error"] < theirs["error"] < 0.1
    assert [target["value"] for target in targets.values()] == [
        None,  # not at full size
        ours["step_s"] / theirs["step_s"],
    ]


def test_a_whole_image_is_timed_in_bf16_without_a_vae(bench, saved_ddpm):
    flags = ("--dtype", "bf16", "--no-compile", "--contenders", "plain", "hotplate")
    rows, _, _ = bench(saved_ddpm, *flags, suite="speed")
    assert [figures["image_s"] > 0 for figures in rows.values()] == [True, True]


@pytest.mark.slow
def test_scale_holds_each_operation_to_the_growth_of_its_job(bench, monkeypatch):
    monkeypatch.setattr("hotplate.bench.meters.WARM_UP_STEPS", 1)
    monkeypatch.setattr("hotplate.bench.suites.scale._TIMES", 2)
    rows, targets, _ = bench("flux", "--depth", 1, "--no-compile", suite="scale")
    ours, plain = (rows[f"{name}, blocks: save"] for name in ("hotplate", "plain"))
    assert ours["tenfold_to_plain_ratio"] == ours["tenfold_s"] / plain["tenfold_s"]
    assert targets["blocks: save, growth"]["value"] == ours["tenfold_s"] / ours["usual_s"]
    assert (len(rows), len(targets)) == (23, 13)
    assert [name for name, target in targets.items() if target["limit"] == 1.25] == [
        "checkpoints: switch and step, growth",
        "checkpoints: step, growth",
        "LoRAs: load one more, growth",
        "LoRAs: switch and step, growth",
        "LoRAs: step with one, growth",
    ]


def test_targets_are_met_and_missed_in_the_right_direction():
    ours = {"psnr_db": 36, "weight_to_float_ratio": 0.8, "rank_correlation": 0.85, "step_s": 2}
    rows = [
        Row("hotplate-quantized", figures=ours),
        Row("hotplate-random", figures={"psnr_db": 31}),
        Row("torchao-regional", figures={"step_s": 1}),
        Row("torchao-whole", figures={"step_s": 4}),
    ]
    given = {"model": "some/pipeline", "dtype": torch.bfloat16}
    settings = Settings(**dict.fromkeys(Settings.__annotations__) | given)
    targets = list(quantize.targets(rows, settings))
    verdicts = [(36, True), (5, False), (0.4, True), (0.85, False), (2, False)]
    assert [(target.value, target.met) for target in targets] == verdicts
    assert "PSNR in dB = 36, at least 35" in render("quantize", rows, targets)


def test_spearman_sees_only_order_and_shares_ties():
    assert layer_ranking.spearman([1, 2, 3], [1000, 10, 9]) == pytest.approx(-1)
    assert layer_ranking.spearman([1, 2, 3, 4], [5, 5, 6, 70]) == pytest.approx(0.9**0.5)


@pytest.mark.parametrize(
    ("flags", "part"),
    [
        (["--suites", "speed", "--quality-level", 0], "add --suites quantize"),
        (["--quantize", "FP8"], "has no fp8"),
        (["--quality-level", 9], "--quality-level 9 is out of range"),
        (["--weights", "int8"], "drop --weights"),
        (["--model", "facebook/dinov2-small", "--height", 64], "takes no --height"),
    ],
)
def test_bad_input_gives_one_message(flags, part, hotplate_command):
    usual = ("--model", "sdxl", "--device", "cpu", "--suites", "quantize")
    assert hotplate_command("bench", *usual, *flags).failed_with(part)
