"""What /metrics says about one device. Labels hold configured names, and never a client's text."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

if TYPE_CHECKING:
    from hotplate.serve.model import ServedModel

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300, 600)


class DeviceMetrics:
    """The counters that the worker updates, and the latest reading of its models' reports."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._readings: list[Metric] = []

        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"hotplate_{name}", meaning, ["model"], registry=registry)

        def histogram(name: str, meaning: str, buckets: Iterable[float] = SECONDS) -> Histogram:
            bounds = list(buckets)
            return Histogram(
                f"hotplate_{name}", meaning, ["model"], registry=registry, buckets=bounds
            )

        self.queued = Gauge("hotplate_queued_images", "Images that wait", registry=registry)
        self.queue_seconds = histogram("queue_seconds", "An image's wait for the device")
        self.batch_seconds = histogram("batch_seconds", "A pipeline call")
        self.batch_size = histogram("batch_size", "Images in a pipeline call", (1, 2, 4, 8, 16))
        self.steps = counter("steps", "Denoising steps, each of a whole batch")
        self.swaps = counter("swaps", "Switches to this checkpoint from another")
        self.prefetches = counter("prefetches", "Times that it was copied in while another ran")

    def read(self, models: Iterable["ServedModel"]) -> None:
        """Read the models' reports. Call it on the device's thread, as they take its lock."""

        def gauge(name: str, meaning: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"hotplate_{name}", meaning, labels=["model"])

        def counter(name: str, meaning: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"hotplate_{name}", meaning, labels=["model"])

        held = gauge("device_weight_bytes", "Weights on the device")
        peak = gauge("device_peak_bytes", "The most device memory in use during its calls")
        loras = gauge("loaded_loras", "LoRAs that are loaded")
        eager = gauge("eager_blocks", "Blocks that run without a program")
        pending = gauge("programs_pending", "Programs that are being built in the background")
        built = counter("programs_built", "Programs that were compiled")
        loaded = counter("programs_loaded", "Programs that were read from disk")
        # A checkpoint that Ray has dropped and loaded again is here twice until its work is done.
        for name, model in {each.name: each for each in models}.items():
            reports = model.reports()
            held.add_metric([name], sum(part.device_bytes for part in reports[0].plan.values()))
            peak.add_metric([name], max(report.peak_device_bytes for report in reports))
            loras.add_metric([name], len(model.loras))
            eager.add_metric([name], len(reports[0].eager_blocks))
            pending.add_metric([name], reports[0].programs_pending)
            built.add_metric([name], sum(report.programs_built for report in reports))
            loaded.add_metric([name], sum(report.programs_loaded for report in reports))
        self._readings = [held, peak, loras, eager, pending, built, loaded]

    def collect(self) -> list[Metric]:
        return [*self._registry.collect(), *self._readings]
