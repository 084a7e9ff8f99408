"""The one thread that uses a device: it runs batches, and copies the next checkpoint in."""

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
from hotplate.hf import loading
from hotplate.serve.checkpoint import Checkpoint
from hotplate.serve.errors import ApiError, log
from hotplate.serve.images import Pixels
from hotplate.serve.loras import Loras
from hotplate.serve.metrics import DeviceMetrics
from hotplate.serve.policy import Queue, Ticket
from hotplate.serve.tasks import Drawing, Task

Result = TypeVar("Result")


@dataclass(frozen=True)
class Drawn:
    pixels: Pixels
    began: float
    ended: float
    batch_size: int
    warnings: list[str]


@dataclass(eq=False)
class Job:
    """One image. Its future is never marked as running, so that it can be cancelled at any time."""

    checkpoint: Checkpoint
    task: Task
    drawing: Drawing
    loras: Loras
    ticket: Ticket
    future: "Future[Drawn]" = field(default_factory=Future)

    def settle(self, outcome: Drawn | ApiError) -> None:
        with contextlib.suppress(InvalidStateError):  # its client has just left
            if isinstance(outcome, Drawn):
                self.future.set_result(outcome)
            else:
                self.future.set_exception(outcome)


class _Abandoned(Exception):
    """Ends a pipeline's call from its step callback."""


class _DeviceLost(HotplateError):
    """Ends the worker, since only a new process can use the device again."""


class Worker:
    def __init__(self, max_wait: float, metrics: DeviceMetrics) -> None:
        self._max_wait, self._metrics = max_wait, metrics
        self._changed = threading.Condition()
        self._waiting: Queue[Job] = Queue()
        self._chores: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._is_open = True
        self._latest: Ticket | None = None
        self._prefetched: tuple[str, Loras] | None = None
        # Weak, so that a checkpoint that Ray drops is freed after its last image.
        self.last_used: weakref.WeakKeyDictionary[Checkpoint, float] = weakref.WeakKeyDictionary()
        metrics.queued.set_function(lambda: len(self._waiting))

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            self._require_open()
            for job in jobs:
                self._waiting.add(job, job.ticket)
            self._changed.notify()

    def withdraw(self, jobs: Sequence[Job]) -> None:
        """Those that are running end after the current step."""
        with self._changed:
            for job in jobs:
                job.future.cancel()
                self._waiting.discard(job)

    def between_batches(self, chore: Callable[[], Result]) -> "Future[Result]":
        future: Future[Result] = Future()
        with self._changed:
            self._require_open()
            self._chores.append((chore, future))
            self._changed.notify()
        return future

    def close(self) -> None:
        """`run` returns once what was accepted is done."""
        with self._changed:
            self._is_open = False
            self._changed.notify()

    def _require_open(self) -> None:
        if not self._is_open:
            raise _stopped()

    def run(self) -> None:
        """Work on the calling thread. Raises if the device is lost."""
        try:
            while self._take_a_turn():
                pass
        finally:
            with self._changed:
                self.close()
                for job in self._waiting:
                    job.settle(_stopped())
            for _, future in self._chores:
                if future.set_running_or_notify_cancel():
                    future.set_exception(_stopped())

    def _take_a_turn(self) -> bool:
        with self._changed:
            while self._is_open and not self._waiting and not self._chores:
                # Signals are handled here, but one that reaches another thread wakes nothing.
                self._changed.wait(timeout=0.5)
            if not self._waiting and not self._chores:
                return False
        for _ in range(len(self._chores)):
            self._run_chore(*self._chores.popleft())
        with self._changed:
            batch = self._upcoming()
            for job in batch:
                self._waiting.discard(job)
        try:
            self._run_batch(batch)
        finally:
            for job in batch:
                if not job.future.done():
                    job.settle(_stopped())
        return True

    def _run_chore(self, chore: Callable[[], Any], future: "Future[Any]") -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(chore())
            except _DeviceLost:
                future.set_exception(_stopped())
                raise
            except Exception as error:
                future.set_exception(error)

    def _upcoming(self) -> list[Job]:
        with self._changed:
            return self._waiting.next_batch(self._latest, monotonic(), self._max_wait)

    def _run_batch(self, batch: list[Job]) -> None:
        if not (batch := [job for job in batch if not job.future.done()]):
            return
        try:
            self._draw(batch)
            return
        except _Abandoned:
            retries = [batch]
        except ApiError as error:  # about the LoRAs, which all of them have
            require_device(batch[0].checkpoint.device)
            retries = []
            for job in batch:
                job.settle(ApiError(*error.args))
        except Exception as error:
            require_device(batch[0].checkpoint.device)
            # The cause may be one request, or the batch's size.
            retries = [[job] for job in batch] if len(batch) > 1 else []
            if not retries:
                batch[0].settle(_explained(error, batch[0].checkpoint.name))
        # Out here the failed call's frames are gone, and their tensors with them.
        for retry in retries:
            self._run_batch(retry)

    def _draw(self, batch: list[Job]) -> None:
        first, metrics, began = batch[0], self._metrics, monotonic()
        name = first.checkpoint.name
        if self._latest is not None and self._latest.model != name:
            metrics.swaps.labels(name).inc()
        self._latest, self._prefetched = first.ticket, None
        self.last_used[first.checkpoint], first.checkpoint.is_parked = began, False
        first.checkpoint.adapters.activate(first.loras)
        on_step = functools.partial(self._on_step, batch)
        pictures = first.task.draw([job.drawing for job in batch], on_step)
        ended = monotonic()
        metrics.batch_seconds.labels(name).observe(ended - began)
        metrics.batch_size.labels(name).observe(len(batch))
        for job, pixels in zip(batch, pictures, strict=True):
            metrics.queue_seconds.labels(name).observe(began - job.ticket.arrived)
            if isinstance(pixels, ApiError):
                job.settle(pixels)
            else:
                notes = loading.dropped_text(job.task.pipe, job.drawing.own)
                notes += job.checkpoint.adapters.notes()
                job.settle(Drawn(pixels, began, ended, len(batch), notes))

    def _on_step(self, batch: list[Job], done: float) -> None:
        running = batch[0].checkpoint
        self._metrics.steps.labels(running.name).inc()
        wanted = sum(not job.future.done() for job in batch)
        # Those who remain start again only if that is less work than carrying the others along.
        if wanted == 0 or wanted < len(batch) * (1 - done):
            raise _Abandoned
        for job in self._upcoming()[:1]:
            plan = (job.ticket.model, job.loras)
            if job.ticket.model != running.name and plan != self._prefetched:
                self._prefetched = plan
                # A fault here is that job's, which will meet it again in its own turn.
                with contextlib.suppress(Exception):
                    self._prefetch(job.checkpoint, job.loras, running)

    def _prefetch(self, upcoming: Checkpoint, loras: Loras, running: Checkpoint) -> None:
        upcoming.adapters.activate(loras)  # first, since they are merged into the copy
        idle = [each for each in self.last_used if each not in (upcoming, running)]
        with self._changed:
            idle.sort(key=lambda each: (self._waiting.awaits(each.name), self.last_used[each]))
        if upcoming.bring_in(running, idle):
            self._metrics.prefetches.labels(upcoming.name).inc()


def _stopped() -> ApiError:
    return ApiError(503, "the server is stopping; send the request again", code="stopping")


def require_device(device: torch.device) -> None:
    """After some faults CUDA refuses all further work, and only a new process helps."""
    try:
        torch.ones(1, device=device).item()
    except torch.OutOfMemoryError:
        pass
    except RuntimeError as error:
        raise _DeviceLost(f"{device} has stopped working ({error}); start again") from error


def _explained(error: Exception, model: str) -> ApiError:
    if isinstance(error, BudgetError | torch.OutOfMemoryError):
        log.error("%r ran out of memory: %r", model, error)
        message = "the image does not fit in the device's memory; ask for a smaller size"
        return ApiError(400, message, "size", "out_of_memory")
    if isinstance(error, ValueError):  # how pipelines refuse their arguments
        return ApiError(400, f"{model!r} refused the request: {error}")
    # Its repr, because a message may quote the prompt, line breaks and all.
    log.error("%r failed: %r\n%s", model, error, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(500, f"{model!r} failed with {type(error).__name__}; the server's log has more")
