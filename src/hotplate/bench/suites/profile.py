"""Where the time of a steady step goes."""

import cProfile
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.autograd import DeviceType

from hotplate.bench import meters, workload
from hotplate.bench.results import Figures, Row, Target
from hotplate.bench.runner import Runner
from hotplate.bench.settings import Job, Settings
from hotplate.bench.workload import Workload
from hotplate.quantize.formats import best_format

# By the names of a GPU's kernels. The first that matches counts.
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
    step = meters.steady_seconds(device, work.step, settings)
    yield {"step_s": step}
    times = _operations(work)
    parts = {"programs_s": _in_programs(work)} if device == workload.HOST else _by_kind(times)
    listed = sum(times.values())
    yield parts | {"other_operations_s": listed, "remainder_s": step - listed - sum(parts.values())}
    largest = (f"{name[:48]} {1e3 * time:.1f} ms" for name, time in times.most_common(_LISTED))
    yield {"note": f"other operations: {', '.join(largest)}"}


def _operations(work: Workload) -> Any:
    """Seconds in a step, for each kernel of a GPU or each operation of a CPU."""
    device, steps = work.job.settings.device, work.job.settings.round_steps
    with torch.profiler.profile() as profile:
        meters.seconds(device, work.step, steps)
    on_host = device == workload.HOST
    events = (e for e in profile.key_averages() if (e.device_type == DeviceType.CPU) == on_host)
    spent = {e.key: e.self_cpu_time_total if on_host else e.self_device_time_total for e in events}
    return Counter({name: microseconds / 1e6 / steps for name, microseconds in spent.items()})


def _by_kind(times: dict[str, float]) -> Figures:
    """Take the products and the attention out of `times`."""
    return {
        kind: sum(times.pop(name) for name in list(times) if pattern.search(name.lower()))
        for kind, pattern in _KINDS.items()
    }


def _in_programs(work: Workload) -> float:
    """torch's profiler sees nothing of what runs inside a CPU's programs."""
    steps = work.job.settings.round_steps
    with cProfile.Profile() as profile:
        meters.seconds(workload.HOST, work.step, steps)
    return sum(e.inlinetime for e in profile.getstats() if "boxed_run" in str(e.code)) / steps


def run(runner: Runner) -> Iterator[Row]:
    return (runner.measure("profile", each) for each in runner.contenders("profile"))


def targets(rows: list[Row], settings: Settings) -> list[Target]:
    return []
