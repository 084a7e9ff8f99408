"""Calibrated quantization beside float and torchao: calibration time, step, size and quality."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import hotplate
from hotplate.bench import encoders, meters, peers, quality, workload
from hotplate.bench.harness import Harness, remove_folder
from hotplate.bench.results import Figures, Row
from hotplate.bench.settings import QUANTIZED, TORCHAO, BenchJob, Settings
from hotplate.bench.workload import Workload
from hotplate.errors import HotplateError
from hotplate.hf import calling
from hotplate.reports import Calibration


def run(harness: Harness, contenders: Sequence[str]) -> Iterator[Row]:
    remove_folder(_calibration_folder(harness.folder))  # so that calibrating is timed
    reference = Row("hotplate")
    for contender in contenders:
        if reason := _why_skipped(contender, harness.settings):
            yield Row(contender, reason=reason, skipped=True)
            continue
        wants_outputs = contender == "hotplate" or reference.output is not None
        row = harness.measure(partial(measure, wants_outputs=wants_outputs), contender)
        reference = row if contender == "hotplate" else reference
        compare_to_float(row, reference, harness.settings)
        yield row


def compare_to_float(row: Row, reference: Row, settings: Settings) -> None:
    row.compare(reference, quality.psnr if settings.is_pipeline else quality.rms_error)
    row.add_ratio("step_to_float_ratio", "step_s", reference.figures.get("step_s"))
    row.add_ratio("weight_to_float_ratio", "weight_bytes", reference.figures.get("weight_bytes"))


def _why_skipped(contender: str, settings: Settings) -> str | None:
    if not contender.startswith("hotplate") and not settings.compile:
        return "needs torch.compile; drop --no-compile"
    return peers.missing("torchao") if contender in TORCHAO else None


def measure(job: BenchJob, wants_outputs: bool) -> Iterator[Figures]:
    settings = job.settings
    work = workload.load(job, settings.device, keep_pipe=True)
    if job.contender == QUANTIZED:
        yield {"calibration_s": meters.seconds(settings.device, lambda: calibrate(work))}
        if work.pipe is None:
            yield {"note": "calibrated on one sample, where a pipeline has twelve"}
        if settings.compile:
            work.accelerate(work.whole)
            _start(work)
    elif job.is_hotplate:
        work.accelerate(work.whole)
    else:
        if job.contender in TORCHAO:
            peers.torchao_quantize(work.denoiser, options_of(job).format, tune_compiler=True)
        peers.torch_compile(work.denoiser, job.contender, settings.device)
        if work.pipe is not None:
            work.pipe.to(settings.device)
    yield {"step_s": work.step_seconds(), "weight_bytes": work.weight_bytes()}
    yield from workload.notes(job, work.denoiser)

    # torch.compile alone changes no weight, so whole images of it would show nothing.
    if wants_outputs and (work.pipe is None or not job.contender.startswith("compile")):
        work.save_output(outputs := work.sample_outputs())
        if job.contender == "hotplate":
            kind = "random inputs" if work.pipe is None else "images"
            kind = encoders.input_kind(work.denoiser) if settings.is_encoder else kind
            yield {"note": f"the reference, on {len(outputs)} {kind} that calibration does not see"}


def options_of(job: BenchJob) -> hotplate.Quantize:
    """The settings' `Quantize`, with calibrations kept where `run` empties them."""
    assert job.settings.quantize is not None
    return dataclasses.replace(job.settings.quantize, cache_dir=_calibration_folder(job.folder))


def calibrate(work: Workload, quantize: hotplate.Quantize | None = None) -> Calibration:
    """Quantize without compiling, from the stored calibration if there is one."""
    work.accelerate(work.whole, quantize=quantize or options_of(work.job), compile=False)
    _start(work)
    for calibration in hotplate.report(work.denoiser).calibration.values():
        return calibration
    raise HotplateError("the model's blocks have no float layer to quantize")


def _calibration_folder(folder: Path) -> Path:
    return folder / "calibration"


def _start(work: Workload) -> None:
    """Make the shortest call that calibrates, or that reads a stored calibration."""
    if work.pipe is None:
        work.step()
    else:
        arguments = workload.pipeline_arguments(work.pipe, work.job.settings)
        calling.run_to_first_step(work.pipe, arguments)
