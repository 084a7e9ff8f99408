"""Requests for a random one of three checkpoints, beside a diffusers loop that uses `.to()`."""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hotplate import loading
from hotplate.bench import meters, serving, workload
from hotplate.bench.harness import Harness
from hotplate.bench.results import Figures, Row
from hotplate.bench.settings import BenchJob, Settings
from hotplate.hf import calling

_REQUESTS = 96
_LONE_REQUESTS = 15


def run(harness: Harness, contenders: Sequence[str]) -> Iterator[Row]:
    for contender in contenders:
        row = harness.measure(measure, contender)
        if contender == "plain" and harness.settings.device == workload.HOST:
            row.notes.append("on a CPU .to() moves nothing")
        yield row


def measure(job: BenchJob) -> Iterator[Figures]:
    settings = job.settings
    folders, memory = serving.save_checkpoints(job)
    models = random.Random(0).choices(serving.CHECKPOINTS, k=settings.requests or _REQUESTS)
    if job.contender == "plain":
        yield {"mixed_image_s": _plain_loop(settings, folders, models)}
        return
    flags = ["--max-batch=1"] if job.contender == "hotplate-unbatched" else []
    with serving.server(settings, folders, f"--memory={memory}", *flags) as client:
        single = models[:1] * len(models)
        _image_seconds(client, settings, models[: settings.clients])  # the first at this size
        yield {"overhead_s": _overhead(client, settings, single[:_LONE_REQUESTS])}
        # In turns, so that a machine that changes its pace slows both alike.
        rounds = [
            [_image_seconds(client, settings, each) for each in (single, models)]
            for _ in range(settings.rounds)
        ]
        yield {
            "single_image_s": statistics.median(one for one, _ in rounds),
            "mixed_image_s": statistics.median(mixed for _, mixed in rounds),
            "mixed_to_single_throughput_ratio": statistics.median(a / b for a, b in rounds),
        }


def _fields(settings: Settings, model: str) -> dict[str, Any]:
    height, width = settings.height or settings.width, settings.width or settings.height
    return serving.request_fields(settings, model, height, width)


def _image_seconds(client: serving.Client, settings: Settings, models: list[str]) -> float:
    """Seconds per image, when each client sends its next request as soon as it has an answer."""
    with ThreadPoolExecutor(settings.clients) as clients:
        start = time.perf_counter()
        for _ in clients.map(client.generate, (_fields(settings, model) for model in models)):
            pass
        return (time.perf_counter() - start) / len(models)


def _overhead(client: serving.Client, settings: Settings, models: list[str]) -> float:
    """What a lone client waits for, other than the pipeline's call and encoding the image."""
    rest = []
    for model in models:
        start = time.perf_counter()
        timings = client.generate(_fields(settings, model))["timings"]
        rest.append(time.perf_counter() - start - timings["run_s"] - timings["encode_s"])
    return statistics.median(rest)


def _plain_loop(settings: Settings, folders: dict[str, Path], models: list[str]) -> float:
    """Seconds per image in plain diffusers, with the last two checkpoints kept on the device."""
    pipes = {n: loading.load_pipeline(str(f), dtype=settings.dtype) for n, f in folders.items()}
    on_device: list[str] = []

    def draw(names: list[str]) -> None:
        for name in names:
            if name in on_device:
                on_device.remove(name)
            else:
                if len(on_device) == 2:
                    pipes[on_device.pop(0)].to(workload.HOST)
                pipes[name].to(settings.device).set_progress_bar_config(disable=True)
            on_device.append(name)
            fields = _fields(settings, name)
            arguments = calling.call_arguments(
                pipes[name],
                prompt=fields["prompt"],
                seed=fields["seed"],
                steps=settings.steps,
                height=settings.height or settings.width,
                width=settings.width or settings.height,
            )
            pipes[name](**arguments)

    draw(list(pipes))
    return meters.seconds(settings.device, lambda: draw(models)) / len(models)
