"""The swap suite, with a soak: host RAM and the outputs must not change over many swaps."""

from collections.abc import Iterator, Sequence

from benchmarks.settings import project
from hotplate.bench import meters, quality
from hotplate.bench.harness import Harness
from hotplate.bench.results import Figures, Row
from hotplate.bench.settings import BenchJob
from hotplate.bench.suites import swap


def run(harness: Harness, contenders: Sequence[str]) -> Iterator[Row]:
    for row in swap.run(harness, contenders):
        # At seconds a swap, plain diffusers would take a quarter of an hour.
        if row.contender == "hotplate" and row.reason is None:
            row.extend(harness.measure(measure_growth, "hotplate", title="swap, growth"))
        yield row


def measure_growth(job: BenchJob) -> Iterator[Figures]:
    device, pair = job.settings.device, swap.CheckpointPair(job)
    before = pair.outputs()
    meters.seconds(device, pair.switch_and_step, 2 * meters.WARM_UP_STEPS)
    host = meters.host_bytes()
    meters.seconds(device, pair.switch_and_step, project(job.settings).swaps)
    yield {"host_growth_bytes": meters.host_bytes() - host}
    yield quality.error(pair.outputs(), before, name="drift")
