"""Whole images from a prompt to PNG: what each set of options saves, and the quality it costs."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import torch
from PIL import Image

import hotplate
from hotplate.bench import meters, peers, quality, workload
from hotplate.bench.harness import Harness
from hotplate.bench.results import Figures, Row, ratio
from hotplate.bench.settings import TORCH_COMPILE, BenchJob

_WARM_UP_IMAGES = 2  # the first builds and calibrates, and the second may still capture graphs


def run(harness: Harness, contenders: Sequence[str]) -> Iterator[Row]:
    def rows() -> Iterator[Row]:
        for contender in contenders:
            yield harness.measure(measure, contender)
        for text, options in harness.settings.compare.items():
            yield harness.measure(measure, "hotplate", options=options, case=text)

    return beside_reference(rows())


def beside_reference(rows: Iterable[Row]) -> Iterator[Row]:
    """Add each row's speed-up and PSNR against `plain`, or without that row against `hotplate`."""
    reference = None
    for row in rows:
        if reference is not None:
            if speedup := ratio(reference.figures.get("image_s"), row.figures.get("image_s")):
                row.figures["speedup_ratio"] = speedup
            row.compare(reference, quality.psnr)
        elif row.label in ("plain", "hotplate") and row.reason is None:
            reference = row
            row.notes.append("the reference")
        yield row


def measure(job: BenchJob) -> Iterator[Figures]:
    return measure_images(workload.load(job, workload.HOST, keep_pipe=True))


def measure_images(work: workload.Workload) -> Iterator[Figures]:
    """Time the images that quality is measured on, each from a seed of its own."""
    job, settings, device = work.job, work.job.settings, work.job.settings.device
    _set_up(work)
    images = {}

    def draw(seed: int) -> None:
        images[seed] = workload.call_pipeline(work.pipe, settings, seed)
        _encode(images[seed])

    meters.seconds(device, partial(draw, 0), _WARM_UP_IMAGES)
    peak, times = meters.PeakMemory(device), []
    for seed in range(1, max(settings.samples, settings.rounds) + 1):
        times.append(meters.seconds(device, partial(draw, seed)))
        peak.read()
        images[seed] = images[seed].to(workload.HOST)
    work.save_output(torch.stack([images[1 + n].flatten() for n in range(settings.samples)]))
    figures = {"image_s": statistics.median(times), "weight_bytes": work.weight_bytes()}
    if peak.is_counted:
        figures["peak_bytes"] = peak.allocated
    elif job.is_hotplate and job.options["memory"] is not None:
        figures["peak_bytes"] = hotplate.report(work.pipe).peak_device_bytes
    yield figures
    yield from workload.notes(job, work.pipe)


def _set_up(work: workload.Workload) -> None:
    contender, device = work.job.contender, work.job.settings.device
    if work.job.is_hotplate:
        work.accelerate(work.pipe)
        return
    work.pipe.to(device)
    if contender in TORCH_COMPILE:
        peers.torch_compile(work.denoiser, contender, device)
        if (decoder := getattr(getattr(work.pipe, "vae", None), "decoder", None)) is not None:
            # As for a CPU, since one call an image does not repay a CUDA graph.
            peers.torch_compile(decoder, "compile-whole", workload.HOST)


def _encode(pixels: torch.Tensor) -> None:
    frames = pixels.reshape(-1, *pixels.shape[-3:]).float().mul(255).round().to(torch.uint8)
    for frame in frames.permute(0, 2, 3, 1).cpu().numpy():
        workload.png(Image.fromarray(frame.squeeze()))
