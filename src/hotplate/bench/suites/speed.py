"""Cold build, first step of a new process, and steady step, beside torch.compile."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import hotplate
from hotplate.bench import meters, peers, quality, workload
from hotplate.bench.harness import Harness, remove_folder
from hotplate.bench.results import Figures, Row
from hotplate.bench.settings import AUTOTUNED, TORCH_COMPILE, BenchJob

# The settings that compiled code depends on. A cache is warm only for those that filled it.
_MODEL = ("model", "variant", "depth", "dtype", "weights", "device")
_INPUTS = ("height", "width", "batch", "prompt", "scheduler")


def run(harness: Harness, contenders: Sequence[str]) -> Iterator[Row]:
    settings, plain = harness.settings, Row("plain")
    if "hotplate" in contenders and (
        settings.device.type != "cuda" or settings.compile is not True
    ):
        contenders = [each for each in contenders if each != AUTOTUNED]  # it would be the same row
    for contender in contenders:
        options = {"compile": "max"} if contender == AUTOTUNED and settings.compile else {}
        row = _cold_and_warm(harness, contender, options)
        plain = row if contender == "plain" else plain
        row.add_ratio("step_to_plain_ratio", "step_s", plain.figures.get("step_s"))
        row.compare(plain, quality.error)
        yield row


def _cold_and_warm(harness: Harness, contender: str, options: dict[str, Any]) -> Row:
    """Run a contender with empty caches, and then again in a new process."""
    settings, job = harness.settings, harness.job(contender, options=options)
    if not (settings.compile if job.is_hotplate else contender in TORCH_COMPILE):
        return harness.measure(measure, contender)
    key = [harness.facts["versions"], [getattr(settings, name) for name in _MODEL + _INPUTS]]
    warmed = job.cache_folder / f"warm-{hashlib.sha256(repr(key).encode()).hexdigest()}"
    cold = Row(contender)
    if not settings.skip_cold:
        remove_folder(job.cache_folder)
        cold = harness.measure(measure_cold, contender, options=options, title="speed, cold")
        if cold.reason is not None:
            return cold
        warmed.touch()
    row = harness.measure(measure, contender, options=options)
    row.figures = cold.figures | row.figures
    if not warmed.exists() and row.figures.pop("first_step_s", None):
        row.notes.append("no first step: its cache was cold")
    if "step_s" in row.figures:
        warmed.touch()
    return row


def measure_cold(job: BenchJob) -> Iterator[Figures]:
    yield {"cold_build_s": _first_step_seconds(workload.load(job, job.settings.device))}


def measure(job: BenchJob) -> Iterator[Figures]:
    settings, device = job.settings, job.settings.device
    work = workload.load(job, device, keep_pipe=True)
    first = _first_step_seconds(work)
    if job.is_hotplate and hotplate.report(work.denoiser).programs_built:
        yield {"note": "no first step: it built programs"}
    else:
        yield {"first_step_s": first}
    step = work.step_seconds()
    work.save_output(work.step())
    yield {"step_s": step}
    yield from workload.notes(job, work.denoiser)

    if work.pipe is not None:
        if job.is_hotplate:
            work.accelerate(work.pipe)
        else:
            work.pipe.to(device)
        draw = partial(workload.call_pipeline, work.pipe, settings)
        draw()
        yield {"image_s": meters.median_seconds(device, draw, min(settings.rounds, 3))}


def _first_step_seconds(work: workload.Workload) -> float:
    """Time the contender's setup together with its first step."""
    job, device = work.job, work.job.settings.device

    def set_up_and_step() -> None:
        if job.is_hotplate:
            work.accelerate(work.denoiser)
        elif job.contender in TORCH_COMPILE:
            peers.torch_compile(work.denoiser, job.contender, device)
        work.step()

    return meters.seconds(device, set_up_and_step)
