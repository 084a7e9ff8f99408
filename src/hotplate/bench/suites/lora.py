"""LoRAs of rank 64: what they add to a step, and what a switch between two of them takes."""

import itertools
from collections.abc import Iterator
from typing import Any

import hotplate
from hotplate.bench import meters, peers, quality, random_loras, workload
from hotplate.bench.results import Figures, Row, Target, best
from hotplate.bench.runner import Runner
from hotplate.bench.settings import Job, Settings
from hotplate.errors import HotplateError
from hotplate.quantize.formats import best_format

_RANK = 64
_QUANTIZED = "hotplate-quantized"


def measure(job: Job) -> Iterator[Figures]:
    settings, device = job.settings, job.settings.device
    is_ours = job.contender.startswith("hotplate")
    work = workload.load(job, workload.HOST if is_ours else device)
    model: Any = work.denoiser
    if not hasattr(model, "load_lora_adapter"):
        raise HotplateError(f"{type(model).__name__} takes no LoRA; give another --model")
    loras = {name: random_loras.factors(model, seed, _RANK) for seed, name in enumerate("ab")}
    if is_ours:
        everything = hotplate.Quantize(best_format(device), quality_level=0)
        work.accelerate(model, quantize=everything if job.contender == _QUANTIZED else None)
    bare, before = meters.steady_seconds(device, work.step, settings), work.step().float()
    built = hotplate.report(model).programs_built if is_ours else 0
    for name, tensors in loras.items():
        random_loras.load(model, tensors, name)
    model.set_adapters("a")
    if job.contender == "compile-regional":
        peers.torch_compile(model, job.contender, device)
    step = meters.steady_seconds(device, work.step, settings)
    work.save_output(work.step().float() - before)
    names = itertools.cycle("ba")

    def switch_and_step() -> None:
        model.set_adapters(next(names))
        work.step()

    meters.seconds(device, switch_and_step, 2)
    switch = meters.median_seconds(device, switch_and_step, settings.rounds) - step
    yield {"step_s": step, "switch_s": max(switch, 0)}
    if is_ours:
        yield {"programs_built": hotplate.report(model).programs_built - built}
    if job.contender != "compile-regional":  # whose bare step is not compiled
        yield {"step_to_bare_ratio": step / bare}


def run(runner: Runner) -> Iterator[Row]:
    for contender in runner.contenders("lora"):
        row = runner.measure("lora", contender)
        runner.compare(row, "plain", strength=quality.strength)
        yield row


def targets(rows: list[Row], settings: Settings) -> list[Target]:
    def ours(figure: str) -> float | None:
        return best(rows, figure, "hotplate")

    is_full_sdxl = settings.model == "sdxl" and settings.is_full_size
    switch = ours("switch_s") if is_full_sdxl else None
    return [
        Target("programs built for a LoRA", ours("programs_built"), 0),
        Target("step / step without a LoRA", ours("step_to_bare_ratio"), 1.02),
        Target("seconds to switch on the full SDXL (set for an H100)", switch, 0.1),
        Target("strength when quantized", best(rows, "strength", _QUANTIZED), 0.9, at_least=True),
    ]
