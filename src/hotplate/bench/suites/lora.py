"""What a LoRA of rank 64 adds to a step, and what a switch between two of them takes."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import hotplate
from hotplate.bench import meters, peers, quality, random_loras, workload
from hotplate.bench.harness import Harness
from hotplate.bench.results import Figures, Row
from hotplate.bench.settings import QUANTIZED, BenchJob

_RANK = 64


def run(harness: Harness, contenders: Sequence[str]) -> Iterator[Row]:
    plain = None
    for contender in contenders:
        if not harness.facts["denoiser"]["takes_lora"]:
            yield Row(contender, reason="the model takes no LoRA", skipped=True)
            continue
        row = harness.measure(measure, contender)
        plain = row if contender == "plain" else plain
        row.compare(plain, quality.strength)
        yield row


def measure(job: BenchJob) -> Iterator[Figures]:
    """The row's output is the change that the LoRA makes to a step's."""
    settings, device = job.settings, job.settings.device
    work = workload.load(job, workload.HOST if job.is_hotplate else device)
    model: Any = work.denoiser
    loras = {name: random_loras.factors(model, seed, _RANK) for seed, name in enumerate("ab")}
    if job.contender == QUANTIZED:
        assert settings.quantize is not None
        work.accelerate(model, quantize=dataclasses.replace(settings.quantize, quality_level=0))
    elif job.is_hotplate:
        work.accelerate(model)
    bare, before = work.step_seconds(), work.step().float()
    built = hotplate.report(model).programs_built if job.is_hotplate else 0

    for name, tensors in loras.items():
        random_loras.load(model, tensors, name)
    model.set_adapters("a")
    if job.contender == "compile-regional":
        peers.torch_compile(model, job.contender, device)
    step = work.step_seconds()
    work.save_output(work.step().float() - before)
    names = itertools.cycle("ba")

    def switch_and_step() -> None:
        model.set_adapters(next(names))
        work.step()

    meters.seconds(device, switch_and_step, 2)  # torch.compile compiles once for each LoRA
    switch = meters.median_seconds(device, switch_and_step, settings.rounds) - step
    yield {"step_s": step, "switch_s": max(switch, 0)}
    if job.is_hotplate:
        yield {"programs_built": hotplate.report(model).programs_built - built}
    if job.contender != "compile-regional":  # whose bare step is not compiled
        yield {"step_to_bare_ratio": step / bare}
    yield from workload.notes(job, model)
