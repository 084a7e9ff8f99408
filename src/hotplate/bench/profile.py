"""Where a steady step goes: in products, in attention, and in the rest."""

import re
from collections import Counter
from collections.abc import Iterator

import torch
from torch.autograd import DeviceType

from hotplate.bench import meters, workload
from hotplate.bench.results import Figures, Row, Target
from hotplate.bench.runner import Runner
from hotplate.bench.settings import Job, Settings
from hotplate.quantize.formats import best_format

# By the names of a CPU's operations and of a GPU's kernels. The first that matches counts.
_KINDS = {
    "attention_s": re.compile("attention|sdpa|flash|fmha"),
    "products_s": re.compile("conv(?!ert)|fprop|gemm|nvjet|cutlass|linear|matmul|mm$|epilogue"),
}
_LISTED = 6


def measure(job: Job) -> Iterator[Figures]:
    settings, device = job.settings, job.settings.device
    work = workload.load(job, device)
    is_quantized = job.contender == "hotplate-quantized"
    work.accelerate(work.denoiser, quantize=best_format(device) if is_quantized else None)
    yield {"step_s": meters.steady_seconds(device, work.step, settings)}
    with torch.profiler.profile() as profile:
        profiled = meters.seconds(device, work.step, settings.round_steps)
    on_host = device == workload.HOST
    times = Counter(
        {
            event.key: (event.self_cpu_time_total if on_host else event.self_device_time_total)
            / 1e6
            / settings.round_steps
            for event in profile.key_averages()
            if (event.device_type == DeviceType.CPU) == on_host
        }
    )
    figures = {"profiled_s": profiled}
    for kind, pattern in _KINDS.items():
        figures[kind] = sum(times.pop(name) for name in list(times) if pattern.search(name.lower()))
    # A CPU's profiler does not see the compiler's own kernels, so the rest is what remains.
    yield figures | {"rest_s": profiled - sum(figures[kind] for kind in _KINDS)}
    largest = (f"{name[:48]} {1e3 * time:.1f} ms" for name, time in times.most_common(_LISTED))
    yield {"note": f"of the rest: {', '.join(largest)}"}


def run(runner: Runner) -> Iterator[Row]:
    return (runner.measure("profile", each) for each in runner.contenders("profile"))


def targets(rows: list[Row], settings: Settings) -> list[Target]:
    return []
