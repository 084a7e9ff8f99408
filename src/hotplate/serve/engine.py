"""One device's backend: prepares requests, queues their images, and encodes what comes back."""

import asyncio
import dataclasses
import logging
import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from time import monotonic
from typing import Any

import diffusers
from prometheus_client import Metric

from hotplate import loading
from hotplate.hf import calling
from hotplate.serve import images
from hotplate.serve.admission import UploadBudget
from hotplate.serve.config import Config
from hotplate.serve.loras import LoraFolder
from hotplate.serve.metrics import DeviceMetrics
from hotplate.serve.model import ServedModel, device_of, load_model
from hotplate.serve.request import SEEDS, ImageRequest
from hotplate.serve.scheduler import QueueEntry
from hotplate.serve.worker import DeviceWorker, DrawnImage, ImageJob, require_device

# A scrape waits this long for a busy device, and then gives the previous reading of its memory.
_READING_SECONDS = 0.25
# Each holds a few copies of an upload at its full size, which can come to gigabytes.
_DECODERS = 2
_UNWANTED_WARNINGS = (
    "part of your input was truncated",  # quotes the prompt
    "No LoRA keys associated to",  # comes with every LoRA that leaves a text encoder alone
    "passed a non-standard module",  # prints every layer of a safety checker
)


class Engine:
    """Serves the models of one device. `worker.run` must be called on a thread of its own."""

    def __init__(self, config: Config) -> None:
        _quieten_libraries()
        self._config = config
        self._decoders = ThreadPoolExecutor(_DECODERS, "hotplate-decode")
        self._uploads = UploadBudget(config.limits.uploads)
        self._loras = LoraFolder(config.lora_dir)
        self._metrics = DeviceMetrics()
        self._reading: Future[None] | None = None
        self.worker = DeviceWorker(config.max_wait, self._metrics)

    def load(self, name: str) -> ServedModel:
        """Load a model, on the worker's thread. It stays for as long as the caller holds it."""
        try:
            model = load_model(name, self._config)
        except Exception:
            require_device(device_of(self._config))
            raise
        self.worker.last_used[model] = monotonic()
        return model

    async def generate(self, model: ServedModel, request: ImageRequest) -> dict[str, Any]:
        """Return the response's body. Cancelling this withdraws the images, running or not."""
        arrived = monotonic()
        if request.image is None and not request.lora:  # nothing to read, so spare the thread hop
            jobs = self._jobs(model, request)
        else:
            threads = None if request.image is None else self._decoders
            loop = asyncio.get_running_loop()
            jobs = await loop.run_in_executor(threads, self._jobs, model, request)
        with self._uploads.reservation() as reserve:
            reserve(jobs[0].call.upload_bytes)  # the jobs share them
            self.worker.submit(jobs)
            try:
                results = await asyncio.gather(*(_finished(job, request) for job in jobs))
            finally:
                self.worker.withdraw(jobs)
        drawn = [each for each, _ in results]
        began, ended = min(each.began for each in drawn), max(each.ended for each in drawn)
        height, width, _ = drawn[0].pixels.shape
        now = monotonic()
        return {
            "created": int(time.time()),
            "model": request.model,
            "size": f"{width}x{height}",
            "output_format": request.output_format,
            "seed": request.seed,
            "batch_size": max(each.batch_size for each in drawn),
            "warnings": drawn[0].warnings,
            "timings": {
                "queue_s": began - arrived,
                "run_s": ended - began,
                "encode_s": now - ended,
                "total_s": now - arrived,
            },
            "data": [item for _, item in results],
        }

    def _jobs(self, model: ServedModel, request: ImageRequest) -> list[ImageJob]:
        """Return a job for each image of the request."""
        chosen = sorted(request.lora, key=lambda lora: lora.name)
        loras = tuple((self._loras.find(lora.name), lora.scale) for lora in chosen)
        call, config = model.prepare(request), self._config
        # A batch is never more work than the largest image that is allowed.
        fitting = config.limits.pixels // math.prod(model.working_size(call.size))
        can_batch = calling.can_batch(call.pipe, call.arguments)
        max_batch = min(config.max_batch, fitting) if can_batch else 1
        key = (id(call.pipe), call.size, calling.batch_key(call.arguments))
        entry = QueueEntry(monotonic(), model.name, loras, key, max_batch)
        seeds = [(request.seed + offset) % SEEDS for offset in range(request.n)]
        return [ImageJob(model, dataclasses.replace(call, seed=s), loras, entry) for s in seeds]

    async def metrics(self) -> list[Metric]:
        if self._reading is None or self._reading.done():
            self._reading = self.worker.between_batches(
                lambda: self._metrics.read(self.worker.last_used)
            )
        await asyncio.wait([asyncio.wrap_future(self._reading)], timeout=_READING_SECONDS)
        return self._metrics.collect()


async def _finished(job: ImageJob, request: ImageRequest) -> tuple[DrawnImage, dict[str, Any]]:
    """Await an image and encode it. Returns it with its item of the response's `data`."""
    drawn = await asyncio.wrap_future(job.future)
    format = request.output_format
    text = await asyncio.to_thread(images.encode, drawn.pixels, format, request.output_compression)
    # Nothing is stored, so a URL holds the image itself.
    value = f"data:image/{format};base64,{text}" if request.response_format == "url" else text
    return drawn, {request.response_format: value, "seed": job.call.seed}


def _quieten_libraries() -> None:
    """Keep prompts, and the chatter of each LoRA that is loaded, out of the process's log."""
    loading.hide_progress_bars()
    for handler in diffusers.utils.logging.get_logger().handlers:
        handler.addFilter(_is_wanted)


def _is_wanted(record: logging.LogRecord) -> bool:
    return not any(words in str(record.msg) for words in _UNWANTED_WARNINGS)
