"""How well calibration's estimates rank the layers, against quantizing each one alone."""

from collections.abc import Sequence

import torch

from hotplate.bench import workload
from hotplate.hf.pipeline_state import pipeline_state_of
from hotplate.hf.quantizing import calibrating, sampling
from hotplate.hf.quantizing.loan import Loan
from hotplate.quantize.measure import Sample
from hotplate.runtime.calls import boundary
from hotplate.runtime.runner import runner_of


def exact_errors(
    work: workload.Workload, names: Sequence[str], most_samples: int
) -> tuple[list[float], int, int]:
    """Each layer's error, the samples behind it, and the samples that calibration has.

    `work` must be freshly accelerated with `quantize`, so that its weights are still in float.
    """
    component = runner_of(work.denoiser)
    assert component is not None and component.quantizer is not None
    with boundary(component.manager), calibrating.isolated(component.device):
        component.executor.refresh(thoroughly=True)
        samples = _calibration_samples(work, component.name)
        # Samples come prompt by prompt, so this order changes both the step and the prompt.
        stride = sampling.SAMPLES_PER_PROMPT + 1
        order = sorted(range(len(samples)), key=lambda index: index * stride % len(samples))
        used = [samples[index] for index in order[:most_samples]]
        bench = component.quantizer.bench(Loan(component), used)
        return [bench.error([name]) for name in names], len(used), len(samples)


def _calibration_samples(work: workload.Workload, denoiser: str) -> list[Sample]:
    if work.pipe is None:
        return [sampling.on_host(*work.arguments)]
    holder = pipeline_state_of(work.pipe)
    assert holder is not None
    loans = {
        name: Loan(component)
        for name, component in holder.adopt().items()
        if calibrating.can_be_quantized(name, component.root)
    }
    given = workload.pipeline_arguments(work.pipe, work.job.settings)
    return sampling.gather(work.pipe, loans, given, ())[denoiser]


def spearman(first: Sequence[float], second: Sequence[float]) -> float:
    """Equal values share the mean of their ranks."""
    values = torch.tensor([first, second], dtype=torch.float64)
    ranks = (values[:, :, None] - values[:, None, :]).sign().sum(2) / 2
    return float(torch.corrcoef(ranks)[0, 1])
