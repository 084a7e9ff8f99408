"""A step under a memory budget, beside diffusers' group offloading and cache-dit."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

import hotplate
from hotplate.bench import meters, peers, quality, turns, workload
from hotplate.bench.harness import Harness
from hotplate.bench.results import Figures, Row
from hotplate.bench.settings import CACHE_DIT, BenchJob
from hotplate.bench.worker import Running


def run(harness: Harness, contenders: Sequence[str]) -> Iterator[Row]:
    """On a CPU, a row gets its step after it is yielded, when all have taken their turns."""
    rows: list[Row] = []
    with turns.Turns(harness, "hotplate") as timing:

        def started(contender: str, memory: int | None, case: str | None = None) -> Row:
            timing.make_room()
            timing.add(job := harness.start(measure, contender, memory, case=case))
            rows.append(row := job.row)
            row.add_ratio("host_to_weights_ratio", "host_bytes", row.figures.get("weight_bytes"))
            row.compare(next((r for r in rows if r.contender == "plain"), None), quality.error)
            return row

        resident, budgeted = None, []
        for contender in contenders:
            if reason := _why_skipped(contender, harness.settings.device):
                yield Row(contender, reason=reason, skipped=True)
                continue
            if contender not in CACHE_DIT:
                yield (row := started(contender, None))
            if contender == "hotplate":
                resident = row
                if "derived_bytes" in row.figures:
                    # A budget of just the weights streams nothing, and leaves as little room for
                    # the derived weights of faster algorithms as any smaller one.
                    yield (resident := started(contender, row.figures["stored_bytes"], "resident"))
            for memory in harness.budgets() if contender in ("hotplate", *CACHE_DIT) else ():
                budgeted.append(started(contender, memory))
                yield budgeted[-1]
    for row in budgeted:
        if resident and {"step_s", "streamed_bytes"} <= row.figures.keys():
            _compare_to_resident(row, resident, harness.link_speed)


def _compare_to_resident(row: Row, resident: Row, link_speed: float) -> None:
    """Add the step's ratio to its lower bound: the longer of computing and of copying."""
    if resident.memory is not None and row.memory is not None and row.memory > resident.memory:
        return  # it streams nothing, and may have room for other algorithms
    row.compare(resident, partial(quality.error, name="error_to_resident"))
    row.figures["link_s"] = link = row.figures["streamed_bytes"] / link_speed
    # The model may not fit the device.
    if resident.figures.get("streamed_bytes") == 0 and "step_s" in resident.figures:
        row.add_ratio("step_to_bound_ratio", "step_s", max(resident.figures["step_s"], link))


def _why_skipped(contender: str, device: torch.device) -> str | None:
    if contender == "group-offload" and device.type not in ("cuda", "xpu"):
        return "needs an accelerator with streams"
    if contender in CACHE_DIT and device.type != "cuda":
        return "needs a CUDA device"
    return peers.missing("cache-dit") if contender in CACHE_DIT else None


def measure(job: BenchJob) -> Running:
    settings, device = job.settings, job.settings.device
    libraries = meters.library_bytes(device, settings.dtype)
    work = workload.load(job, device if job.contender == "plain" else workload.HOST)
    size = meters.weight_bytes(work.denoiser)
    peak = meters.PeakMemory(device)
    if job.is_hotplate:
        work.accelerate(work.denoiser)
    elif job.contender != "plain":
        _offload_with_peer(work)
        peak = meters.PeakMemory(device)  # only hotplate promises a budget while it compiles

    def watched_step() -> None:
        work.step()
        peak.read()

    meters.seconds(device, watched_step, meters.WARM_UP_STEPS + 1)
    work.save_output(work.step())
    figures: Figures = {}
    if peak.is_counted:
        figures |= {"peak_bytes": peak.allocated, "reserved_bytes": peak.reserved}
    if job.is_hotplate:
        report = hotplate.report(work.denoiser)
        figures["peak_bytes"] = max(peak.allocated, report.peak_device_bytes)
        figures["streamed_bytes"] = report.streamed_bytes_per_step
        if derived := sum(each.derived_bytes for each in report.plan.values()):
            figures |= {"stored_bytes": report.weight_bytes, "derived_bytes": derived}
    yield figures | {"weight_bytes": size, "host_bytes": meters.host_bytes() - libraries}
    yield from workload.notes(job, work.denoiser)
    yield from turns.take(step_s=lambda: meters.seconds(device, work.step, settings.round_steps))


def _offload_with_peer(work: workload.Workload) -> None:
    job, device = work.job, work.job.settings.device
    if job.memory is None:
        peers.group_offload(work.denoiser, device, work.step)
    else:
        peers.cache_dit_offload(work.denoiser, device, work.step, job.memory)
    if job.contender != "cache-dit":
        peers.compile_blocks(work.denoiser)
    work.step()
