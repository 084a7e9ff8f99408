"""What a benchmark run is asked to do. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotplate.quantize_options import Quantize
from hotplate.sizes import Share

if TYPE_CHECKING:
    import torch

TORCH_COMPILE = ("compile-regional", "compile-whole", "compile-tuned")
UNTUNED = "hotplate-default"  # on CUDA, where the other rows pass compile="max"
_FEATURES = ("streamed", "int8", "lora", "cached", "bundle", "all")
# Each suite is the module of that name in `suites/`, with its contenders.
SUITES = {
    "speed": ("plain", "hotplate", UNTUNED, *TORCH_COMPILE),
    "swap": ("plain", "hotplate"),
    "stream": ("plain", "hotplate", "group-offload", "cache-dit", "cache-dit-compiled"),
    "quantize": (
        "hotplate",
        "hotplate-quantized",
        "hotplate-random",
        "torchao-regional",
        "torchao-whole",
        "compile-whole",
        "compile-tuned",
    ),
    "image": ("plain", "hotplate", *TORCH_COMPILE),
    "profile": ("hotplate", "hotplate-quantized"),
    "lora": ("plain", "hotplate", "hotplate-quantized", "compile-regional"),
    "conditioning": ("plain", "hotplate", "compile-regional"),
    "reuse": ("hotplate", "hotplate-cached"),
    "start": ("plain", "hotplate", "compile-whole", "flashpack"),
    "serve": ("plain", "hotplate", "hotplate-unbatched"),
    "soak": ("hotplate",),
    "interfaces": ("plain", "hotplate", *(f"hotplate-{feature}" for feature in _FEATURES)),
    "scale": ("plain", "hotplate"),
}
SERVER_SUITES = ("serve", "soak", "interfaces")
CONTENDERS = tuple(dict.fromkeys(name for names in SUITES.values() for name in names))
RANDOM_MODELS = ("flux", "sdxl", "vae")
PROMPT = "a red fox in the snow"
ENCODERS = ("google/flan-t5-base", "facebook/dinov2-small")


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
    cache_interval: int
    requests: int | None  # None leaves it to the suite
    clients: int
    timeout: int
    quantize: Quantize | None  # None unless the quantize suite runs
    samples: int
    draws: int
    rank_correlation: int | None  # the most samples to measure exact errors on

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def is_encoder(self) -> bool:
        folder = Path(self.model).expanduser()
        is_saved = (folder / "config.json").is_file() and not (folder / "model_index.json").exists()
        return self.model not in RANDOM_MODELS and (self.model in ENCODERS or is_saved)

    @property
    def is_full_size(self) -> bool:
        """Whether a random model has the size that the targets for an H100 were set at."""
        sizes = {self.height, self.width}
        return self.depth is None and self.batch is None and sizes <= {None, 1024}

    @property
    def is_tuned(self) -> bool:
        """Whether hotplate builds and times its GPU rewrites, as the targets for a step assume."""
        return self.compile and self.device.type == "cuda"

    @property
    def is_pipeline(self) -> bool:
        return self.model not in RANDOM_MODELS and not self.is_encoder


@dataclass(frozen=True)
class Job:
    """One contender's work, as its process receives it."""

    settings: Settings
    folder: Path  # shared by the processes of a run
    contender: str
    memory: int | None = None
    first_step_only: bool = False

    @property
    def options(self) -> dict[str, Any]:
        """For `hotplate.accelerate`."""
        settings = self.settings
        return {"device": settings.device, "memory": self.memory, "compile": settings.compile}

    @property
    def inputs_file(self) -> Path:
        return self.folder / "inputs.pt"

    @property
    def output_file(self) -> Path:
        return self.folder / f"{self.contender}-{self.memory}.npy"

    @property
    def saved_folder(self) -> Path:
        return self.folder / "saved" / self.contender
