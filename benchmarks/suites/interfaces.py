"""Each feature through Python, the server and the command line, at two sizes that are odd."""

import gc
import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import hotplate
from benchmarks import images
from hotplate.bench import meters, quality, random_loras, serving, workload
from hotplate.bench.harness import Harness
from hotplate.bench.results import Figures, Row
from hotplate.bench.settings import PROMPT, BenchJob, Settings
from hotplate.errors import HotplateError
from hotplate.hf import calling

_Size = tuple[int, int]  # height and width
# Shares of the height and width that the settings give.
_SIZES = {"small": (3 / 8, 1 / 2), "large": (1, 5 / 4)}
_LORA, _LORA_RANK = "random", 16
_PLAIN_COMMAND = """
import json, sys, torch
from hotplate.hf.calling import call_arguments
from hotplate.loading import load_pipeline
model, variant, dtype, device, call, output = json.loads(sys.argv[1])
pipe = load_pipeline(model, dtype=getattr(torch, dtype), variant=variant).to(device)
pipe(**call_arguments(pipe, **call)).images[0].save(output)
"""


def _has(contender: str, feature: str) -> bool:
    return contender in (f"hotplate-{feature}", "hotplate-all")


def odd_sizes(settings: Settings) -> dict[str, _Size]:
    """Heights and widths that are odd multiples of 16, so that latents do not halve evenly."""
    height, width = settings.height or 1024, settings.width or 1024
    return {
        name: (16 * (int(height * tall / 16) | 1), 16 * (int(width * wide / 16) | 1))
        for name, (tall, wide) in _SIZES.items()
    }


class _Setup:
    """A contender's features, and how each interface is asked for them."""

    def __init__(self, job: BenchJob) -> None:
        self.job, self.settings = job, job.settings
        self.model, self.variant = job.settings.model, job.settings.variant
        self.is_ours = job.is_hotplate
        self.lora: Path | None = None
        self.options: dict[str, Any] = {}
        if job.memory is not None:
            self.options["memory"] = job.memory
        if _has(job.contender, "int8"):
            self.options["quantize"] = "int8"
        if _has(job.contender, "cached"):
            self.options["cache_interval"] = job.settings.cache_interval

    def prepare(self) -> Any:
        """Write the LoRA and the bundle that the other interfaces read, and return the pipeline."""
        job, pipe = self.job, workload.load_pipeline(self.settings)
        if calling.makes_video(pipe) or not calling.takes(pipe, "prompt"):
            raise HotplateError("it draws no image from a prompt; give another --model")
        if not self.is_ours:
            return pipe.to(self.settings.device)
        if _has(job.contender, "lora"):
            self.lora = job.folder / "loras" / f"{_LORA}.safetensors"
            random_loras.write(pipe, self.lora, seed=0, rank=_LORA_RANK)
        hotplate.accelerate(pipe, **job.options | self.options)
        if _has(job.contender, "bundle"):
            for size in odd_sizes(self.settings).values():
                self.draw(pipe, size)
            hotplate.save(pipe, job.saved_folder)
            self.model, self.variant = str(job.saved_folder), None
            pipe = hotplate.load(self.model, **job.options | self.options)
            pipe.set_progress_bar_config(disable=True)
        if self.lora:
            pipe.load_lora_weights(self.lora)
        return pipe

    def _call(self, size: _Size) -> dict[str, Any]:
        prompt, steps = self.settings.prompt or PROMPT, self.settings.steps
        return {"prompt": prompt, "seed": 0, "steps": steps, "height": size[0], "width": size[1]}

    def flags(self, **more: Any) -> list[str]:
        given = self.options | {"variant": self.variant} | more
        return [f"--{name.replace('_', '-')}={v}" for name, v in given.items() if v is not None]

    def draw(self, pipe: Any, size: _Size) -> bytes:
        image = pipe(**calling.call_arguments(pipe, **self._call(size))).images[0]
        return workload.png(image, compress_level=1)  # as the server does

    def request(self, client: serving.Client, size: _Size) -> bytes:
        fields = serving.request_fields(self.settings, "model", *size)
        answer = client.generate(fields | ({"lora": {"name": _LORA}} if self.lora else {}))
        return images.files_in(answer)[0]

    def command(self, size: _Size) -> bytes:
        settings, call, file = self.settings, self._call(size), self.job.folder / "image.png"
        if self.is_ours:
            flags = self.flags(model=self.model, lora=self.lora, output=file, **call)
            command = serving.hotplate_command("generate", settings, *flags)
        else:
            given = [self.model, self.variant, settings.dtype_name, settings.device, call, file]
            command = [sys.executable, "-c", _PLAIN_COMMAND, json.dumps(given, default=str)]
        if subprocess.run(command).returncode:
            raise HotplateError("the command failed; see workers.log in --work-dir")
        return file.read_bytes()


def measure(job: BenchJob) -> Iterator[Figures]:
    settings, setup, sizes = job.settings, _Setup(job), odd_sizes(job.settings)
    files: dict[str, list[bytes]] = {name: [] for name in sizes}

    def seconds(name: str, draw: Callable[[_Size], bytes], rounds: int = 1) -> float:
        return meters.median_seconds(
            workload.HOST, lambda: files[name].append(draw(sizes[name])), rounds
        )

    def steady(interface: str, draw: Callable[[_Size], bytes]) -> Iterator[Figures]:
        for name in sizes:
            seconds(name, draw)
            yield {f"{name}_{interface}_s": seconds(name, draw, settings.rounds)}

    pipe = setup.prepare()
    yield from steady("python", partial(setup.draw, pipe))
    np.save(job.output_file, images.pixels(files["large"][-1]) / 255)
    if setup.is_ours:
        yield from workload.notes(job, pipe)
    else:
        yield {"note": " and ".join(f"{width}x{height}" for height, width in sizes.values())}
    del pipe  # the other processes need the device's memory
    gc.collect()
    if settings.device != workload.HOST:
        torch.accelerator.empty_cache()

    if setup.is_ours:
        flags = [*setup.flags(lora_dir=setup.lora and setup.lora.parent), "--no-warm-up"]
        with serving.server(settings, {"model": setup.model}, *flags) as client:
            yield from steady("server", partial(setup.request, client))
    yield {f"{name}_command_s": seconds(name, setup.command) for name in sizes}
    by_size = [list(map(images.pixels, each)) for each in files.values()]
    yield {"agreement_db": min(images.image_db(x, each[0]) for each in by_size for x in each)}


def run(harness: Harness, contenders: Sequence[str]) -> Iterator[Row]:
    plain = None
    for contender in contenders:
        for memory in harness.budgets() if _has(contender, "streamed") else [None]:
            row = harness.measure(measure, contender, memory)
            plain = row if contender == "plain" else plain
            row.compare(plain, quality.error)
            yield row
