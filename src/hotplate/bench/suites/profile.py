"""Where the time of a steady step goes."""

import cProfile
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any

import torch
from torch.autograd import DeviceType

from hotplate.bench import meters, workload
from hotplate.bench.harness import Harness
from hotplate.bench.results import Figures, Row
from hotplate.bench.settings import QUANTIZED, BenchJob
from hotplate.bench.workload import Workload
from hotplate.torch_private import run_as_native

# Inductor names a pointwise or reduction kernel after the operations around it, so such a name
# may say "convolution" or "attention" although the kernel computes neither.
_FUSED_BY_INDUCTOR = re.compile("triton_(poi|per|red|for|spl|mix)_")
# By the names of a GPU's kernels. The first that matches counts.
_KINDS = {
    "attention_s": re.compile("attention|sdpa|flash|fmha"),
    "matmuls_s": re.compile("conv(?!ert)|fprop|gemm|nvjet|cutlass|cublas|matmul|triton_tem_"),
}
_LISTED = 6
_SCRIPT = "hotplate script"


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
    """Seconds in a step, for each kernel of a GPU, or each operation outside a CPU's programs."""
    device, steps = work.job.settings.device, work.job.settings.round_steps
    on_host = device == workload.HOST
    with torch.profiler.profile() as profile, _marking_scripts() if on_host else nullcontext():
        meters.seconds(device, work.step, steps)
    spent: dict[str, float] = defaultdict(float)
    for event in profile.events() or ():
        if (event.device_type == DeviceType.CPU) == on_host and not _is_in_script(event):
            microseconds = event.self_cpu_time_total if on_host else event.self_device_time_total
            spent[event.key] += microseconds / 1e6 / steps
    return spent


@contextmanager
def _marking_scripts() -> Iterator[None]:
    """Give each run of a script a range in torch's profile, which sees the operators in it."""
    ranges: list[Any] = []

    def mark(frame: FrameType, event: str, _: object) -> None:
        if frame.f_code is run_as_native.__code__ and event == "call":
            ranges.append(torch.profiler.record_function(_SCRIPT).__enter__())
        elif frame.f_code is run_as_native.__code__ and event == "return":
            ranges.pop().__exit__(None, None, None)

    sys.setprofile(mark)
    try:
        yield
    finally:
        sys.setprofile(None)


def _is_in_script(event: Any) -> bool:
    return event is not None and (event.key == _SCRIPT or _is_in_script(event.cpu_parent))


def _program_seconds(work: Workload) -> float:
    """Seconds in a step inside a CPU's programs, whose loops torch's profiler cannot see."""
    steps = work.job.settings.round_steps
    with cProfile.Profile() as profile:
        meters.seconds(workload.HOST, work.step, steps)
    entries = profile.getstats()
    runs = (e for e in entries if e.code is run_as_native.__code__ or "boxed_run" in str(e.code))
    return sum(entry.totaltime for entry in runs) / steps
