"""`cache_interval`: the time that it saves, beside the quality that it costs."""

from collections.abc import Iterator

import diffusers
import numpy as np

from hotplate.bench import meters, quality, workload
from hotplate.bench.results import Figures, Row, Target, best, ratio
from hotplate.bench.runner import Runner
from hotplate.bench.settings import Job, Settings

_EXACT, _CACHED = "hotplate", "hotplate-cached"


def measure(job: Job) -> Iterator[Figures]:
    settings = job.settings
    work = workload.load(job, workload.HOST, keep_pipe=True)
    if isinstance(work.pipe.scheduler, diffusers.DDPMScheduler):
        # DDPM draws fresh noise in every step, and needs hundreds of them.
        work.pipe.scheduler = diffusers.DDIMScheduler.from_config(work.pipe.scheduler.config)
        yield {"note": "with DDIM"}
    interval = settings.cache_interval if job.contender == _CACHED else 1
    work.accelerate(work.pipe, cache_interval=interval)
    np.save(job.output_file, work.unseen_outputs()[None])

    def draw() -> None:
        workload.call_pipeline(work.pipe, settings)

    yield {"image_s": meters.median_seconds(settings.device, draw, settings.rounds)}


def run(runner: Runner) -> Iterator[Row]:
    exact = Row(_EXACT)
    for contender in runner.contenders("reuse"):
        row = runner.measure("reuse", contender)
        files = [
            Job(runner.settings, runner.folder, name).output_file for name in (contender, _EXACT)
        ]
        if contender == _EXACT:
            exact = row
        elif speed := ratio(exact.figures.get("image_s"), row.figures.get("image_s")):
            row.figures |= {"speed_ratio": speed} | quality.psnr(*map(np.load, files))
        yield row


def targets(rows: list[Row], settings: Settings) -> Iterator[Target]:
    if (settings.steps, settings.cache_interval) == (48, 3):
        yield Target("speed", best(rows, "speed_ratio", _CACHED), 1.9, at_least=True)
        yield Target("PSNR in dB", best(rows, "psnr_db", _CACHED), 28, at_least=True)
