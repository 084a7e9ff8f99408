"""The suites, and the settings of a run. Imports no torch, so that `--help` is quick."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from hotplate.quantize_options import Quantize
from hotplate.sizes import Share

if TYPE_CHECKING:
    import torch

RANDOM_MODELS = ("flux", "sdxl", "sd15", "vae")
ENCODERS = ("google/flan-t5-base", "facebook/dinov2-small")
PROMPT = "a red fox in the snow"

QUANTIZED, AUTOTUNED, CACHED = "hotplate-quantized", "hotplate-max", "hotplate-cached"
TORCH_COMPILE = ("compile-regional", "compile-whole", "compile-tuned")
TORCHAO = ("torchao-regional", "torchao-whole")
CACHE_DIT = ("cache-dit", "cache-dit-compiled")
OPENVINO, NCNN = ("openvino", "openvino-streams"), ("ncnn", "ncnn-streams")
RUNTIMES = {row: rows[0] for rows in (OPENVINO, NCNN) for row in rows}  # each row's runtime

# The kinds of model that a suite takes, unless it says otherwise. See `Settings.model_kind`.
_MODELS = ("pipeline", "encoder", *RANDOM_MODELS)
_LONE_VAE = "a lone VAE"


@dataclass(frozen=True)
class Suite:
    """What the command line must know about a suite before it imports the suite's module."""

    module: str
    summary: str
    contenders: tuple[str, ...]  # in the order in which they run
    takes: tuple[str, ...] = ()  # flags that mean nothing without such a suite
    refuses: tuple[str, ...] = ()
    models: tuple[str, ...] = _MODELS
    starts_server: bool = False


SUITES = {
    "speed": Suite(
        "hotplate.bench.suites.speed",
        "cold build, first step and steady step, beside torch.compile, OpenVINO and ncnn",
        ("plain", "hotplate", AUTOTUNED, *TORCH_COMPILE, *RUNTIMES),
        models=(*_MODELS, _LONE_VAE),
    ),
    "image": Suite(
        "hotplate.bench.suites.image",
        "time, memory and PSNR of whole images, with a row for each --compare",
        ("plain", "hotplate", *TORCH_COMPILE),
        takes=("--compare",),
        models=("pipeline",),
    ),
    "reuse": Suite(
        "hotplate.bench.suites.reuse",
        "the same, without and with --cache-interval",
        ("hotplate", CACHED),
        models=("pipeline",),
    ),
    "quantize": Suite(
        "hotplate.bench.suites.quantize",
        "calibration time, step, size and quality, beside torchao",
        ("hotplate", QUANTIZED, *TORCHAO, "compile-whole", "compile-tuned"),
        takes=("--quantize", "--quality-level"),
        refuses=("--weights",),
    ),
    "stream": Suite(
        "hotplate.bench.suites.stream",
        "a step in each --memory, beside group offloading and cache-dit",
        ("plain", "hotplate", "group-offload", *CACHE_DIT),
        takes=("--memory",),
        models=(*_MODELS, _LONE_VAE),
    ),
    "swap": Suite(
        "hotplate.bench.suites.swap",
        "switching between two checkpoints",
        ("plain", "hotplate"),
    ),
    "lora": Suite(
        "hotplate.bench.suites.lora",
        "a step with a LoRA, and switching between two",
        ("plain", "hotplate", QUANTIZED, "compile-regional"),
        takes=("--quantize",),
    ),
    "conditioning": Suite(
        "hotplate.bench.suites.conditioning",
        "a UNet's step with a ControlNet, and with an IP-Adapter",
        ("plain", "hotplate", "compile-regional"),
    ),
    "start": Suite(
        "hotplate.bench.suites.start",
        "from a new process to its first image: a bundle, beside from_pretrained and flashpack",
        ("plain", "hotplate", "compile-whole", "flashpack"),
        takes=("--memory",),
        refuses=("--weights",),
    ),
    "serve": Suite(
        "hotplate.bench.suites.serve",
        "the server's throughput with three checkpoints",
        ("plain", "hotplate", "hotplate-unbatched"),
        takes=("--requests",),
        refuses=("--batch", "--weights"),
        models=("pipeline", "sdxl"),
        starts_server=True,
    ),
    "profile": Suite(
        "hotplate.bench.suites.profile",
        "where the time of a step goes",
        ("hotplate", QUANTIZED),
        takes=("--quantize", "--quality-level"),
    ),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `hotplate bench` that shape a measurement, with their defaults."""

    model: str
    device: "torch.device"
    dtype: "torch.dtype"
    is_lone_vae: bool = False  # which only the model's config can tell
    variant: str | None = None
    depth: int | None = None
    height: int | None = None
    width: int | None = None
    batch: int | None = None
    prompt: str | None = None
    steps: int = 20
    scheduler: str | None = None
    weights: str = "float"
    compile: bool | Literal["max"] = True
    compare: dict[str, dict[str, Any]] = field(default_factory=dict)  # options, by their text
    memory: tuple[int | Share, ...] = ()
    quantize: Quantize | None = None  # None unless a suite takes --quantize
    cache_interval: int = 3
    skip_cold: bool | tuple[str, ...] = False  # for all contenders, or for these
    rounds: int = 5
    round_steps: int = 5
    samples: int = 4
    requests: int | None = None  # None leaves it to the suite
    clients: int = 16
    timeout: int = 1800

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def skips_cold(self, contender: str) -> bool:
        return self.skip_cold if isinstance(self.skip_cold, bool) else contender in self.skip_cold

    @property
    def source(self) -> str:
        """`model` as a loader takes it: a folder's path without "~", or a Hub id."""
        return str(folder) if (folder := Path(self.model).expanduser()).is_dir() else self.model

    @property
    def model_kind(self) -> str:
        """One of "pipeline", "encoder", "a lone VAE" and the names of the random models."""
        if self.model in RANDOM_MODELS:
            return self.model
        if self.is_lone_vae:
            return _LONE_VAE
        folder = Path(self.model).expanduser()
        is_saved = (folder / "config.json").is_file() and not (folder / "model_index.json").exists()
        return "encoder" if self.model in ENCODERS or is_saved else "pipeline"

    @property
    def is_encoder(self) -> bool:
        return self.model_kind == "encoder"

    @property
    def is_pipeline(self) -> bool:
        return self.model_kind == "pipeline"


@dataclass(frozen=True)
class BenchJob:
    """One contender's measurement, as its worker process receives it."""

    settings: Settings
    folder: Path  # shared by the processes of a run
    contender: str
    memory: int | None = None
    overrides: dict[str, Any] = field(default_factory=dict)  # of `options`

    @property
    def is_hotplate(self) -> bool:
        return self.contender.startswith("hotplate")

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments of `hotplate.accelerate`."""
        settings = self.settings
        usual = {"device": settings.device, "memory": self.memory, "compile": settings.compile}
        return usual | self.overrides

    @property
    def load_options(self) -> dict[str, Any]:
        """The keyword arguments of `hotplate.load`. A bundle knows how it was compiled."""
        return {"device": self.settings.device, "memory": self.memory}

    @property
    def cache_folder(self) -> Path:
        """The compiler caches. Each peer has its own, and hotplate's rows share their programs.

        Autotuned programs are kept apart, since a later run would use them without being asked.
        """
        name = self.contender
        if self.is_hotplate:
            name = AUTOTUNED if self.options["compile"] == "max" else "hotplate"
        return self.folder / "caches" / name

    @property
    def inputs_file(self) -> Path:
        return self.folder / "inputs.pt"

    @property
    def output_file(self) -> Path:
        return self.folder / "output.npy"

    @property
    def saved_folder(self) -> Path:
        return self.folder / "saved" / self.contender
