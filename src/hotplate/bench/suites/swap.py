"""Switching between two checkpoints of the denoiser, beside diffusers' `.to()`."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from hotplate.bench import meters, quality, workload
from hotplate.bench.harness import Harness
from hotplate.bench.results import Figures, Row
from hotplate.bench.settings import BenchJob


def run(harness: Harness, contenders: Sequence[str]) -> Iterator[Row]:
    for contender in contenders:
        if contender == "plain" and harness.settings.device == workload.HOST:
            yield Row(contender, reason="needs an accelerator", skipped=True)
            continue
        row = harness.measure(measure, contender)
        if size := row.figures.get("weight_bytes"):
            row.add_ratio("host_to_weights_ratio", "host_bytes", 2 * size)
            row.figures["link_s"] = link = size / harness.link_speed
            row.add_ratio("switch_to_link_ratio", "switch_s", link)
        yield row


class CheckpointPair:
    """Two checkpoints of the denoiser, which take turns on the device."""

    def __init__(self, job: BenchJob) -> None:
        self._device = job.settings.device
        self._both = [workload.load(job, workload.HOST, checkpoint=index) for index in range(2)]
        self._turn = 0
        self.weight_bytes = meters.weight_bytes(self.active.denoiser)  # of one
        # Without a budget a CPU has no second copy to swap. This one holds one checkpoint.
        memory = self.weight_bytes * 5 // 4 if self._device == workload.HOST else None
        for work in self._both if job.is_hotplate else []:
            work.accelerate(work.denoiser, memory=memory)

    @property
    def active(self) -> workload.Workload:
        return self._both[self._turn]

    def switch(self) -> None:
        self.active.denoiser.to("cpu")
        self._turn = 1 - self._turn
        self.active.denoiser.to(self._device)

    def switch_and_step(self) -> torch.Tensor:
        self.switch()
        return self.active.step()

    def outputs(self) -> NDArray[np.float32]:
        """Switch twice, and return the output of each checkpoint, always in the same order."""
        outputs = {}
        for _ in range(2):
            output = self.switch_and_step()
            outputs[self._turn] = workload.to_array(output)
        return np.stack([outputs[0], outputs[1]])


def measure(job: BenchJob) -> Iterator[Figures]:
    device, rounds = job.settings.device, job.settings.rounds
    libraries = meters.library_bytes(device, job.settings.dtype)
    pair = CheckpointPair(job)
    yield {"weight_bytes": pair.weight_bytes}
    before = pair.outputs()
    # Both checkpoints, or the other one would capture its graph while a switch is timed.
    meters.seconds(device, pair.switch_and_step, 2 * meters.WARM_UP_STEPS)
    yield {"step_s": pair.active.step_seconds()}
    if device != workload.HOST:  # where `.to()` has nothing to move, and the step does the copying
        yield {"switch_s": meters.median_seconds(device, pair.switch, rounds)}
    yield {"switch_and_step_s": meters.median_seconds(device, pair.switch_and_step, rounds)}
    yield {"host_bytes": meters.host_bytes() - libraries}
    yield quality.error(pair.outputs(), before, name="drift")
    yield from workload.notes(job, pair.active.denoiser)
