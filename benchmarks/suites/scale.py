"""Each operation at the usual number of blocks, checkpoints and LoRAs, and at ten times that."""

import dataclasses
import gc
import itertools
import shutil
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import hotplate
from benchmarks.targets import SCALE_FACTOR
from hotplate.bench import meters, random_loras, random_models, workload
from hotplate.bench.harness import Harness
from hotplate.bench.results import Figures, Row
from hotplate.bench.settings import BenchJob, Settings

_CHECKPOINTS, _LORAS, _RANK, _SIDE = 3, 2, 4, 64
_TEXT = (8, 32)  # tokens, and their width
_Costs = Iterator[tuple[str, float]]


def _narrow_flux(settings: Settings, times: int = 1, seed: int = 0) -> Any:
    """A FLUX with `times` the blocks, so narrow that the work around them outweighs theirs."""
    model = random_models.flux_skeleton(
        settings,
        times,
        num_attention_heads=2,
        attention_head_dim=16,
        axes_dims_rope=(4, 6, 6),
        joint_attention_dim=_TEXT[1],
    )
    return random_models.randomized(model, workload.HOST, seed)


class _Operations:
    """Times each operation of one contender. A public method covers one thing that is counted."""

    def __init__(self, job: BenchJob) -> None:
        self.job, self.settings, self.device = job, job.settings, job.settings.device
        self.is_ours = job.is_hotplate
        # Checkpoints and LoRAs need no more blocks than this to show how their costs grow.
        self.shallow = dataclasses.replace(job.settings, depth=min(job.settings.depth or 4, 4))
        height, width = job.settings.height or _SIDE, job.settings.width or _SIDE
        small = dataclasses.replace(job.settings, height=height, width=width)
        inputs = random_models.inputs(small, flux_text=_TEXT)
        self.inputs = workload.to_device(inputs, self.device)

    def blocks(self, times: int) -> _Costs:
        model, folder = _narrow_flux(self.settings, times), self.job.saved_folder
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
        models = [_narrow_flux(self.shallow, seed=seed) for seed in seeds]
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
        model = self._prepare(_narrow_flux(self.shallow))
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
            try:
                hotplate.accelerate(model, memory=meters.weight_bytes(model) // 2)
            except hotplate.BudgetError as error:  # a shallow model needs more than half
                hotplate.accelerate(model, memory=error.needed)
        else:  # whose libraries alone take more than such a budget
            model.enable_group_offload(self.device)

    def _once(self, work: Callable[[], object]) -> float:
        gc.collect()  # or this would pay for the garbage of the last operation
        return meters.seconds(self.device, work)

    def _steady(self, work: Callable[[], object]) -> float:
        meters.seconds(self.device, work, meters.WARM_UP_STEPS)
        return meters.median_seconds(self.device, work, self.settings.round_steps)


def measure(job: BenchJob) -> Iterator[Figures]:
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
        counts = (1, SCALE_FACTOR)
        rounds = [[dict(costs(n)) for n in counts] for _ in range(job.settings.rounds)]
        for name in rounds[0][0]:
            if operations.is_ours or name != "accelerate":
                medians = [
                    statistics.median(c[name] for c in each) for each in zip(*rounds, strict=True)
                ]
                yield {f"{kind}: {name}": medians}


def run(harness: Harness, contenders: Sequence[str]) -> Iterator[Row]:
    plain: Figures = {}
    for contender in contenders:
        measured = harness.measure(measure, contender)
        for operation, (usual, tenfold) in measured.figures.items():
            figures = {"usual_s": usual, "tenfold_s": tenfold, "growth_ratio": tenfold / usual}
            row = Row(contender, figures=figures, case=operation)
            row.add_ratio("tenfold_to_plain_ratio", "tenfold_s", plain.get(operation))
            plain.setdefault(operation, tenfold)
            yield row
        if measured.reason is not None:
            yield Row(contender, reason=measured.reason)
