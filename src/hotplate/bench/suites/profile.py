"""Where the time of a steady step goes."""

import cProfile
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch.autograd import DeviceType

from hotplate.bench import meters, workload
from hotplate.bench.harness import Harness
from hotplate.bench.results import Figures, Row
from hotplate.bench.settings import QUANTIZED, BenchJob
from hotplate.bench.workload import Workload

# Inductor names a pointwise or reduction kernel after the operations around it, so such a name
# may say "convolution" or "attention" although the kernel computes neither.
_FUSED_BY_INDUCTOR = re.compile("triton_(poi|per|red|for|spl|mix)_")
# By the names of a GPU's kernels. The first that matches counts.
_KINDS = {
    "attention_s": re.compile("attention|sdpa|flash|fmha"),
    "matmuls_s": re.compile("conv(?!ert)|fprop|gemm|nvjet|cutlass|cublas|matmul|triton_tem_"),
}
_LISTED = 6


def run(harness: Harness, contenders: Sequence[str]) -> Iterator[Row]:
    for contender in contenders:
        quantize = harness.settings.quantize if contender == QUANTIZED else None
        yield harness.measure(measure, contender, options={"quantize": quantize})


def measure(job: BenchJob) -> Iterator[Figures]:
    work = workload.load(job, job.settings.device)
    work.accelerate(work.denoiser)
    yield {"step_s": (step := work.step_seconds())}
    times = _operation_seconds(work)
    if job.settings.device == workload.HOST:
        parts, others = {"programs_s": _program_seconds(work)}, times
    else:
        parts, others = split_by_kind(times)
    parts["other_operations_s"] = sum(others.values())
    yield parts | {"remainder_s": step - sum(parts.values())}
    largest = Counter(others).most_common(_LISTED)
    listed = ", ".join(f"{name[:48]} {1e3 * seconds:.1f} ms" for name, seconds in largest)
    yield {"note": f"other operations: {listed}"}
    yield from workload.notes(job, work.denoiser)


def split_by_kind(times: dict[str, float]) -> tuple[dict[str, float], dict[str, float]]:
    """Return the time of attention and of matmuls, and that of each other kernel."""
    parts, others = dict.fromkeys(_KINDS, 0.0), {}
    for name, seconds in times.items():
        kinds = [kind for kind, pattern in _KINDS.items() if pattern.search(name.lower())]
        if kinds and not _FUSED_BY_INDUCTOR.match(name):
            parts[kinds[0]] += seconds
        else:
            others[name] = seconds
    return parts, others


def _operation_seconds(work: Workload) -> dict[str, float]:
    """Seconds in a step, for each kernel of a GPU or each operation of a CPU."""
    device, steps = work.job.settings.device, work.job.settings.round_steps
    with torch.profiler.profile() as profile:
        meters.seconds(device, work.step, steps)
    on_host = device == workload.HOST
    events = (e for e in profile.key_averages() if (e.device_type == DeviceType.CPU) == on_host)
    spent = {e.key: e.self_cpu_time_total if on_host else e.self_device_time_total for e in events}
    return {name: microseconds / 1e6 / steps for name, microseconds in spent.items()}


def _program_seconds(work: Workload) -> float:
    """Seconds in a step inside a CPU's programs, which torch's profiler cannot look into."""
    steps = work.job.settings.round_steps
    with cProfile.Profile() as profile:
        meters.seconds(workload.HOST, work.step, steps)
    return sum(e.inlinetime for e in profile.getstats() if "boxed_run" in str(e.code)) / steps
