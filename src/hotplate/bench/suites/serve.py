"""Requests for a random one of three checkpoints, beside a diffusers loop that uses `.to()`."""

import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hotplate.bench import meters, served_checkpoints, server_process, workload
from hotplate.bench.results import Figures, Row, Target, best, ratio
from hotplate.bench.runner import Runner
from hotplate.bench.settings import Job, Settings
from hotplate.hf import loading

_REQUESTS = 96
_LONE_REQUESTS = 15


def measure(job: Job) -> Iterator[Figures]:
    settings = job.settings
    folders, memory = served_checkpoints.save(job)
    models = random.Random(0).choices(served_checkpoints.NAMES, k=settings.requests or _REQUESTS)
    if job.contender == "plain":
        yield {"mixed_image_s": _plain_loop(settings, folders, models)}
        return
    flags = ["--max-batch=1"] if job.contender == "hotplate-unbatched" else []
    with server_process.server(settings, folders, f"--memory={memory}", *flags) as client:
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
    return server_process.request_fields(settings, model, height, width)


def _image_seconds(client: server_process.Client, settings: Settings, models: list[str]) -> float:
    """Each client sends its next request when it has its answer."""
    with ThreadPoolExecutor(settings.clients) as clients:
        start = time.perf_counter()
        for _ in clients.map(client.generate, (_fields(settings, model) for model in models)):
            pass
        return (time.perf_counter() - start) / len(models)


def _overhead(client: server_process.Client, settings: Settings, models: list[str]) -> float:
    """What a lone client waits for, other than the pipeline's call and encoding the image."""
    rest = []
    for model in models:
        start = time.perf_counter()
        timings = client.generate(_fields(settings, model))["timings"]
        rest.append(time.perf_counter() - start - timings["run_s"] - timings["encode_s"])
    return statistics.median(rest)


def _plain_loop(settings: Settings, folders: dict[str, Path], models: list[str]) -> float:
    """It keeps the two checkpoints on the device that were used last, as the server may."""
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
            arguments = loading.call_arguments(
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


def run(runner: Runner) -> Iterator[Row]:
    for contender in runner.contenders("serve"):
        row = runner.measure("serve", contender)
        if contender == "plain" and runner.settings.device == workload.HOST:
            row.notes.append("on a CPU .to() moves nothing")
        yield row


def targets(rows: list[Row], settings: Settings) -> list[Target]:
    to_plain = ratio(best(rows, "mixed_image_s", "plain"), best(rows, "mixed_image_s", "hotplate"))
    return [
        *(
            Target(
                f"throughput of {name}, mixed / single",
                best(rows, "mixed_to_single_throughput_ratio", name),
                0.95,
                at_least=True,
            )
            for name in ("hotplate", "hotplate-unbatched")
        ),
        Target(
            "mixed throughput / that of plain on an accelerator",
            None if settings.device == workload.HOST else to_plain,
            4,
            at_least=True,
        ),
        Target("seconds added to a request", best(rows, "overhead_s", "hotplate"), 0.01),
    ]
