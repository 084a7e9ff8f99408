"""Whole images, from a prompt to PNG files, with the peers' VAE compiled too."""

from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image

from hotplate.bench import meters, peers, workload
from hotplate.bench.results import Figures, Row, Target, best, ratio
from hotplate.bench.runner import Runner
from hotplate.bench.settings import TORCH_COMPILE, Job, Settings


def measure(job: Job) -> Iterator[Figures]:
    settings, device = job.settings, job.settings.device
    work = workload.load(job, workload.HOST, keep_pipe=True)
    pipe = work.pipe
    if job.contender == "hotplate":
        work.accelerate(pipe)
    else:
        pipe.to(device)
    if job.contender in TORCH_COMPILE:
        peers.torch_compile(work.denoiser, job.contender, device)
        if (decoder := getattr(getattr(pipe, "vae", None), "decoder", None)) is not None:
            # As for a CPU, since one call an image does not repay a CUDA graph.
            peers.torch_compile(decoder, "compile-whole", workload.HOST)

    def draw() -> None:
        _encode(workload.call_pipeline(pipe, settings))

    meters.seconds(device, draw, 2)
    yield {"image_s": meters.median_seconds(device, draw, settings.rounds)}
    work.save_output(workload.call_pipeline(pipe, settings))
    if job.contender == "hotplate":
        yield from workload.eager_note(pipe, settings)


def _encode(pixels: Any) -> None:
    frames = pixels.reshape(-1, *pixels.shape[-3:]).float().mul(255).round().to(torch.uint8)
    for frame in frames.permute(0, 2, 3, 1).cpu().numpy():
        workload.png(Image.fromarray(frame.squeeze()))


def run(runner: Runner) -> Iterator[Row]:
    rows = (runner.measure("image", each) for each in runner.contenders("image"))
    return runner.beside_plain(rows, "image")


def targets(rows: list[Row], settings: Settings) -> list[Target]:
    peer = best(rows, "image_s", *TORCH_COMPILE)
    return [Target("image / best torch.compile", ratio(best(rows, "image_s", "hotplate"), peer), 1)]
