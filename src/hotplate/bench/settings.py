"""What a benchmark run is asked to do. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hotplate.sizes import Share

if TYPE_CHECKING:
    import torch

# Each suite is the module of that name, with its contenders.
SUITES = {
    "speed": ("plain", "hotplate", "compile-regional", "compile-whole"),
    "swap": ("plain", "hotplate"),
    "stream": ("plain", "hotplate", "group-offload", "cache-dit", "cache-dit-compiled"),
}
CONTENDERS = tuple(dict.fromkeys(name for names in SUITES.values() for name in names))
RANDOM_MODELS = ("flux", "sdxl")


@dataclass(frozen=True)
class Settings:
    """One field for each flag of `hotplate bench` that shapes a measurement."""

    model: str
    variant: str | None
    depth: int | None
    height: int | None
    width: int | None
    batch: int | None
    prompt: str | None
    steps: int
    device: "torch.device"
    dtype: "torch.dtype"
    weights: str
    memory: tuple[int | Share, ...]
    compile: bool
    contenders: tuple[str, ...]
    skip_cold: bool
    rounds: int
    round_steps: int
    swaps: int
    timeout: int


@dataclass(frozen=True)
class Job:
    """One contender's work, as its process receives it."""

    settings: Settings
    folder: Path  # shared by the processes of a run
    contender: str
    memory: int | None = None
    first_step_only: bool = False

    @property
    def inputs_file(self) -> Path:
        return self.folder / "inputs.pt"

    @property
    def output_file(self) -> Path:
        return self.folder / f"{self.contender}-{self.memory}.npy"
