"""Calibrated quantization, beside float, a random choice of layers, and torchao."""

import dataclasses
import random
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import hotplate
from hotplate.bench import encoders, layer_ranking, meters, peers, quality, workload
from hotplate.bench.results import Figures, Row, Target, best, ratio
from hotplate.bench.runner import Runner
from hotplate.bench.settings import RANDOM_MODELS, Job, Settings
from hotplate.bench.workload import Workload
from hotplate.errors import HotplateError
from hotplate.hf import loading
from hotplate.quantize.formats import has_fast_matmul
from hotplate.reports import Calibration

_FLOAT, _QUANTIZED, _RANDOM = "hotplate", "hotplate-quantized", "hotplate-random"
_TORCHAO = ("torchao-regional", "torchao-whole")
_PEERS = (*_TORCHAO, "compile-whole", "compile-tuned")
# Shares of the best peer, from an H100's times in ms: the target's, and that peer's.
_H100_STEPS = {"flux": 78 / 103.1, "sdxl": 24 / 33.9}
_CALIBRATION_SECONDS = {"sdxl": 30, "flux": 60}


def measure(job: Job) -> Iterator[Figures]:
    work = workload.load(job, job.settings.device, keep_pipe=True)
    contenders = {_FLOAT: _measure_float, _QUANTIZED: _measure_quantized, _RANDOM: _measure_random}
    yield from contenders.get(job.contender, _measure_peer)(work)


def _measure_float(work: Workload) -> Iterator[Figures]:
    work.accelerate(work.whole)
    yield from _measure_step(work)
    outputs = work.unseen_outputs()
    np.save(work.job.output_file, outputs[None])
    kind = "images" if work.pipe else "random inputs"
    if work.job.settings.is_encoder:
        kind = encoders.describe(work.denoiser)
    yield {"note": f"the reference, on {len(outputs)} {kind} that calibration does not see"}


def _measure_quantized(work: Workload) -> Iterator[Figures]:
    settings, options = work.job.settings, _options(work.job)
    work.accelerate(work.whole, quantize=options, compile=False)
    yield {"calibration_s": meters.seconds(settings.device, lambda: _start(work))}
    calibration = _calibration(work)
    yield {"note": str(calibration)}
    if work.pipe is None:
        yield {"note": "calibrated on one sample, where a pipeline has twelve"}
    if settings.compile:
        work.accelerate(work.whole)
        _start(work)
    yield from _measure_step(work)
    if _FLOAT in settings.contenders:
        np.save(work.job.output_file, work.unseen_outputs()[None])
    if settings.rank_correlation:
        estimates = {x.name: x.error for x in calibration.layers if x.error is not None}
        work.accelerate(work.whole, compile=False)
        exact, used, had = layer_ranking.exact_errors(
            work, list(estimates), settings.rank_correlation
        )
        yield {"rank_correlation": layer_ranking.spearman(list(estimates.values()), exact)}
        yield {"note": f"exact errors of {len(exact)} layers on {used} of {had} samples"}


def _measure_random(work: Workload) -> Iterator[Figures]:
    """Uncompiled, since only its quality counts and every draw would build other programs."""
    options = _options(work.job)
    work.accelerate(work.whole, quantize=options, compile=False)
    _start(work)
    calibration = _calibration(work)
    if not calibration.saved_bytes:
        yield {"note": "calibration chose no layer, so there is nothing to match"}
        return
    prefix = f"{loading.denoiser_name(work.pipe)}." if work.pipe else ""
    sizes, outputs = [], []
    for seed in range(work.job.settings.draws):
        include = [prefix + name for name in random_layers(calibration, seed)]
        drawn = dataclasses.replace(options, quality_level=0, include=include)
        work.accelerate(work.whole, quantize=drawn, compile=False)
        _start(work)
        outputs.append(work.unseen_outputs())
        sizes.append(hotplate.report(work.denoiser).weight_bytes)
    np.save(work.job.output_file, np.stack(outputs))
    yield {"weight_bytes": round(statistics.mean(sizes)), "note": f"mean of {len(sizes)} draws"}


def _measure_peer(work: Workload) -> Iterator[Figures]:
    settings = work.job.settings
    if work.job.contender in _TORCHAO:
        peers.torchao_quantize(work.denoiser, _options(work.job).format, tune_compiler=True)
    peers.torch_compile(work.denoiser, work.job.contender, settings.device)
    step = meters.steady_seconds(settings.device, work.step, settings)
    yield {"step_s": step, "weight_bytes": meters.weight_bytes(work.denoiser)}
    if work.pipe is None and _FLOAT in settings.contenders:
        np.save(work.job.output_file, work.unseen_outputs()[None])


def _measure_step(work: Workload) -> Iterator[Figures]:
    settings = work.job.settings
    step = meters.steady_seconds(settings.device, work.step, settings)
    yield {"step_s": step, "weight_bytes": hotplate.report(work.denoiser).weight_bytes}
    yield from workload.eager_note(work.denoiser, settings)


def _options(job: Job) -> hotplate.Quantize:
    assert job.settings.quantize is not None
    return dataclasses.replace(job.settings.quantize, cache_dir=_calibrations(job.folder))


def _calibrations(folder: Path) -> Path:
    return folder / "calibration"


def _start(work: Workload) -> None:
    """The least call that calibrates, or that reads a stored calibration."""
    if work.pipe is None:
        work.step()
    else:
        arguments = workload.pipeline_arguments(work.pipe, work.job.settings)
        loading.run_to_first_step(work.pipe, arguments)


def _calibration(work: Workload) -> Calibration:
    for calibration in hotplate.report(work.denoiser).calibration.values():
        return calibration
    raise HotplateError("the model's blocks have no float layer to quantize")


def random_layers(calibration: Calibration, seed: int) -> list[str]:
    """Layers in a random order, until they save as many bytes as the calibrated choice."""
    layers = [layer for layer in calibration.layers if layer.saved_bytes > 0]
    random.Random(seed).shuffle(layers)
    names, missing = [], calibration.saved_bytes
    for layer in layers:
        if layer.saved_bytes < 2 * missing:  # taking it brings the total closer
            names.append(layer.name)
            missing -= layer.saved_bytes
    return names


def run(runner: Runner) -> Iterator[Row]:
    settings = runner.settings
    shutil.rmtree(_calibrations(runner.folder), ignore_errors=True)
    base, reference = Row(_FLOAT), None
    for contender in runner.contenders("quantize"):
        # Random weights have no layers that matter more than others.
        if contender == _RANDOM and (settings.model in RANDOM_MODELS or reference is None):
            continue
        if obstacle := _obstacle(contender, settings):
            yield Row(contender, reason=obstacle)
            continue
        row = runner.measure("quantize", contender)
        file = Job(settings, runner.folder, contender).output_file
        outputs = np.load(file) if file.exists() else None
        if contender == _FLOAT:
            base, reference = row, outputs
        elif outputs is not None and reference is not None:
            judge = quality.psnr if settings.is_pipeline else quality.relative_error
            row.figures |= judge(outputs, reference)
        row.add_ratio("step_to_float_ratio", "step_s", base.figures.get("step_s"))
        row.add_ratio("weight_to_float_ratio", "weight_bytes", base.figures.get("weight_bytes"))
        yield row


def _obstacle(contender: str, settings: Settings) -> str | None:
    if contender in _PEERS and not settings.compile:
        return "needs torch.compile; drop --no-compile"
    return peers.missing("torchao") if contender in _TORCHAO else None


def targets(rows: list[Row], settings: Settings) -> Iterator[Target]:
    def ours(figure: str) -> float | None:
        return best(rows, figure, _QUANTIZED)

    if settings.is_pipeline:
        decibels, chance = ours("psnr_db"), best(rows, "psnr_db", _RANDOM)
        lead = None if decibels is None or chance is None else decibels - chance
        share = ratio(ours("weight_to_float_ratio"), 4 / settings.dtype.itemsize)
        yield Target("PSNR in dB", decibels, 35, at_least=True)
        yield Target("dB above a random choice", lead, 6, at_least=True)
        yield Target("bytes / fp32 bytes", share, 0.45)
    if limit := _CALIBRATION_SECONDS.get(settings.model):
        seconds = ours("calibration_s") if settings.is_full_size else None
        yield Target("seconds to calibrate at full size (set for an H100)", seconds, limit)
    else:
        yield Target("rank correlation", ours("rank_correlation"), 0.9, at_least=True)
    yield Target("step / best torchao", ratio(ours("step_s"), best(rows, "step_s", *_TORCHAO)), 1)
    share = _H100_STEPS.get(settings.model) if settings.is_full_size else None
    if settings.device == workload.HOST:
        share = 0.5 if settings.is_pipeline and has_fast_matmul("int8", settings.device) else None
    if share:
        yield Target(
            "step / best peer", ratio(ours("step_s"), best(rows, "step_s", *_PEERS)), share
        )
