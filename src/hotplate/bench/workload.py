"""The denoiser under test and the arguments of one step, the same in every process."""

import contextlib
import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

import hotplate
from hotplate import loading
from hotplate.bench import random_models
from hotplate.bench.settings import RANDOM_MODELS, Job, Settings
from hotplate.errors import HotplateError, OptionError

HOST = torch.device("cpu")


@dataclass
class Workload:
    job: Job
    denoiser: nn.Module
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    pipe: Any = None

    def step(self) -> torch.Tensor:
        args, kwargs = self.arguments
        return self.denoiser(*args, **kwargs)[0]

    def save_output(self) -> None:
        output = self.step().float().cpu()
        if not output.isfinite().all():
            raise HotplateError("its output is not finite")
        np.save(self.job.output_file, output.numpy())

    def accelerate(self, target: Any) -> None:
        device, compile = self.job.settings.device, self.job.settings.compile
        hotplate.accelerate(target, device=device, memory=self.job.memory, compile=compile)


def load(job: Job, home: torch.device, *, checkpoint: int = 0, keep_pipe: bool = False) -> Workload:
    """Put the denoiser's weights on `home`. Each `checkpoint` has other weights."""
    settings = job.settings
    pipe = None if settings.model in RANDOM_MODELS else load_pipeline(settings)
    denoiser = random_models.skeleton(settings) if pipe is None else denoiser_of(pipe)
    generator = torch.Generator(settings.device).manual_seed(checkpoint)
    # Layer by layer: the device draws and quantizes much faster, and may not hold the whole model.
    for layer in list(denoiser.eval().requires_grad_(False).modules()):
        if pipe is None:
            random_models.randomize(layer, generator)
        elif checkpoint:
            for parameter in layer.parameters(recurse=False):
                parameter.mul_(1 + checkpoint / 64)
        if settings.weights != "float" and isinstance(layer, nn.Linear):
            _quantize(layer.to(settings.device), settings.weights)
        if not list(layer.children()):
            layer.to(home)
    nn.Module.to(denoiser, home)
    arguments = torch.load(job.inputs_file, map_location=settings.device, weights_only=False)
    return Workload(job, denoiser, arguments, pipe if keep_pipe else None)


def load_pipeline(settings: Settings) -> Any:
    pipe = loading.load_pipeline(settings.model, dtype=settings.dtype, variant=settings.variant)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def denoiser_of(pipe: Any) -> nn.Module:
    for name in ("transformer", "unet"):
        if isinstance(denoiser := getattr(pipe, name, None), nn.Module):
            return denoiser
    raise HotplateError(f"{type(pipe).__name__} has no transformer or unet; give another --model")


def call_pipeline(pipe: Any, settings: Settings) -> None:
    parameters = inspect.signature(pipe.__call__).parameters
    arguments = loading.call_arguments(
        pipe,
        prompt=settings.prompt or ("a red fox in the snow" if "prompt" in parameters else None),
        seed=0,
        steps=settings.steps,
        height=settings.height,
        width=settings.width,
    )
    if settings.batch is not None:
        names = parameters.keys() & {"num_images_per_prompt", "num_videos_per_prompt", "batch_size"}
        if not names:
            raise OptionError(f"{type(pipe).__name__} takes no --batch; drop it")
        arguments[max(names)] = settings.batch
    pipe(**arguments)


class _Recorded(Exception):
    """Ends a pipeline's call at its first step."""


def record_arguments(pipe: Any, settings: Settings) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What the pipeline passes to its denoiser, which never has to fit on the device."""
    recorded = []

    def record(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        recorded.append((args, kwargs))
        raise _Recorded

    denoiser_of(pipe).register_forward_pre_hook(record, with_kwargs=True)
    if settings.device != HOST:
        pipe.enable_model_cpu_offload(device=settings.device)
    with contextlib.suppress(_Recorded):
        call_pipeline(pipe, settings)
    if not recorded:
        raise HotplateError(f"{type(pipe).__name__} never calls its denoiser; give another --model")
    return recorded[0]


def _quantize(layer: nn.Module, weights: str) -> None:
    from torchao import quantization

    kind = {
        "float8": quantization.Float8DynamicActivationFloat8WeightConfig,
        "int8": quantization.Int8WeightOnlyConfig,
    }[weights]
    # By default torchao would retune the compiler for the whole process.
    quantization.quantize_(
        layer, kind(granularity=quantization.PerRow(), set_inductor_config=False)
    )
