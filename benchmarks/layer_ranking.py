"""How well calibration's estimates rank the layers, against quantizing each one alone."""

from collections.abc import Sequence

import torch

from hotplate.bench import workload
from hotplate.hf import calibration, calibration_samples
from hotplate.hf.pipeline_state import models_of
from hotplate.quantize.calibration.measure import ErrorMeter, Sample
from hotplate.quantize.calibration.model import CalibrationModel
from hotplate.quantize.calibration.run import isolated
from hotplate.quantize.convert import ModelHandle
from hotplate.quantize.quantizer import Quantizer
from hotplate.runtime.runner import runner_of


def exact_errors(
    work: workload.Workload, names: Sequence[str], most_samples: int
) -> tuple[list[float], int, int]:
    """Return each layer's error alone, the number of samples used, and the number there are.

    `work` must be freshly accelerated with `quantize`, so that its weights are still in float.
    """
    handle = _handle(work.denoiser)
    assert isinstance(handle.quantizer, Quantizer)
    with isolated(handle.device):
        handle.executor.refresh(thoroughly=True)
        samples = _calibration_samples(work)
        # Samples come prompt by prompt, so this order changes both the step and the prompt.
        stride = calibration_samples.SAMPLES_PER_PROMPT + 1
        order = sorted(range(len(samples)), key=lambda index: index * stride % len(samples))
        used = [samples[index] for index in order[:most_samples]]
        meter = ErrorMeter(_shadow(work.denoiser), handle.quantizer.schemes, used)
        return [meter.error([name]) for name in names], len(used), len(samples)


def _calibration_samples(work: workload.Workload) -> list[Sample]:
    if work.pipe is None:
        return [calibration_samples.on_host(*work.arguments)]
    models = models_of(work.pipe)
    shadows = {n: _shadow(m) for n, m in models.items() if calibration.can_be_quantized(n, m)}
    given = workload.pipeline_arguments(work.pipe, work.job.settings)
    name = next(name for name, model in models.items() if model is work.denoiser)
    return calibration_samples.gather(work.pipe, shadows, given, ())[name]


def _shadow(model: torch.nn.Module) -> CalibrationModel:
    return CalibrationModel(_handle(model), calibration.HuggingFace())


def _handle(model: torch.nn.Module) -> ModelHandle:
    runner = runner_of(model)
    assert runner is not None
    return calibration.handle_of(runner)


def spearman(first: Sequence[float], second: Sequence[float]) -> float:
    """Spearman's rank correlation. Equal values share the mean of their ranks."""
    values = torch.tensor([first, second], dtype=torch.float64)
    ranks = (values[:, :, None] - values[:, None, :]).sign().sum(2) / 2
    return float(torch.corrcoef(ranks)[0, 1])
