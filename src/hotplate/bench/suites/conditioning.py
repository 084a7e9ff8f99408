"""A UNet's step with a ControlNet and with an IP-Adapter, while their scales keep changing."""

import itertools
from collections.abc import Iterator
from typing import Any

import diffusers
import torch

import hotplate
from hotplate.bench import meters, peers, random_models, workload
from hotplate.bench.results import Figures, Row, Target, best, ratio
from hotplate.bench.runner import Runner
from hotplate.bench.settings import Job, Settings
from hotplate.bench.workload import Workload
from hotplate.errors import HotplateError

_SCALES = (1.0, 0.0, 0.3, 0.55, 0.7, 0.9)
_EMBEDDING, _TOKENS = 1024, 4


def measure(job: Job) -> Iterator[Figures]:
    work = workload.load(job, job.settings.device)
    if not isinstance(work.denoiser, diffusers.UNet2DConditionModel):
        raise HotplateError("its denoiser is no conditional UNet; give sdxl, or such a pipeline")
    controlnet = diffusers.ControlNetModel.from_unet(work.denoiser, load_weights_from_unet=False)
    random_models.randomized(controlnet.to(job.settings.dtype), job.settings.device)
    models = [work.denoiser, controlnet]
    for model in models:
        if job.contender == "hotplate":
            work.accelerate(model)
        elif job.contender == "compile-regional":
            peers.torch_compile(model, job.contender, job.settings.device)
    for name, step in (("controlnet", _controlled), ("ip_adapter", _prompted)):
        yield from _sweep(job, name, step(work, controlnet), models)


def _sweep(job: Job, name: str, step: Any, models: list[Any]) -> Iterator[Figures]:
    def built() -> int:
        is_ours = job.contender == "hotplate"
        return sum(hotplate.report(model).programs_built for model in models) if is_ours else 0

    device, scales = job.settings.device, itertools.cycle(_SCALES)
    yield {f"{name}_step_s": meters.steady_seconds(device, lambda: step(1.0), job.settings)}
    before = built()
    yield {f"{name}_swept_s": meters.seconds(device, lambda: step(next(scales)), len(_SCALES))}
    if job.contender == "hotplate":
        yield {f"{name}_builds": built() - before}


def _named_arguments(work: Workload) -> dict[str, Any]:
    args, kwargs = work.arguments
    return dict(zip(("sample", "timestep"), args, strict=False)) | kwargs


def _controlled(work: Workload, controlnet: Any) -> Any:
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


def _prompted(work: Workload, _: Any) -> Any:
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
    unet._load_ip_adapter_weights({"image_proj": projection, "ip_adapter": layers})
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


def run(runner: Runner) -> Iterator[Row]:
    return (runner.measure("conditioning", each) for each in runner.contenders("conditioning"))


def targets(rows: list[Row], settings: Settings) -> Iterator[Target]:
    for name in ("controlnet", "ip_adapter"):
        steps = (best(rows, f"{name}_step_s", each) for each in ("hotplate", "compile-regional"))
        yield Target(f"{name} step / compile-regional", ratio(*steps), 1)
        yield Target(
            f"programs built for {name} scales", best(rows, f"{name}_builds", "hotplate"), 0
        )
