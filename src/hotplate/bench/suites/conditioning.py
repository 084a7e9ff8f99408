"""A UNet's step with a ControlNet and with an IP-Adapter, while their scales keep changing."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import diffusers
import torch

import hotplate
from hotplate.bench import meters, peers, random_models, workload
from hotplate.bench.harness import Harness
from hotplate.bench.results import Figures, Row
from hotplate.bench.settings import BenchJob
from hotplate.bench.workload import Workload
from hotplate.hf_private import LOAD_IP_ADAPTER_WEIGHTS

_SCALES = (1.0, 0.0, 0.3, 0.55, 0.7, 0.9)
_EMBEDDING, _TOKENS = 1024, 4  # of the IP-Adapter
_ScaledStep = Callable[[float], object]


def run(harness: Harness, contenders: Sequence[str]) -> Iterator[Row]:
    for contender in contenders:
        if harness.facts["denoiser"]["class"] == "UNet2DConditionModel":
            yield harness.measure(measure, contender)
        else:
            yield Row(contender, reason="the denoiser is no conditional UNet", skipped=True)


def measure(job: BenchJob) -> Iterator[Figures]:
    work = workload.load(job, job.settings.device)
    controlnet = diffusers.ControlNetModel.from_unet(work.denoiser, load_weights_from_unet=False)
    random_models.randomized(controlnet.to(job.settings.dtype), job.settings.device)
    models = [work.denoiser, controlnet]
    for model in models:
        if job.is_hotplate:
            work.accelerate(model)
        elif job.contender == "compile-regional":
            peers.torch_compile(model, job.contender, job.settings.device)
    yield from _sweep(job, "controlnet", _controlnet_step(work, controlnet), models)
    yield from _sweep(job, "ip_adapter", _ip_adapter_step(work), models)


def _sweep(job: BenchJob, name: str, step: _ScaledStep, models: list[Any]) -> Iterator[Figures]:
    """Time a step at one scale, and then with another scale in every step."""

    def built() -> int:
        return sum(hotplate.report(m).programs_built for m in models) if job.is_hotplate else 0

    device, scales = job.settings.device, itertools.cycle(_SCALES)
    yield {f"{name}_step_s": meters.steady_seconds(device, lambda: step(1.0), job.settings)}
    before = built()
    yield {f"{name}_swept_s": meters.seconds(device, lambda: step(next(scales)), len(_SCALES))}
    if job.is_hotplate:
        yield {f"{name}_builds": built() - before}


def _named_arguments(work: Workload) -> dict[str, Any]:
    args, kwargs = work.arguments
    return dict(zip(("sample", "timestep"), args, strict=False)) | kwargs


def _controlnet_step(work: Workload, controlnet: Any) -> _ScaledStep:
    given = _named_arguments(work)
    shared = {k: v for k, v in given.items() if k in ("sample", "timestep", "added_cond_kwargs")}
    batch, _, height, width = given["sample"].shape
    shared |= {"encoder_hidden_states": given["encoder_hidden_states"], "return_dict": False}
    image = given["sample"].new_ones(batch, 3, 8 * height, 8 * width)

    def step(scale: float) -> Any:
        down, middle = controlnet(**shared, controlnet_cond=image, conditioning_scale=scale)
        residuals = {
            "down_block_additional_residuals": down,
            "mid_block_additional_residual": middle,
        }
        return work.denoiser(**given, **residuals)

    return step


def _ip_adapter_step(work: Workload) -> _ScaledStep:
    """Load a random IP-Adapter into the UNet, and return a step that uses it."""
    unet: Any = work.denoiser
    given, width = _named_arguments(work), unet.config.cross_attention_dim
    projection = {"proj.weight": torch.randn(_TOKENS * width, _EMBEDDING) / _EMBEDDING**0.5}
    projection |= {"proj.bias": torch.zeros(_TOKENS * width)}
    projection |= {"norm.weight": torch.ones(width), "norm.bias": torch.zeros(width)}
    crossing = [name.removesuffix(".processor") for name in unet.attn_processors if "attn2" in name]
    layers = {
        f"{2 * index + 1}.{role}_ip.weight": unet.get_submodule(name).to_k.weight.detach().clone()
        for index, name in enumerate(crossing)
        for role in ("to_k", "to_v")
    }
    getattr(unet, LOAD_IP_ADAPTER_WEIGHTS)({"image_proj": projection, "ip_adapter": layers})
    embedding = given["sample"].new_ones(len(given["sample"]), 1, _EMBEDDING)
    given["added_cond_kwargs"] = (given.get("added_cond_kwargs") or {}) | {
        "image_embeds": [embedding]
    }
    processors = [unet.get_submodule(name).processor for name in crossing]

    def step(scale: float) -> Any:
        if processors[0].scale != [scale]:
            for processor in processors:
                processor.scale = [scale]
        return unet(**given)

    return step
