"""The one thread that uses a device: it runs batches, and prefetches the next model."""

import contextlib
import functools
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, TypeVar

import torch

from hotplate.errors import BudgetError, HotplateError
from hotplate.hf import calling
from hotplate.serve.batches import ImageCall, run_batch
from hotplate.serve.errors import ApiError, log
from hotplate.serve.images import Pixels
from hotplate.serve.loras import Loras
from hotplate.serve.metrics import DeviceMetrics
from hotplate.serve.model import ServedModel
from hotplate.serve.scheduler import QueueEntry, Scheduler

Result = TypeVar("Result")


@dataclass(frozen=True)
class DrawnImage:
    """A finished image, with the times and the size of its batch."""

    pixels: Pixels
    began: float
    ended: float
    batch_size: int
    warnings: list[str]


@dataclass(eq=False)
class ImageJob:
    """One image to draw. Its future is never marked as running, so it can always be cancelled."""

    model: ServedModel
    call: ImageCall
    loras: Loras
    entry: QueueEntry
    future: "Future[DrawnImage]" = field(default_factory=Future)

    def resolve(self, outcome: DrawnImage | ApiError) -> None:
        with contextlib.suppress(InvalidStateError):  # its client has just left
            if isinstance(outcome, DrawnImage):
                self.future.set_result(outcome)
            else:
                self.future.set_exception(outcome)


class _Cancelled(Exception):
    """Ends a pipeline's call from its step callback."""


class _DeviceLost(HotplateError):
    """Ends the worker, since only a new process can use the device again."""


class DeviceWorker:
    """Runs the scheduler's batches on the thread that calls `run`. Any thread may add work."""

    def __init__(self, max_wait: float, metrics: DeviceMetrics) -> None:
        self._max_wait, self._metrics = max_wait, metrics
        self._changed = threading.Condition()
        self._waiting: Scheduler[ImageJob] = Scheduler()
        self._deferred: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._is_open = True
        self._previous: QueueEntry | None = None
        self._prefetched: tuple[str, Loras] | None = None
        # Weak, so that a checkpoint that Ray drops is freed after its last image.
        self.last_used: weakref.WeakKeyDictionary[ServedModel, float] = weakref.WeakKeyDictionary()
        metrics.queued.set_function(lambda: len(self._waiting))

    def submit(self, jobs: Sequence[ImageJob]) -> None:
        with self._changed:
            self._require_open()
            for job in jobs:
                self._waiting.add(job, job.entry)
            self._changed.notify()

    def withdraw(self, jobs: Sequence[ImageJob]) -> None:
        """Cancel these jobs. Those that are running end after the current step."""
        with self._changed:
            for job in jobs:
                job.future.cancel()
                self._waiting.discard(job)

    def between_batches(self, function: Callable[[], Result]) -> "Future[Result]":
        """Have `function` called on the device's thread, before the next batch."""
        future: Future[Result] = Future()
        with self._changed:
            self._require_open()
            self._deferred.append((function, future))
            self._changed.notify()
        return future

    def close(self) -> None:
        """Accept no more work. `run` returns once what was accepted is done."""
        with self._changed:
            self._is_open = False
            self._changed.notify()

    def _require_open(self) -> None:
        if not self._is_open:
            raise _stopped()

    def run(self) -> None:
        """Work on the calling thread. Raises if the device is lost."""
        try:
            while self._run_once():
                pass
        finally:
            with self._changed:
                self.close()
                for job in self._waiting:
                    job.resolve(_stopped())
            for _, future in self._deferred:
                if future.set_running_or_notify_cancel():
                    future.set_exception(_stopped())

    def _run_once(self) -> bool:
        """Wait for work, and run the deferred functions and one batch. False once closed."""
        with self._changed:
            while self._is_open and not self._waiting and not self._deferred:
                # Signals are handled here, but one that reaches another thread wakes nothing.
                self._changed.wait(timeout=0.5)
            if not self._waiting and not self._deferred:
                return False
        for _ in range(len(self._deferred)):
            self._run_deferred(*self._deferred.popleft())
        with self._changed:
            batch = self._next_batch()
            for job in batch:
                self._waiting.discard(job)
        try:
            self._run_batch(batch)
        finally:
            for job in batch:
                if not job.future.done():
                    job.resolve(_stopped())
        return True

    def _run_deferred(self, function: Callable[[], Any], future: "Future[Any]") -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except _DeviceLost:
                future.set_exception(_stopped())
                raise
            except Exception as error:
                future.set_exception(error)

    def _next_batch(self) -> list[ImageJob]:
        with self._changed:
            return self._waiting.next_batch(self._previous, monotonic(), self._max_wait)

    def _run_batch(self, batch: list[ImageJob]) -> None:
        """Run a batch. If it fails, run its images one by one, so that only one is refused."""
        if not (batch := [job for job in batch if not job.future.done()]):
            return
        try:
            self._execute(batch)
            return
        except _Cancelled:
            retries = [batch]
        except ApiError as error:  # about the LoRAs, which all of them have
            require_device(batch[0].model.device)
            retries = []
            for job in batch:
                job.resolve(ApiError(*error.args))
        except Exception as error:
            require_device(batch[0].model.device)
            # The cause may be one request, or the batch's size.
            retries = [[job] for job in batch] if len(batch) > 1 else []
            if not retries:
                batch[0].resolve(_as_api_error(error, batch[0].model.name))
        # Out here the failed call's frames are gone, and their tensors with them.
        for retry in retries:
            self._run_batch(retry)

    def _execute(self, batch: list[ImageJob]) -> None:
        first, metrics, began = batch[0], self._metrics, monotonic()
        name = first.model.name
        if self._previous is not None and self._previous.model != name:
            metrics.swaps.labels(name).inc()
        self._previous, self._prefetched = first.entry, None
        self.last_used[first.model], first.model.is_parked = began, False
        first.model.loras.activate(first.loras)
        on_step = functools.partial(self._on_step, batch)
        outcomes = run_batch([job.call for job in batch], on_step)
        ended = monotonic()
        metrics.batch_seconds.labels(name).observe(ended - began)
        metrics.batch_size.labels(name).observe(len(batch))
        for job, pixels in zip(batch, outcomes, strict=True):
            metrics.queue_seconds.labels(name).observe(began - job.entry.arrived)
            if isinstance(pixels, ApiError):
                job.resolve(pixels)
            else:
                notes = calling.dropped_text(job.call.pipe, job.call.arguments)
                notes += job.model.loras.notes()
                job.resolve(DrawnImage(pixels, began, ended, len(batch), notes))

    def _on_step(self, batch: list[ImageJob], done: float) -> None:
        """Stop a batch whose clients have left, and prefetch the model of the next one."""
        running = batch[0].model
        self._metrics.steps.labels(running.name).inc()
        wanted = sum(not job.future.done() for job in batch)
        # Those who remain start again only if that is less work than carrying the others along.
        if wanted == 0 or wanted < len(batch) * (1 - done):
            raise _Cancelled
        for job in self._next_batch()[:1]:
            plan = (job.entry.model, job.loras)
            if job.entry.model != running.name and plan != self._prefetched:
                self._prefetched = plan
                # A fault here is that job's, which will meet it again in its own turn.
                with contextlib.suppress(Exception):
                    self._prefetch(job.model, job.loras, running)

    def _prefetch(self, upcoming: ServedModel, loras: Loras, running: ServedModel) -> None:
        upcoming.loras.activate(loras)  # first, since they are merged into the copy
        idle = [each for each in self.last_used if each not in (upcoming, running)]
        with self._changed:
            idle.sort(key=lambda each: (self._waiting.has_waiting(each.name), self.last_used[each]))
        if upcoming.prefetch(running, idle):
            self._metrics.prefetches.labels(upcoming.name).inc()


def _stopped() -> ApiError:
    return ApiError(503, "the server is stopping; send the request again", code="stopping")


def require_device(device: torch.device) -> None:
    """Raise if the device is lost. After some faults CUDA works only in a new process."""
    try:
        torch.ones(1, device=device).item()
    except torch.OutOfMemoryError:
        pass
    except RuntimeError as error:
        raise _DeviceLost(f"{device} has stopped working ({error}); start again") from error


def _as_api_error(error: Exception, model: str) -> ApiError:
    if isinstance(error, BudgetError | torch.OutOfMemoryError):
        log.error("%r ran out of memory: %r", model, error)
        message = "the image does not fit in the device's memory; ask for a smaller size"
        return ApiError(400, message, "size", "out_of_memory")
    if isinstance(error, ValueError):  # how pipelines refuse their arguments
        return ApiError(400, f"{model!r} refused the request: {error}")
    # Its repr, because a message may quote the prompt, line breaks and all.
    log.error("%r failed: %r\n%s", model, error, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(500, f"{model!r} failed with {type(error).__name__}; the server's log has more")
