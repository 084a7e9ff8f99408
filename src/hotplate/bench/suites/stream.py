"""A step under a memory budget, beside diffusers' group offloading and cache-dit."""

from collections.abc import Iterator

import torch

import hotplate
from hotplate.bench import meters, peers, quality, workload
from hotplate.bench.results import Figures, Row, Target, best, ratio
from hotplate.bench.runner import Runner
from hotplate.bench.settings import Job, Settings

_CACHE_DIT = ("cache-dit", "cache-dit-compiled")


def measure(job: Job) -> Iterator[Figures]:
    settings, device = job.settings, job.settings.device
    counted = device.type in ("cuda", "xpu")  # their allocators keep statistics
    libraries = meters.library_bytes(device, settings.dtype)
    work = workload.load(job, device if job.contender == "plain" else workload.HOST)
    size = meters.weight_bytes(work.denoiser)
    peaks = {"peak_bytes": 0, "reserved_bytes": 0}

    def watched_step() -> None:
        # Read after every step, since hotplate may restart the count to measure activations.
        work.step()
        if counted:
            allocated = torch.accelerator.max_memory_allocated(device)
            peaks["peak_bytes"] = max(peaks["peak_bytes"], allocated)
            peaks["reserved_bytes"] = torch.accelerator.memory_reserved(device)

    def forget_peak() -> None:
        if counted:
            torch.accelerator.empty_cache()
            torch.accelerator.reset_peak_memory_stats(device)

    forget_peak()
    if job.contender == "hotplate":
        work.accelerate(work.denoiser)
    elif job.contender != "plain":
        if job.memory is None:
            peers.group_offload(work.denoiser, device, work.step)
        else:
            peers.cache_dit_offload(work.denoiser, device, work.step, job.memory)
        if job.contender != "cache-dit":
            peers.compile_blocks(work.denoiser)
        work.step()
        forget_peak()  # only hotplate promises to keep to a budget while it compiles
    meters.seconds(device, watched_step, meters.WARM_UP_STEPS)
    step = meters.median_seconds(device, work.step, settings.rounds, settings.round_steps)
    watched_step()
    work.save_output()
    figures: Figures = {"step_s": step, **(peaks if counted else {})}
    if job.contender == "hotplate":
        report = hotplate.report(work.denoiser)
        figures["peak_bytes"] = max(peaks["peak_bytes"], report.peak_device_bytes)
        figures["streamed_bytes"] = report.streamed_bytes_per_step
    yield figures | {"weight_bytes": size, "host_bytes": meters.host_bytes() - libraries}


def run(runner: Runner) -> Iterator[Row]:
    budgets, compute = runner.budgets(), None
    for contender in runner.contenders("stream"):
        if obstacle := _obstacle(contender, runner.settings.device):
            yield Row(contender, reason=obstacle)
            continue
        memories: list[int | None] = [] if contender in _CACHE_DIT else [None]
        for memory in memories + (budgets if contender in ("hotplate", *_CACHE_DIT) else []):
            row = runner.measure("stream", contender, memory)
            row.add_ratio("host_to_weights_ratio", "host_bytes", row.figures.get("weight_bytes"))
            runner.compare(row, "plain", error=quality.distance)
            streamed = row.figures.get("streamed_bytes")
            if memory is None and streamed == 0:
                compute = row.figures["step_s"]
            elif memory is not None and streamed is not None:
                runner.compare(row, "hotplate", error_to_resident=quality.distance)
                row.figures["link_s"] = link = streamed / runner.link_speed
                row.add_ratio("step_to_bound_ratio", "step_s", compute and max(compute, link))
            yield row


def _obstacle(contender: str, device: torch.device) -> str | None:
    if contender == "group-offload" and device.type not in ("cuda", "xpu"):
        return "needs an accelerator with streams"
    if contender in _CACHE_DIT and device.type != "cuda":
        return "needs a CUDA device"
    return peers.missing("cache-dit") if contender in _CACHE_DIT else None


def targets(rows: list[Row], settings: Settings) -> Iterator[Target]:
    for row in rows:
        if row.contender != "hotplate" or row.memory is None:
            continue
        ours, step = row.figures.get, row.figures.get("step_s")
        # The case in which we claim to be twice as fast, and not only faster.
        headline = (settings.model, settings.weights, row.memory) == ("flux", "float8", 8 << 30)
        group = ratio(step, best(rows, "step_s", "group-offload"))
        cache_dit = ratio(step, best(rows, "step_s", *_CACHE_DIT, memory=row.memory))
        for name, value, limit in (
            ("step / longer of resident step and link time", ours("step_to_bound_ratio"), 1.1),
            ("step / group-offload", group, 0.5 if headline else 1),
            ("step / best cache-dit", cache_dit, 1),
            ("peak / budget", ratio(ours("peak_bytes"), row.memory), 1),
            ("host RAM / weights", ours("host_to_weights_ratio"), 1.1),
            ("error to resident", ours("error_to_resident"), 0),
        ):
            yield Target(f"{row.label}: {name}", value, limit)
