"""The quantize suite, with two checks of calibration: a random choice, and exact errors."""

import dataclasses
import random
import statistics
from collections.abc import Iterator, Sequence

import torch

from benchmarks import layer_ranking
from benchmarks.settings import RANDOM_LAYERS, project
from hotplate.bench import workload
from hotplate.bench.harness import Harness
from hotplate.bench.results import Figures, Row
from hotplate.bench.settings import QUANTIZED, RANDOM_MODELS, BenchJob
from hotplate.bench.suites import quantize
from hotplate.hf import calling
from hotplate.reports import Calibration


def run(harness: Harness, contenders: Sequence[str]) -> Iterator[Row]:
    settings, reference = project(harness.settings), Row("hotplate")
    for row in quantize.run(harness, [each for each in contenders if each != RANDOM_LAYERS]):
        reference = row if row.contender == "hotplate" else reference
        if row.contender == QUANTIZED and row.reason is None and settings.rank_correlation:
            row.extend(harness.measure(measure_ranking, QUANTIZED, title="rank correlation"))
        yield row
    # Random weights have no layers that matter more than others.
    is_trained = settings.model not in RANDOM_MODELS
    if RANDOM_LAYERS in contenders and is_trained and reference.output is not None:
        row = harness.measure(measure_random, RANDOM_LAYERS)
        quantize.compare_to_float(row, reference, settings)
        yield row


def measure_ranking(job: BenchJob) -> Iterator[Figures]:
    """Correlate calibration's estimate of each layer's error with the exact error."""
    work = workload.load(job, job.settings.device, keep_pipe=True)
    layers = quantize.calibrate(work).layers
    estimates = {layer.name: layer.error for layer in layers if layer.error is not None}
    work.accelerate(work.whole, compile=False)  # which puts the float weights back
    most = project(job.settings).rank_correlation or 1
    exact, used, had = layer_ranking.exact_errors(work, list(estimates), most)
    yield {"rank_correlation": layer_ranking.spearman(list(estimates.values()), exact)}
    yield {"note": f"exact errors of {len(exact)} layers on {used} of {had} samples"}


def measure_random(job: BenchJob) -> Iterator[Figures]:
    """Quantize layers drawn at random. Uncompiled, since every draw would build other programs."""
    work = workload.load(job, job.settings.device, keep_pipe=True)
    calibration = quantize.calibrate(work)
    if not calibration.saved_bytes:
        yield {"note": "calibration chose no layer, so there is nothing to match"}
        return
    prefix = f"{calling.denoiser_name(work.pipe)}." if work.pipe else ""
    sizes, outputs = [], []
    for seed in range(project(job.settings).draws):
        include = [prefix + name for name in random_layers(calibration, seed)]
        drawn = dataclasses.replace(quantize.options_of(job), quality_level=0, include=include)
        quantize.calibrate(work, drawn)
        outputs.append(work.sample_outputs())
        sizes.append(work.weight_bytes())
    work.save_output(torch.stack(outputs))
    yield {"weight_bytes": round(statistics.mean(sizes)), "note": f"mean of {len(sizes)} draws"}


def random_layers(calibration: Calibration, seed: int) -> list[str]:
    """Take layers in a random order, until they save as many bytes as the calibrated choice."""
    layers = [layer for layer in calibration.layers if layer.saved_bytes > 0]
    random.Random(seed).shuffle(layers)
    names, missing = [], calibration.saved_bytes
    for layer in layers:
        if layer.saved_bytes < 2 * missing:  # taking it brings the total closer
            names.append(layer.name)
            missing -= layer.saved_bytes
    return names
