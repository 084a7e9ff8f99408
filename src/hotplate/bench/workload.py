"""The denoiser under test and the arguments of one step, the same in every process."""

import inspect
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import nn

import hotplate
from hotplate.bench import encoders, peers, random_models
from hotplate.bench.results import Figures
from hotplate.bench.settings import PROMPT, RANDOM_MODELS, UNTUNED, Job, Settings
from hotplate.errors import HotplateError, OptionError
from hotplate.hf import loading
from hotplate.torch_private import tree_map_only

HOST = torch.device("cpu")
_TORCHAO_FORMATS = {"float8": "fp8", "int8": "int8-weights"}


@dataclass
class Workload:
    job: Job
    denoiser: nn.Module
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    pipe: Any = None

    def step(self) -> torch.Tensor:
        args, kwargs = self.arguments
        return self.denoiser(*args, **kwargs)[0]

    @property
    def whole(self) -> Any:
        """The pipeline, or the lone model."""
        return self.denoiser if self.pipe is None else self.pipe

    def save_output(self, output: torch.Tensor | None = None) -> None:
        np.save(self.job.output_file, _finite(self.step() if output is None else output))

    def unseen_outputs(self) -> NDArray[np.float32]:
        """A row for each image, or each output, from seeds or inputs that no calibration had."""
        settings = self.job.settings
        seeds = range(1, settings.samples + 1)
        if self.pipe is not None:
            outputs = (call_pipeline(self.pipe, settings, seed) for seed in seeds)
        else:
            if settings.is_encoder:
                calls = encoders.inputs(self.denoiser, settings, 1 + settings.samples)[1:]
            else:
                calls = [random_models.inputs(settings, seed) for seed in seeds]
            calls = tree_map_only(torch.Tensor, lambda tensor: tensor.to(settings.device), calls)
            outputs = (self.denoiser(**call)[0] for call in calls)
        return np.stack([_finite(output).ravel() for output in outputs])

    def accelerate(self, target: Any, **options: Any) -> None:
        if self.job.settings.is_tuned and self.job.contender != UNTUNED:
            options = {"compile": "max"} | options
        hotplate.accelerate(target, **self.job.options | options)


def eager_note(target: Any, settings: Settings) -> Iterator[Figures]:
    if settings.compile and (eager := hotplate.report(target).eager_blocks):
        yield {"note": f"{len(eager)} blocks ran eagerly"}


def png(picture: Image.Image, **how: Any) -> bytes:
    picture.save(file := io.BytesIO(), "PNG", **how)
    return file.getvalue()


def pixels(file: bytes) -> NDArray[Any]:
    return np.asarray(Image.open(io.BytesIO(file)))


def models_of(whole: Any) -> list[nn.Module]:
    parts = [whole] if isinstance(whole, nn.Module) else whole.components.values()
    return [part for part in parts if isinstance(part, nn.Module)]


def _finite(output: torch.Tensor) -> NDArray[np.float32]:
    if not output.isfinite().all():
        raise HotplateError("its output is not finite")
    return output.to(HOST, torch.float32, copy=True).numpy()


def load(job: Job, home: torch.device, *, checkpoint: int = 0, keep_pipe: bool = False) -> Workload:
    """Put the denoiser's weights on `home`. Each `checkpoint` has other weights."""
    settings = job.settings
    pipe = load_pipeline(settings) if settings.is_pipeline else None
    if pipe is not None:
        denoiser = denoiser_of(pipe)
    else:
        denoiser = (encoders.load if settings.is_encoder else random_models.skeleton)(settings)
    generator = torch.Generator(settings.device).manual_seed(checkpoint)
    # Layer by layer: the device draws and quantizes much faster, and may not hold the whole model.
    for layer in list(denoiser.eval().requires_grad_(False).modules()):
        if settings.model in RANDOM_MODELS:
            random_models.randomize(layer, generator)
        elif checkpoint:
            for parameter in layer.parameters(recurse=False):
                parameter.mul_(1 + checkpoint / 64)
        if settings.weights != "float" and isinstance(layer, nn.Linear):
            peers.torchao_quantize(layer.to(settings.device), _TORCHAO_FORMATS[settings.weights])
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
    return getattr(pipe, loading.denoiser_name(pipe))


def call_pipeline(pipe: Any, settings: Settings, seed: int = 0) -> torch.Tensor:
    return pipe(**pipeline_arguments(pipe, settings, seed))[0]


def pipeline_arguments(pipe: Any, settings: Settings, seed: int = 0) -> dict[str, Any]:
    parameters = inspect.signature(pipe.__call__).parameters
    arguments = loading.call_arguments(
        pipe,
        prompt=settings.prompt or (PROMPT if "prompt" in parameters else None),
        seed=seed,
        steps=settings.steps,
        height=settings.height,
        width=settings.width,
    )
    if settings.batch is not None:
        names = parameters.keys() & {"num_images_per_prompt", "num_videos_per_prompt", "batch_size"}
        if not names:
            raise OptionError(f"{type(pipe).__name__} takes no --batch; drop it")
        arguments[max(names)] = settings.batch
    # Pipelines without a VAE fail to convert bf16 to any other output type.
    return arguments | ({"output_type": "pt"} if "output_type" in parameters else {})


def record_arguments(pipe: Any, settings: Settings) -> tuple[Any, ...]:
    """What the pipeline passes to its denoiser, which never has to fit on the device."""
    if settings.device != HOST:
        pipe.enable_model_cpu_offload(device=settings.device)
    return loading.run_to_first_step(pipe, pipeline_arguments(pipe, settings))
