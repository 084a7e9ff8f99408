"""The first job of a run: describe the machine, and save the arguments that every job will use."""

import contextlib
import importlib.metadata
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

import hotplate
from hotplate.bench import autoencoders, encoders, meters, random_models, workload
from hotplate.bench.results import Figures
from hotplate.bench.settings import RANDOM_MODELS, BenchJob, Settings
from hotplate.errors import HotplateError
from hotplate.hf import calling

_PACKAGES = (
    "hotplate",
    "torch",
    "triton",
    "diffusers",
    "transformers",
    "torchao",
    "cache-dit",
    "flashpack",
    "openvino",
    "ncnn",
    "pnnx",
)


def measure(job: BenchJob) -> Iterator[Figures]:
    settings, device = job.settings, job.settings.device
    scheduler = None
    arguments: tuple[Any, ...]
    if settings.model in RANDOM_MODELS:
        denoiser = random_models.skeleton(settings)
        arguments = (), random_models.inputs(settings)
    elif settings.is_encoder:
        denoiser = encoders.load(settings)
        arguments = (), encoders.inputs(denoiser, settings, 1)[0]
    elif settings.is_lone_vae:
        denoiser = autoencoders.load(settings)
        arguments = (autoencoders.latents(denoiser, settings),), {"return_dict": False}
    else:
        pipe = workload.load_pipeline(settings)
        if _is_accelerated(pipe):
            raise HotplateError(
                f"{settings.model} is a bundle, which only hotplate can run; give the checkpoint "
                "that it was built from, and --suites start to time a bundle of it"
            )
        denoiser, scheduler = workload.denoiser_of(pipe), type(pipe.scheduler).__name__
        arguments = _first_step_arguments(pipe, settings)
    torch.save(arguments, job.inputs_file)

    ram = psutil.virtual_memory().total
    name, memory = _processor(), ram
    if device.type in ("cuda", "xpu"):
        properties = torch.get_device_module(device).get_device_properties(device)
        name, memory = properties.name, properties.total_memory
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    yield {
        "denoiser": {
            "class": type(denoiser).__name__,
            "parameters": sum(parameter.numel() for parameter in denoiser.parameters()),
            "batch": workload.batch_size(arguments),
            "takes_lora": hasattr(denoiser, "load_lora_adapter"),
            "scheduler": scheduler,
        },
        "hardware": {
            "device": name,
            "device_bytes": memory,
            "link_bytes_per_s": meters.link_speed(device),
            "processor": _processor(),
            "threads": torch.get_num_threads(),
            "host_bytes": ram,
            "system": platform.platform(),
        },
        "versions": versions | {package: _version(package) for package in _PACKAGES},
    }


def _is_accelerated(pipe: Any) -> bool:
    with contextlib.suppress(HotplateError):
        hotplate.report(pipe)
        return True
    return False


def _first_step_arguments(pipe: Any, settings: Settings) -> tuple[Any, ...]:
    """Record what the pipeline passes to its denoiser, which never has to fit on the device."""
    if settings.device != workload.HOST:
        pipe.enable_model_cpu_offload(device=settings.device)
    return calling.run_to_first_step(pipe, workload.pipeline_arguments(pipe, settings))


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)
