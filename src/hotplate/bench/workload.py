"""The model under test and the arguments of one step, the same in every process."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import diffusers
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import nn

import hotplate
from hotplate import loading
from hotplate.bench import autoencoders, encoders, meters, peers, random_models
from hotplate.bench.results import Figures
from hotplate.bench.settings import PROMPT, RANDOM_MODELS, BenchJob, Settings
from hotplate.errors import HotplateError, OptionError
from hotplate.hf import calling
from hotplate.torch_private import tree_leaves, tree_map_only

HOST = torch.device("cpu")
_TORCHAO_FORMATS = {"float8": "fp8", "int8": "int8-weights"}


@dataclass
class Workload:
    """A loaded denoiser with the arguments of its first step, and its pipeline if that is kept."""

    job: BenchJob
    denoiser: nn.Module
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    pipe: Any = None

    @property
    def whole(self) -> Any:
        """The pipeline, or the lone model."""
        return self.denoiser if self.pipe is None else self.pipe

    @property
    def stepped(self) -> Any:
        """The module that does the work of a step, which of a VAE is its decoder."""
        return self.denoiser.decoder if self.job.settings.is_lone_vae else self.denoiser

    def accelerate(self, target: Any, **options: Any) -> None:
        hotplate.accelerate(target, **self.job.options | options)

    def step(self) -> torch.Tensor:
        args, kwargs = self.arguments
        call: Any = self.denoiser.decode if self.job.settings.is_lone_vae else self.denoiser
        return call(*args, **kwargs)[0]

    def step_seconds(self) -> float:
        """Warm up, and return the time of a steady step."""
        return meters.steady_seconds(self.job.settings.device, self.step, self.job.settings)

    def weight_bytes(self) -> int:
        """The size of the denoiser's weights, in the form in which it computes with them."""
        if self.job.is_hotplate:
            return hotplate.report(self.denoiser).weight_bytes
        return meters.weight_bytes(self.denoiser)

    def save_output(self, output: torch.Tensor) -> None:
        save_output(self.job, output)

    def sample_outputs(self) -> torch.Tensor:
        """A row for each of `--samples` images or outputs, from inputs that no calibration had."""
        settings = self.job.settings
        seeds = range(1, settings.samples + 1)
        if self.pipe is not None:
            outputs = (call_pipeline(self.pipe, settings, seed) for seed in seeds)
        else:
            if settings.is_encoder:
                calls = encoders.inputs(self.denoiser, settings, 1 + settings.samples)[1:]
            else:
                calls = [random_models.inputs(settings, seed) for seed in seeds]
            outputs = (self.denoiser(**to_device(call, settings.device))[0] for call in calls)
        return torch.stack([output.to(HOST).flatten() for output in outputs])


def load(
    job: BenchJob, home: torch.device, *, checkpoint: int = 0, keep_pipe: bool = False
) -> Workload:
    """Load the model, with the denoiser's weights on `home`. Each `checkpoint` has other ones."""
    settings = job.settings
    pipe = load_pipeline(settings) if settings.is_pipeline else None
    if pipe is not None:
        denoiser = denoiser_of(pipe)
    elif settings.is_lone_vae:
        denoiser = autoencoders.load(settings)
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
    return Workload(job, denoiser, load_inputs(job), pipe if keep_pipe else None)


def load_inputs(job: BenchJob) -> Any:
    """The `(args, kwargs)` of a step that preflight saved, on the device."""
    return torch.load(job.inputs_file, map_location=job.settings.device, weights_only=False)


def batch_size(arguments: Any) -> int:
    """The length of the first tensor among a step's arguments, which is its sample."""
    return next(len(leaf) for leaf in tree_leaves(arguments) if getattr(leaf, "ndim", 0) > 1)


def save_output(job: BenchJob, output: torch.Tensor) -> None:
    """Make `output` the row's, to be compared with that of other rows."""
    np.save(job.output_file, to_array(output))


def load_pipeline(settings: Settings) -> Any:
    pipe = loading.load_pipeline(settings.model, dtype=settings.dtype, variant=settings.variant)
    pipe.set_progress_bar_config(disable=True)
    if settings.scheduler is not None:
        set_scheduler(pipe, settings.scheduler)
    return pipe


def set_scheduler(pipe: Any, name: str) -> None:
    """Replace the scheduler by a compatible one. `name` is its class's, such as "ddim"."""
    kinds: dict[str, type[diffusers.SchedulerMixin]] = {
        kind.__name__.removesuffix("Scheduler").lower(): kind for kind in pipe.scheduler.compatibles
    }
    kind = kinds.get(name.strip().lower().removesuffix("scheduler"))
    if kind is None:
        raise OptionError(
            f"--scheduler {name} does not fit this {type(pipe).__name__}; "
            f"give one of {', '.join(sorted(kinds))}"
        )
    pipe.scheduler = kind.from_config(pipe.scheduler.config)


def denoiser_of(pipe: Any) -> nn.Module:
    return getattr(pipe, calling.denoiser_name(pipe))


def models_of(whole: Any) -> list[nn.Module]:
    parts = [whole] if isinstance(whole, nn.Module) else whole.components.values()
    return [part for part in parts if isinstance(part, nn.Module)]


def call_pipeline(pipe: Any, settings: Settings, seed: int = 0) -> torch.Tensor:
    return pipe(**pipeline_arguments(pipe, settings, seed))[0]


def pipeline_arguments(pipe: Any, settings: Settings, seed: int = 0) -> dict[str, Any]:
    """The keyword arguments of a call that returns a tensor of pixels."""
    arguments = calling.call_arguments(
        pipe,
        prompt=settings.prompt or (PROMPT if calling.takes(pipe, "prompt") else None),
        seed=seed,
        steps=settings.steps,
        height=settings.height,
        width=settings.width,
        batch_size=settings.batch,
    )
    # Pipelines without a VAE fail to convert bf16 to any other output type.
    return arguments | ({"output_type": "pt"} if calling.takes(pipe, "output_type") else {})


def notes(job: BenchJob, target: Any) -> Iterator[Figures]:
    """Say what hotplate really did, since an option that found nothing to do would look free."""
    if not job.is_hotplate:
        return
    report = hotplate.report(target)
    for calibration in report.calibration.values():
        took = f"; calibrated in {calibration.seconds:.1f} s" if calibration.seconds else ""
        yield {"note": f"{calibration}{took}"}
    if report.quantized and not report.calibration:
        yield {"note": f"{len(report.quantized)} layers quantized"}
    if job.options["memory"] is not None:
        yield {"note": f"{sum(x.streamed_blocks for x in report.plan.values())} blocks streamed"}
    if job.options["compile"] and report.eager_blocks:
        yield {"note": f"{len(report.eager_blocks)} blocks ran eagerly"}


def to_device(tree: Any, device: torch.device) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


def to_array(output: torch.Tensor) -> NDArray[np.float32]:
    """Copy an output to the host. One that is not finite fails its row, however fast it was."""
    if not output.isfinite().all():
        raise HotplateError("its output is not finite")
    return output.to(HOST, torch.float32, copy=True).numpy()


def png(picture: Image.Image, **how: Any) -> bytes:
    picture.save(file := io.BytesIO(), "PNG", **how)
    return file.getvalue()
