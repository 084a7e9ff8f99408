"""Each operation at the usual number of blocks, checkpoints and LoRAs, and at ten times that."""

import dataclasses
import gc
import itertools
import shutil
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

import hotplate
from hotplate.bench import meters, random_loras, random_models, workload
from hotplate.bench.results import Figures, Row, Target
from hotplate.bench.runner import Runner
from hotplate.bench.settings import Job, Settings
from hotplate.runtime.partition import least_bytes
from hotplate.torch_private import tree_map_only

_TIMES, _CHECKPOINTS, _LORAS, _RANK, _SIDE = 10, 3, 2, 4, 64
_NOISE = 1.25  # a time may grow this much more than its job
# The jobs that grow with the count. Any other stays the same.
_GROWING = ("blocks:", "checkpoints: accelerate", "LoRAs: step with all")
_Costs = Iterator[tuple[str, float]]


class _Operations:
    def __init__(self, job: Job) -> None:
        self.job, self.settings, self.device = job, job.settings, job.settings.device
        self.is_ours = job.contender == "hotplate"
        # Checkpoints and LoRAs need no more blocks than this to show how their costs grow.
        self.shallow = dataclasses.replace(job.settings, depth=min(job.settings.depth or 4, 4))
        height, width = job.settings.height or _SIDE, job.settings.width or _SIDE
        small = dataclasses.replace(job.settings, height=height, width=width)
        inputs = random_models.inputs(small, flux_text=random_models.NARROW_TEXT)
        self.inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), inputs)

    def blocks(self, times: int) -> _Costs:
        model, folder = random_models.narrow_flux(self.settings, times), self.job.saved_folder
        yield "accelerate", self._once(lambda: self._prepare(model))
        yield "first call", self._once(lambda: model(**self.inputs))
        yield "step", self._steady(lambda: model(**self.inputs))
        shutil.rmtree(folder, ignore_errors=True)
        save = hotplate.save if self.is_ours else type(model).save_pretrained
        yield "save", self._once(lambda: save(model, folder))
        yield "load and first call", self._once(lambda: self._load(type(model))(**self.inputs))
        if self.is_ours:
            self._stream(model)
            yield "streamed step", self._steady(lambda: model(**self.inputs))

    def checkpoints(self, times: int) -> _Costs:
        seeds = range(_CHECKPOINTS * times)
        models = [random_models.narrow_flux(self.shallow, seed=seed) for seed in seeds]
        yield "accelerate", self._once(lambda: list(map(self._prepare, models)))
        turns = itertools.pairwise(itertools.cycle(models))

        def switch_and_step() -> None:
            last, model = next(turns)
            last.to("cpu")
            model.to(self.device)(**self.inputs)

        if self.is_ours and self.device == workload.HOST:  # which otherwise has nothing to copy
            hotplate.accelerate(models[0], memory=meters.weight_bytes(models[0]) * 5 // 4)
        meters.seconds(self.device, switch_and_step, len(models))
        yield "switch and step", self._steady(switch_and_step)
        model = models[0].to(self.device)
        yield "step", self._steady(lambda: model(**self.inputs))

    def loras(self, times: int) -> _Costs:
        model = self._prepare(random_models.narrow_flux(self.shallow))
        names = [f"lora_{number}" for number in range(_LORAS * times)]
        loras = [random_loras.factors(model, seed, _RANK) for seed in range(len(names))]
        for tensors, name in zip(loras[:-1], names, strict=False):
            random_loras.load(model, tensors, name)
        model(**self.inputs)
        yield "load one more", self._once(lambda: random_loras.load(model, loras[-1], names[-1]))
        turns = itertools.cycle(names)

        def switch_and_step() -> None:
            model.set_adapters(next(turns))
            model(**self.inputs)

        yield "switch and step", self._steady(switch_and_step)
        yield "step with one", self._steady(lambda: model(**self.inputs))
        model.set_adapters(names)
        yield "step with all", self._steady(lambda: model(**self.inputs))

    def _prepare(self, model: Any) -> Any:
        if self.is_ours:
            return hotplate.accelerate(model, **self.job.options)
        return model.to(self.device)

    def _load(self, cls: Any) -> Any:
        if self.is_ours:
            return hotplate.load(self.job.saved_folder, **self.job.options)
        return self._prepare(cls.from_pretrained(self.job.saved_folder, dtype=self.settings.dtype))

    def _stream(self, model: Any) -> None:
        if self.device == workload.HOST:
            half = meters.weight_bytes(model) // 2
            hotplate.accelerate(model, memory=max(half, least_bytes(model)))
        else:  # whose libraries alone take more than such a budget
            model.enable_group_offload(self.device)

    def _once(self, work: Callable[[], object]) -> float:
        gc.collect()  # or this would pay for the garbage of the last operation
        return meters.seconds(self.device, work)

    def _steady(self, work: Callable[[], object]) -> float:
        meters.seconds(self.device, work, meters.WARM_UP_STEPS)
        return meters.median_seconds(self.device, work, self.settings.round_steps)


def measure(job: Job) -> Iterator[Figures]:
    """Each figure is an operation's seconds at the usual count and at ten times that."""
    operations = _Operations(job)
    gc.freeze()  # or each collection walks all of torch and diffusers
    kinds = {
        "blocks": operations.blocks,
        "checkpoints": operations.checkpoints,
        "LoRAs": operations.loras,
    }
    for kind, costs in kinds.items():
        dict(costs(1))  # builds or loads the programs
        # In turns, so that a machine that changes its pace slows both alike.
        rounds = [[dict(costs(n)) for n in (1, _TIMES)] for _ in range(job.settings.rounds)]
        for name in rounds[0][0]:
            if operations.is_ours or name != "accelerate":
                medians = [
                    statistics.median(c[name] for c in each) for each in zip(*rounds, strict=True)
                ]
                yield {f"{kind}: {name}": medians}


def run(runner: Runner) -> Iterator[Row]:
    plain: Figures = {}
    for contender in runner.contenders("scale"):
        measured = runner.measure("scale", contender)
        for operation, (usual, tenfold) in measured.figures.items():
            figures = {"usual_s": usual, "tenfold_s": tenfold, "growth_ratio": tenfold / usual}
            row = Row(contender, figures=figures, operation=operation)
            row.add_ratio("tenfold_to_plain_ratio", "tenfold_s", plain.get(operation))
            plain.setdefault(operation, tenfold)
            yield row
        if measured.reason is not None:
            yield Row(contender, reason=measured.reason)


def targets(rows: list[Row], settings: Settings) -> Iterator[Target]:
    for row in rows:
        if row.contender == "hotplate" and row.operation:
            job = _TIMES if row.operation.startswith(_GROWING) else 1
            yield Target(f"{row.operation}, growth", row.figures["growth_ratio"], job * _NOISE)
