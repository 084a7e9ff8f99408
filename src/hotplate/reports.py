"""What `hotplate.report` returns."""

from collections import defaultdict
from dataclasses import dataclass

from hotplate.sizes import format_bytes


@dataclass(frozen=True)
class Placement:
    """Where one component's weights are."""

    weight_bytes: int
    device_bytes: int  # held on the device now
    resident_blocks: int  # this and the rest come from the plan of its last call
    streamed_blocks: int
    streamed_bytes: int
    activation_bytes: int
    host: str  # "memory", "pinned memory", "file", or "device" while there is no host copy
    derived_bytes: int = 0  # of `device_bytes`: what a CPU takes for derived weights and LoRAs


@dataclass(frozen=True)
class LayerChoice:
    """One layer's measurements, and whether it was quantized."""

    name: str
    kind: str  # "conv" or "linear"
    quantized: bool
    product: bool  # its matmul runs in the format too; otherwise it is only stored so
    saved_bytes: int  # if it is quantized
    mae: float | None = None  # this and the rest are None for a layer that never ran
    error: float | None = None
    density: float | None = None


@dataclass(frozen=True)
class Calibration:
    """The layers of one model that were chosen for quantizing, and why."""

    format: str
    quality_level: int
    bound: float | None
    error: float  # of the model's output, measured with all chosen layers quantized
    thresholds: dict[str, tuple[float | None, float]]  # kind -> highest MAE, lowest density
    seconds: float | None  # None if it was read from `file`
    file: str
    layers: list[LayerChoice]

    @property
    def saved_bytes(self) -> int:
        return sum(layer.saved_bytes for layer in self.layers if layer.quantized)

    def __str__(self) -> str:
        counts = []
        for kind, plural in (("conv", "convolutions"), ("linear", "linears")):
            if chosen := [layer.quantized for layer in self.layers if layer.kind == kind]:
                counts.append(f"{sum(chosen)} of {len(chosen)} {plural}")
        bound = f" (level {self.quality_level} allows {self.bound:.2%})" if self.bound else ""
        return (
            f"{', '.join(counts)} in {self.format}; error {self.error:.2%}{bound}; "
            f"{format_bytes(self.saved_bytes)} saved"
        )


@dataclass(frozen=True)
class Report:
    """What hotplate has done for one pipeline or module. Prints as a table."""

    device: str
    memory: int | None  # the budget; None is what is free
    programs_built: int
    programs_loaded: int
    programs_pending: int  # that `compile="background"` has yet to build
    build_seconds: float
    compiled_blocks: int
    eager_blocks: dict[str, str]
    rewrites: dict[str, int]  # those that autotuning chose, and the blocks that have each
    cuda_graphs: int
    weight_bytes: int
    peak_device_bytes: int
    streamed_bytes_per_step: int
    plan: dict[str, Placement]
    notes: list[str]
    quantized: dict[str, str]
    calibration: dict[str, Calibration]

    def __str__(self) -> str:
        built = f"{self.programs_built} built in {self.build_seconds:.1f} s"
        pending = f", {self.programs_pending} pending" if self.programs_pending else ""
        rows = [
            ("device", self.device),
            ("memory", "what is free" if self.memory is None else format_bytes(self.memory)),
            ("programs", f"{built}, {self.programs_loaded} loaded{pending}"),
            ("blocks", f"{self.compiled_blocks} compiled, {len(self.eager_blocks)} eager"),
            *(("rewrite", f"{name} in {count} blocks") for name, count in self.rewrites.items()),
            ("CUDA graphs", str(self.cuda_graphs)),
            ("weights", format_bytes(self.weight_bytes)),
            ("peak on device", format_bytes(self.peak_device_bytes)),
            ("streamed per step", format_bytes(self.streamed_bytes_per_step)),
            *((name, _describe(placement)) for name, placement in self.plan.items()),
            *(("quantized", f"{name}: {each}") for name, each in self.calibration.items()),
            *(("eager", line) for line in grouped(self.eager_blocks)),
            *(("note", note) for note in self.notes),
        ]
        width = max(len(label) for label, _ in rows)
        return "\n".join(f"{label:<{width}}  {value}" for label, value in rows)


def _describe(placement: Placement) -> str:
    held = placement.device_bytes - placement.derived_bytes
    parts = [f"{format_bytes(held)} of {format_bytes(placement.weight_bytes)} on the device"]
    if placement.derived_bytes:
        parts.append(f"{format_bytes(placement.derived_bytes)} more for derived weights")
    if placement.streamed_blocks:
        blocks = placement.streamed_blocks + placement.resident_blocks
        parts.append(f"{placement.streamed_blocks} of {blocks} blocks streamed")
    if placement.activation_bytes:
        parts.append(f"{format_bytes(placement.activation_bytes)} for activations")
    if placement.host != "device":
        parts.append(f"host copy in {placement.host}")
    return ", ".join(parts)


def grouped(labels: dict[str, str]) -> list[str]:
    """Return one line for each label, with the first name that has it and a count of the rest."""
    names = defaultdict(list)
    for name, label in labels.items():
        names[label].append(name)
    return [
        f"{first}{f' and {len(others)} more' if others else ''}: {label}"
        for label, (first, *others) in names.items()
    ]
