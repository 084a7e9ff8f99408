"""Switching between two checkpoints of the denoiser, beside diffusers' `.to()`."""

import dataclasses
from collections.abc import Iterator

import torch

from hotplate.bench import meters, workload
from hotplate.bench.results import Figures, Row, Target, best, ratio
from hotplate.bench.runner import Runner
from hotplate.bench.settings import Job, Settings


def measure(job: Job) -> Iterator[Figures]:
    settings, device = job.settings, job.settings.device
    on_cpu, ours = device == workload.HOST, job.contender == "hotplate"
    libraries = meters.library_bytes(device, settings.dtype)
    pair = [workload.load(job, workload.HOST, checkpoint=index) for index in range(2)]
    size = meters.weight_bytes(pair[0].denoiser)
    yield {"weight_bytes": size}

    def switch() -> None:
        pair.reverse()
        pair[1].denoiser.to("cpu")
        pair[0].denoiser.to(device)

    def switch_and_step() -> torch.Tensor:
        switch()
        return pair[0].step()

    for work in pair if ours else []:
        # Without a budget a CPU has no second copy to swap. This one holds one checkpoint.
        work.job = dataclasses.replace(job, memory=size * 5 // 4 if on_cpu else None)
        work.accelerate(work.denoiser)
    first, before = pair[1], torch.stack([switch_and_step().cpu() for _ in range(2)])
    step = meters.steady_seconds(device, pair[0].step, settings)
    figures = {"step_s": step}
    if not on_cpu:  # where `.to()` has nothing to move, and the step does the copying
        figures["switch_s"] = meters.median_seconds(device, switch, settings.rounds)
    figures["switch_and_step_s"] = meters.median_seconds(device, switch_and_step, settings.rounds)
    host = meters.host_bytes() - libraries
    if ours:  # at seconds a swap, the peer would take a quarter of an hour
        meters.seconds(device, switch_and_step, settings.swaps)
        figures["host_growth_bytes"] = meters.host_bytes() - libraries - host
    if pair[0] is first:
        switch()
    after = torch.stack([switch_and_step().cpu() for _ in range(2)])
    drift = (after.float() - before.float()).norm() / before.float().norm()
    yield figures | {"drift": drift.item(), "host_bytes": host}


def run(runner: Runner) -> Iterator[Row]:
    for contender in runner.contenders("swap"):
        if contender == "plain" and runner.settings.device == workload.HOST:
            yield Row(contender, reason="needs an accelerator")
            continue
        row = runner.measure("swap", contender)
        if size := row.figures.get("weight_bytes"):
            row.add_ratio("host_to_weights_ratio", "host_bytes", 2 * size)
            row.figures["link_s"] = link = size / runner.link_speed
            row.add_ratio("switch_to_link_ratio", "switch_s", link)
        yield row


def targets(rows: list[Row], settings: Settings) -> list[Target]:
    def ours(figure: str) -> float | None:
        return best(rows, figure, "hotplate")

    overlapped = ratio(ours("switch_and_step_s"), max(ours("link_s") or 0, ours("step_s") or 0))
    growth = ratio(ours("host_growth_bytes"), ours("weight_bytes"))
    return [
        Target("switch / link time", ours("switch_to_link_ratio"), 1.2),
        Target("switch and step / longer of link time and step", overlapped, 1.2),
        Target("drift of the output", ours("drift"), 0),
        Target("host RAM / weights", ours("host_to_weights_ratio"), 1.1),
        Target(f"growth of host RAM over {settings.swaps} swaps / one checkpoint", growth, 0.01),
    ]
