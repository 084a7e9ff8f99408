"""Whole images, from a prompt to PNG files, with the peers' VAE compiled too."""

import io
from collections.abc import Iterator
from typing import Any

import torch
from PIL import Image

import hotplate
from hotplate.bench import meters, peers, workload
from hotplate.bench.results import Figures, Row, Target, best, ratio
from hotplate.bench.runner import Runner
from hotplate.bench.settings import Job, Settings


def measure(job: Job) -> Iterator[Figures]:
    settings, device = job.settings, job.settings.device
    work = workload.load(job, workload.HOST, keep_pipe=True)
    pipe = work.pipe
    if job.contender == "hotplate":
        work.accelerate(pipe)
    else:
        pipe.to(device)
    decoder = getattr(getattr(pipe, "vae", None), "decoder", None)
    if job.contender == "compile-regional":
        peers.compile_regional(work.denoiser)
    elif job.contender == "compile-whole":
        peers.compile_whole(work.denoiser, device)
    if decoder is not None and job.contender.startswith("compile"):
        peers.compile_whole(decoder, workload.HOST)  # one call an image does not repay a graph

    def draw() -> None:
        _encode(workload.call_pipeline(pipe, settings))

    meters.seconds(device, draw, 2)
    yield {"image_s": meters.median_seconds(device, draw, settings.rounds)}
    work.save_output(workload.call_pipeline(pipe, settings))
    if job.contender == "hotplate" and (eager := hotplate.report(pipe).eager_blocks):
        yield {"note": f"{len(eager)} blocks ran eagerly"}


def _encode(pixels: Any) -> None:
    frames = pixels.reshape(-1, *pixels.shape[-3:]).float().mul(255).round().to(torch.uint8)
    for frame in frames.permute(0, 2, 3, 1).cpu().numpy():
        Image.fromarray(frame.squeeze()).save(io.BytesIO(), "PNG")


def run(runner: Runner) -> Iterator[Row]:
    plain = None
    for contender in runner.contenders("image"):
        row = runner.measure("image", contender)
        plain = row.figures.get("image_s") if contender == "plain" else plain
        row.add_ratio("image_to_plain_ratio", "image_s", plain)
        runner.add_error(row, "error", "plain")
        yield row


def targets(rows: list[Row], settings: Settings) -> list[Target]:
    peer = best(rows, "image_s", "compile-regional", "compile-whole")
    return [Target("image / best torch.compile", ratio(best(rows, "image_s", "hotplate"), peer), 1)]
