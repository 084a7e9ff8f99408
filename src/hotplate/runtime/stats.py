"""Counts of what has been done for a pipeline or a model, as its report shows them."""

from dataclasses import dataclass

from hotplate.programs.program import BuildStats


@dataclass
class Stats(BuildStats):
    """The programs that were built and loaded, and the peak of device memory."""

    peak_device_bytes: int = 0

    def add_peak(self, nbytes: int) -> None:
        self.peak_device_bytes = max(self.peak_device_bytes, nbytes)
