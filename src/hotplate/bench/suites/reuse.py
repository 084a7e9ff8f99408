"""The image suite for the step cache alone: without and with `cache_interval`."""

from collections.abc import Iterator, Sequence

import diffusers

from hotplate.bench import workload
from hotplate.bench.harness import Harness
from hotplate.bench.results import Figures, Row
from hotplate.bench.settings import CACHED, BenchJob
from hotplate.bench.suites import image


def run(harness: Harness, contenders: Sequence[str]) -> Iterator[Row]:
    cached = {"cache_interval": harness.settings.cache_interval}
    return image.beside_reference(
        harness.measure(measure, contender, options=cached if contender == CACHED else None)
        for contender in contenders
    )


def measure(job: BenchJob) -> Iterator[Figures]:
    work = workload.load(job, workload.HOST, keep_pipe=True)
    if job.settings.scheduler is None and isinstance(work.pipe.scheduler, diffusers.DDPMScheduler):
        # DDPM draws fresh noise in every step, and needs hundreds of them.
        workload.set_scheduler(work.pipe, "ddim")
        yield {"note": "with DDIM"}
    yield from image.measure_images(work)
