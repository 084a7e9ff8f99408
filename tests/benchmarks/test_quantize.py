"""The checks of calibration that the project adds to the quantize suite."""

import diffusers
import numpy as np
import pytest
import tiny
import torch
import transformers

import hotplate
from benchmarks import layer_ranking
from benchmarks.__main__ import main


def judged(bench, model, *flags):
    run = bench(model, "--suites", "quantize", *flags, command=main)
    return run.figures("quantize"), run.targets("quantize"), run.printed


@pytest.mark.slow
def test_a_pipelines_figures_are_those_that_a_user_would_measure(bench, saved_ddpm):
    flags = ("--no-compile", "--draws", 2, "--rank-correlation", 2, "--quality-level", 4)
    rows, targets, printed = judged(bench, saved_ddpm, *flags)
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
    share = ours["weight_bytes"] / size  # flat buffers are padded a little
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
    rows, targets, printed = judged(bench, tmp_path / "model", *flags)
    ours = rows["hotplate-quantized"]
    assert 1e-4 < ours["error"] < 0.1
    assert ours["weight_to_float_ratio"] < 1
    assert rows["hotplate-random"]["error"] == ours["error"]  # both take every layer
    assert targets["rank correlation"]["value"] > 0.7
    assert f"on 2 {kind}" in printed
    assert "calibrated on one sample" in printed


def test_spearman_sees_only_order_and_shares_ties():
    assert layer_ranking.spearman([1, 2, 3], [1000, 10, 9]) == pytest.approx(-1)
    assert layer_ranking.spearman([1, 2, 3, 4], [5, 5, 6, 70]) == pytest.approx(0.9**0.5)
