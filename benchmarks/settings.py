"""The project's suites and settings: those of `hotplate bench`, and more."""

import dataclasses
from dataclasses import dataclass

from hotplate.bench import settings as bench
from hotplate.bench.settings import Settings, Suite

RANDOM_LAYERS = "hotplate-random"
_FEATURES = ("streamed", "int8", "lora", "cached", "bundle", "all")


def _extended(name: str, *contenders: str, takes: tuple[str, ...] = ()) -> Suite:
    """A suite of `hotplate bench`, run by the module here that adds to it."""
    suite = bench.SUITES[name]
    return dataclasses.replace(
        suite,
        module=f"benchmarks.suites.{name}",
        contenders=suite.contenders + contenders,
        takes=suite.takes + takes,
    )


SUITES = bench.SUITES | {
    "quantize": _extended("quantize", RANDOM_LAYERS, takes=("--rank-correlation",)),
    "swap": _extended("swap"),
    "start": _extended("start"),
    "soak": dataclasses.replace(
        bench.SUITES["serve"],
        module="benchmarks.suites.soak",
        summary="2,000 mixed requests, each image compared with that of plain diffusers",
        contenders=("hotplate",),
    ),
    "interfaces": Suite(
        "benchmarks.suites.interfaces",
        "each feature through Python, the server and the command line",
        ("plain", "hotplate", *(f"hotplate-{feature}" for feature in _FEATURES)),
        takes=("--memory",),
        refuses=("--batch", "--weights", "--scheduler"),
        models=("pipeline",),
        starts_server=True,
    ),
    "scale": Suite(
        "benchmarks.suites.scale",
        "how each operation grows with ten times the blocks, checkpoints and LoRAs",
        ("plain", "hotplate"),
        refuses=("--weights",),
        models=("flux",),
    ),
}


@dataclass(frozen=True, kw_only=True)
class ProjectSettings(Settings):
    """`Settings`, with the flags that only `python -m benchmarks` has."""

    swaps: int = 200
    draws: int = 3
    rank_correlation: int | None = None  # the most samples to measure exact errors on


def project(settings: Settings) -> ProjectSettings:
    """Narrow the type of the settings that the harness hands to a suite."""
    assert isinstance(settings, ProjectSettings)
    return settings
