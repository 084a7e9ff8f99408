"""Timing contenders in turns, so that a machine whose speed drifts slows them all alike.

Each keeps its own worker process, which sleeps while another has its turn. They do so in groups
that fit in RAM, and one row, the reference, stays for every group. On an accelerator each runs
alone, since hotplate plans by the device memory that is free.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Self

from hotplate.bench import meters
from hotplate.bench.harness import Harness, LiveJob
from hotplate.bench.results import Row
from hotplate.bench.worker import PAUSE, Running
from hotplate.weights.host import spare_ram

PEAK = "peak_ram_bytes"
_IN_GROUPS = "took turns with a few rows at a time, for lack of RAM"
_APART = "not timed in turns with {}, for lack of RAM"

_Times = dict[str, list[float]]  # each timer's seconds, in the order of the rounds


def take(**timers: Callable[[], float]) -> Running:
    """In a worker: sleep, and at each turn call every timer. Its name is that of its figure."""
    yield {PEAK: meters.peak_host_bytes()}
    while (yield PAUSE):
        yield {name: timer() for name, timer in timers.items()}


class Turns:
    """Times the jobs that are added, at the latest when its `with` block ends.

    A timer's figure, such as `step_s`, is the median of `--rounds` turns. `step_to_NAME_ratio` is
    the median of each round's ratio to the reference, which is the row with the label `NAME`.
    """

    def __init__(self, harness: Harness, reference: str) -> None:
        self._harness, self._reference = harness, reference
        self._shares_machine = harness.settings.device.type == "cpu"
        self._room, self._largest_peak = spare_ram(), 0
        self._live: list[LiveJob] = []
        self._times: dict[LiveJob, _Times] = {}
        self._groups = 0  # that the reference was timed in

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._time_group(keep_reference=False)
        finally:
            for job in self._live:
                job.stop()

    def make_room(self, peak: int | None = None) -> None:
        """Time and end other jobs, until one more fits. `peak` is its RAM, if that is known."""
        need = peak or self._largest_peak + 2 * self._harness.weight_bytes
        for keep_reference in (True, False):
            if need + sum(job.row.figures[PEAK] for job in self._live) > self._room:
                self._time_group(keep_reference)

    def add(self, job: LiveJob) -> None:
        """Include a job that waits in `take`. One that has failed is left out."""
        if job.is_paused:
            self._live.append(job)
            self._largest_peak = max(self._largest_peak, job.row.figures[PEAK])
        if not self._shares_machine:
            self._time_group(keep_reference=False)

    def _time_group(self, keep_reference: bool) -> None:
        if any(job not in self._times for job in self._live):
            self._record(self._rounds())
        for job in self._live:
            if not (keep_reference and job.row.label == self._reference):
                job.finish()
        self._live = [job for job in self._live if job.is_paused]

    def _rounds(self) -> dict[LiveJob, _Times]:
        """Return the times of every job that lasted through all rounds."""
        times: dict[LiveJob, _Times] = {job: defaultdict(list) for job in self._live}
        for _ in range(self._harness.settings.rounds):
            for job in self._live:
                for name, seconds in job.take_turn().items():
                    times[job][name].append(seconds)
        return {job: each for job, each in times.items() if job.is_paused}

    def _record(self, group: dict[LiveJob, _Times]) -> None:
        base = next((each for job, each in group.items() if job.row.label == self._reference), {})
        self._groups += bool(base)
        for job, times in group.items():
            for name, seconds in times.items():
                (so_far := self._times.setdefault(job, {}).setdefault(name, [])).extend(seconds)
                job.row.figures[name] = statistics.median(so_far)
                if name in base:
                    ratios = (ours / its for ours, its in zip(seconds, base[name], strict=True))
                    job.row.figures[self._ratio_name(name)] = statistics.median(ratios)
        for job in self._times:
            if job.row.label == self._reference:
                self._relate_others_to(job.row)

    def _relate_others_to(self, reference: Row) -> None:
        """Give a ratio to the rows that were timed apart from the reference, and say so."""
        notes = [(reference, _IN_GROUPS)] if self._groups > 1 else []
        for job, times in self._times.items():
            for name in times.keys() & reference.figures.keys():
                if self._ratio_name(name) not in job.row.figures:
                    job.row.add_ratio(self._ratio_name(name), name, reference.figures[name])
                    notes.append((job.row, _APART.format(self._reference)))
        for row, note in notes if self._shares_machine else ():
            if note not in row.notes:
                row.notes.append(note)

    def _ratio_name(self, name: str) -> str:
        return f"{name.removesuffix('_s')}_to_{self._reference}_ratio"
