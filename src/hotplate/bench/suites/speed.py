"""Cold build, first step of a new process, and steady step, beside other compilers and runtimes."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

import hotplate
from hotplate.bench import meters, peers, quality, runtimes, turns, workload
from hotplate.bench.harness import Harness, LiveJob, remove_folder
from hotplate.bench.results import Figures, Row
from hotplate.bench.settings import AUTOTUNED, RUNTIMES, TORCH_COMPILE, BenchJob, Settings
from hotplate.bench.worker import Running

# The settings that compiled code depends on. A cache is warm only for those that filled it.
_MODEL = ("model", "variant", "depth", "dtype", "weights", "device")
_INPUTS = ("height", "width", "batch", "prompt", "scheduler")


def run(harness: Harness, contenders: Sequence[str]) -> Iterator[Row]:
    """On a CPU, a row gets its step after it is yielded, when its group has taken its turns."""
    contenders = [each for each in contenders if not _repeats_a_row(harness, each, contenders)]
    rows: Iterable[Row] = (_cold_row(harness, contender) for contender in contenders)
    if harness.settings.device == workload.HOST:
        rows = list(rows)  # while no sleeping worker holds RAM
    plain = Row("plain")
    if "plain" not in contenders and not set(contenders).isdisjoint(RUNTIMES):
        plain = harness.measure(measure_output, "plain", title="speed, reference")
    with turns.Turns(harness, "hotplate" if "hotplate" in contenders else contenders[0]) as timing:
        for row in rows:
            if row.reason is None:
                job = _start_warm(harness, row, timing)
                row, plain = job.row, job.row if row.contender == "plain" else plain
                _check_output(job, plain, harness.settings)
                timing.add(job)
            yield row


def _repeats_a_row(harness: Harness, contender: str, contenders: Sequence[str]) -> bool:
    """Whether a contender is a variant that comes to the same as another one, in this run."""
    settings = harness.settings
    if contender == AUTOTUNED and "hotplate" in contenders:
        return settings.device.type != "cuda" or settings.compile is not True
    if contender.endswith("-streams") and RUNTIMES[contender] in contenders:
        batch, threads = harness.facts["denoiser"]["batch"], harness.facts["hardware"]["threads"]
        return settings.device != workload.HOST or runtimes.streams(contender, batch, threads) == 1
    return False


def _options(harness: Harness, contender: str) -> dict[str, Any]:
    return {"compile": "max"} if contender == AUTOTUNED and harness.settings.compile else {}


def _stamp(harness: Harness, contender: str) -> Path | None:
    """The file that marks a contender's cache as warm, and holds its last peak of RAM.

    None if the contender has no cache.
    """
    settings, job = harness.settings, harness.job(contender, options=_options(harness, contender))
    if contender == "plain" or (job.is_hotplate and not settings.compile):
        return None
    versions = harness.facts["versions"] | ({} if job.is_hotplate else {"hotplate": None})
    key = [versions, harness.facts["hardware"]["threads"]]
    key += [getattr(settings, name) for name in _MODEL + _INPUTS]
    return job.cache_folder / f"warm-{hashlib.sha256(repr(key).encode()).hexdigest()}"


def _cold_row(harness: Harness, contender: str) -> Row:
    """Run a contender with empty caches, unless it has none or they are to be kept."""
    if contender in RUNTIMES and (reason := runtimes.why_skipped(contender, harness.settings)):
        return Row(contender, reason=reason, skipped=True)
    if (stamp := _stamp(harness, contender)) is None:
        return Row(contender)
    # A converted model is right only for the settings of its stamp.
    if harness.settings.skips_cold(contender) and (stamp.exists() or contender not in RUNTIMES):
        return Row(contender)
    remove_folder(stamp.parent)
    options = _options(harness, contender)
    row = harness.measure(measure_cold, contender, options=options, title="speed, cold")
    if row.reason is None:
        stamp.write_text(str(row.figures.pop(turns.PEAK)))
    return row


def _start_warm(harness: Harness, cold: Row, timing: turns.Turns) -> LiveJob:
    """Start a new process with the caches as they are, and leave it waiting for its turns."""
    contender, stamp = cold.contender, _stamp(harness, cold.contender)
    peak = int(stamp.read_text()) if stamp is not None and stamp.exists() else None
    timing.make_room(peak)
    measurement = measure_runtime if contender in RUNTIMES else measure
    job = harness.start(measurement, contender, options=_options(harness, contender))
    row = job.row
    row.figures = cold.figures | row.figures
    if stamp is not None and peak is None and row.figures.pop("first_step_s", None):
        row.notes.append("no first step: its cache was cold")
    if stamp is not None and job.is_paused:
        stamp.write_text(str(row.figures[turns.PEAK]))
    return job


def _check_output(job: LiveJob, plain: Row, settings: Settings) -> None:
    """Fail a row whose output is not that of plain diffusers. It keeps no times."""
    row, limit = job.row, quality.most_error(settings)
    if row.output is None or row is plain:
        return
    if plain.output is None:
        if plain.reason is not None:
            row.notes.append("output not checked, since plain failed")
        return
    if row.output.shape != plain.output.shape:
        job.fail(f"wrong output: its shape is {row.output.shape}, and not {plain.output.shape}")
        return
    row.compare(plain, quality.error)
    if row.figures["error"] > limit:
        job.fail(f"wrong output: its error is {row.figures['error']:.2g}, over {limit:g}")


def measure_output(job: BenchJob) -> Iterator[Figures]:
    workload.save_output(job, workload.load(job, job.settings.device).step())
    yield {}


def measure_cold(job: BenchJob) -> Iterator[Figures]:
    yield {"cold_build_s": _first_step_seconds(workload.load(job, job.settings.device))}
    yield {turns.PEAK: meters.peak_host_bytes()}


def measure(job: BenchJob) -> Running:
    settings, device = job.settings, job.settings.device
    work = workload.load(job, device, keep_pipe=True)
    first = _first_step_seconds(work)
    if job.is_hotplate and hotplate.report(work.denoiser).programs_built:
        yield {"note": "no first step: it built programs"}
    else:
        yield {"first_step_s": first}
    yield from _steady_steps(job, work.step)
    yield from workload.notes(job, work.denoiser)

    if work.pipe is not None:
        if job.is_hotplate:
            work.accelerate(work.pipe)
        else:
            work.pipe.to(device)
        draw = partial(workload.call_pipeline, work.pipe, settings)
        draw()
        yield {"image_s": meters.median_seconds(device, draw, min(settings.rounds, 3))}


def measure_runtime(job: BenchJob) -> Running:
    """Run the model that `measure_cold` converted. Diffusers' own is not loaded."""
    model = runtimes.ConvertedModel(job)
    yield {"first_step_s": meters.seconds(workload.HOST, model.step)}
    yield from ({"note": note} for note in model.notes())
    yield from _steady_steps(job, model.step)


def _steady_steps(job: BenchJob, step: Callable[[], torch.Tensor]) -> Running:
    device = job.settings.device
    workload.save_output(job, meters.warm_up(device, step))
    yield from turns.take(step_s=partial(meters.seconds, device, step, job.settings.round_steps))


def _first_step_seconds(work: workload.Workload) -> float:
    """Time the contender's setup together with its first step."""
    job, device = work.job, work.job.settings.device

    def set_up_and_step() -> None:
        if job.contender in RUNTIMES:
            (model := runtimes.ConvertedModel(job)).convert(work)
            model.step()
            return
        if job.is_hotplate:
            work.accelerate(work.denoiser)
        elif job.contender in TORCH_COMPILE:
            peers.torch_compile(work.stepped, job.contender, device)
        work.step()

    return meters.seconds(device, set_up_and_step)
