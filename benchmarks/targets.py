"""Every target of the project, as a function from a suite's rows to its verdicts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from benchmarks.settings import RANDOM_LAYERS, project
from hotplate.bench.results import Results, Row, ratio
from hotplate.bench.settings import (
    AUTOTUNED,
    CACHE_DIT,
    CACHED,
    NCNN,
    OPENVINO,
    QUANTIZED,
    TORCH_COMPILE,
    TORCHAO,
    Settings,
)

# A step's share of the best peer's, from an H100's times in ms: the target's, and that peer's.
_H100_STEP = {"flux": 118 / 129.5, "sdxl": 28 / 33.9, "vae": 28 / 38.2}
_H100_FP8_STEP = {"flux": 78 / 103.1, "sdxl": 24 / 33.9}
_H100_CALIBRATION_SECONDS = {"sdxl": 30, "flux": 60}

# On a CPU: how many times as fast as each peer's best row a step is to be.
_PEERS = {"torch.compile": TORCH_COMPILE, "OpenVINO": OPENVINO, "ncnn": NCNN}
_CPU_SPEEDUPS: dict[str, dict[str, float]] = {
    "vae": {"torch.compile": 1, "OpenVINO": 3, "ncnn": 1.25},
    "ddpm": {"torch.compile": 2, "OpenVINO": 2},
    "sd15": {"torch.compile": 1.6, "OpenVINO": 1.6, "ncnn": 1},
    "flux": {"torch.compile": 1.15, "OpenVINO": 1.15},
    "pipeline": {"torch.compile": 1.15},
}
_DDPM, _DDPM_BATCH = "google/ddpm-cifar10-32", 4

SCALE_FACTOR = 10  # of the counts in the scale suite
_SCALE_NOISE = 1.25  # a time may grow this much more than its job
# The jobs that grow with the count. Any other stays the same.
_GROWING = ("blocks:", "checkpoints: accelerate", "LoRAs: step with all")

Rows = Sequence[Row]


@dataclass
class Target:
    """Met when `value` is at most `limit`, or `at_least` it. Without a value it is not judged."""

    name: str
    value: float | None
    limit: float
    at_least: bool = False
    met: bool | None = field(init=False)

    def __post_init__(self) -> None:
        self.met = None
        if self.value is not None:
            self.met = self.value >= self.limit if self.at_least else self.value <= self.limit

    def __str__(self) -> str:
        verdict = {True: "met", False: "MISSED", None: "not measured"}[self.met]
        value = "" if self.value is None else f" = {self.value:.3g}"
        side = "at least" if self.at_least else "at most"
        return f"{verdict:<12}  {self.name}{value}, {side} {self.limit:.3g}"


class JudgedResults(Results):
    """Results with the targets under each table, and in the JSON file."""

    def as_text(self, suite: str) -> str:
        return "\n  ".join([super().as_text(suite), *map(str, self._targets(suite))])

    def as_json(self, suite: str) -> dict[str, Any]:
        return super().as_json(suite) | {"targets": self._targets(suite)}

    def _targets(self, suite: str) -> list[Target]:
        judge = _JUDGES.get(suite)
        return list(judge(self.tables.get(suite, []), self.settings)) if judge else []


def speed(rows: Rows, settings: Settings) -> Iterator[Target]:
    if _is_cpu(settings):
        for peer, least in _cpu_speedups(settings).items():
            speedup = _best(rows, "step_to_hotplate_ratio", *_PEERS[peer])
            yield Target(f"speed-up over the best {peer}", speedup, least, at_least=True)
    else:
        ours = _best(rows, "step_s", "hotplate", AUTOTUNED)
        limit = _H100_STEP.get(settings.model, 1) if _is_full_size(settings) else 1
        step = ratio(ours, _best(rows, "step_s", *TORCH_COMPILE))
        yield Target("step / best torch.compile", step, limit)
    yield Target("first step / compile-whole", _against(rows, "first_step_s", "compile-whole"), 0.1)
    for peer, limit in (("compile-whole", 0.5), ("compile-regional", 1)):
        # These do not autotune, so a build that does is no match for them.
        cold = None if settings.compile == "max" else _against(rows, "cold_build_s", peer)
        yield Target(f"cold build / {peer}", cold, limit)


def _cpu_speedups(settings: Settings) -> dict[str, float]:
    kind = "vae" if settings.is_lone_vae else settings.model_kind
    if settings.model == _DDPM and (settings.batch or 1) >= _DDPM_BATCH:
        kind = "ddpm"
    return _CPU_SPEEDUPS.get(kind, {"torch.compile": 1})


def image(rows: Rows, settings: Settings) -> Iterator[Target]:
    yield Target("image / best torch.compile", _against(rows, "image_s", *TORCH_COMPILE), 1)


def reuse(rows: Rows, settings: Settings) -> Iterator[Target]:
    if (settings.steps, settings.cache_interval) == (48, 3):
        yield Target("speed-up", _best(rows, "speedup_ratio", CACHED), 1.9, at_least=True)
        yield Target("PSNR in dB", _best(rows, "psnr_db", CACHED), 28, at_least=True)


def quantize(rows: Rows, settings: Settings) -> Iterator[Target]:
    from hotplate.torch_private import has_int8_instructions

    ours = partial(_figure, rows, QUANTIZED)
    if settings.is_pipeline:
        decibels, by_chance = ours("psnr_db"), _best(rows, "psnr_db", RANDOM_LAYERS)
        lead = None if decibels is None or by_chance is None else decibels - by_chance
        share = ratio(ours("weight_to_float_ratio"), 4 / settings.dtype.itemsize)
        yield Target("PSNR in dB", decibels, 35, at_least=True)
        yield Target("dB above a random choice", lead, 6, at_least=True)
        yield Target("bytes / fp32 bytes", share, 0.45)
    if longest := _H100_CALIBRATION_SECONDS.get(settings.model):
        seconds = ours("calibration_s") if _is_full_size(settings) else None
        yield Target("seconds to calibrate at full size (set for an H100)", seconds, longest)
    else:
        yield Target("rank correlation", ours("rank_correlation"), 0.9, at_least=True)
    yield Target("step / best torchao", ratio(ours("step_s"), _best(rows, "step_s", *TORCHAO)), 1)
    limit = _H100_FP8_STEP.get(settings.model) if _is_full_size(settings) else None
    if _is_cpu(settings):
        limit = 0.5 if settings.is_pipeline and has_int8_instructions() else None
    if limit:
        peer = _best(rows, "step_s", *TORCHAO, *TORCH_COMPILE)
        yield Target("step / best peer", ratio(ours("step_s"), peer), limit)


def stream(rows: Rows, settings: Settings) -> Iterator[Target]:
    for row in rows:
        if row.contender != "hotplate" or row.memory is None:
            continue
        ours, step = row.figures.get, row.figures.get("step_s")
        # The case in which we claim to be twice as fast, and not only faster.
        headline = (settings.model, settings.weights, row.memory) == ("flux", "float8", 8 << 30)
        group = ratio(step, _best(rows, "step_s", "group-offload"))
        cache_dit = ratio(step, _best(rows, "step_s", *CACHE_DIT, memory=row.memory))
        for name, value, limit in (
            ("step / longer of resident step and link time", ours("step_to_bound_ratio"), 1.1),
            ("step / group-offload", group, 0.5 if headline else 1),
            ("step / best cache-dit", cache_dit, 1),
            ("peak / budget", ratio(ours("peak_bytes"), row.memory), 1),
            ("host RAM / weights", ours("host_to_weights_ratio"), 1.1),
            ("error to resident", ours("error_to_resident"), 0),
        ):
            yield Target(f"{row.label}: {name}", value, limit)


def swap(rows: Rows, settings: Settings) -> Iterator[Target]:
    ours = partial(_figure, rows, "hotplate")
    overlapped = ratio(ours("switch_and_step_s"), max(ours("link_s") or 0, ours("step_s") or 0))
    growth = ratio(ours("host_growth_bytes"), ours("weight_bytes"))
    swaps = project(settings).swaps
    yield Target("switch / link time", ours("switch_to_link_ratio"), 1.2)
    yield Target("switch and step / longer of link time and step", overlapped, 1.2)
    yield Target("drift of the output", ours("drift"), 0)
    yield Target("host RAM / weights", ours("host_to_weights_ratio"), 1.1)
    yield Target(f"growth of host RAM over {swaps} swaps / one checkpoint", growth, 0.01)


def lora(rows: Rows, settings: Settings) -> Iterator[Target]:
    ours = partial(_figure, rows, "hotplate")
    switch = ours("switch_s") if settings.model == "sdxl" and _is_full_size(settings) else None
    yield Target("programs built for a LoRA", ours("programs_built"), 0)
    yield Target("step / step without a LoRA", ours("step_to_bare_ratio"), 1.02)
    yield Target("seconds to switch on the full SDXL (set for an H100)", switch, 0.1)
    yield Target("strength when quantized", _best(rows, "strength", QUANTIZED), 0.9, at_least=True)


def conditioning(rows: Rows, settings: Settings) -> Iterator[Target]:
    for name in ("controlnet", "ip_adapter"):
        step = _against(rows, f"{name}_step_s", "compile-regional")
        builds = _best(rows, f"{name}_builds", "hotplate")
        yield Target(f"{name} step / compile-regional", step, 1)
        yield Target(f"programs built for {name} scales", builds, 0)


def start(rows: Rows, settings: Settings) -> Iterator[Target]:
    ours = partial(_figure, rows, "hotplate")
    for state in ("cold", "warm"):
        for what, figure, peer, limit in (
            ("first image", f"{state}_image_s", "plain", 1),
            ("first image", f"{state}_image_s", "compile-whole", 0.333),
            ("loading", f"{state}_load_s", "flashpack", 1),
        ):
            yield Target(f"{state} {what} / {peer}", _against(rows, figure, peer), limit)
        share = ours(f"{state}_load_to_limit_ratio")
        yield Target(f"{state} loading's speed / slower of storage and link", share, 0.8, True)
    unbuilt = ours("unbuilt_to_plain_ratio")
    yield Target("first image while programs build in the background / plain", unbuilt, 1.5)
    yield Target("peak host RAM / weights", ours("host_to_weights_ratio"), 1.1)
    for row in rows:
        if row.memory is not None and row.figures:
            # On a CPU the budget itself is host RAM.
            budget = row.memory / row.figures["weight_bytes"] if _is_cpu(settings) else 0
            peak = row.figures.get("host_to_weights_ratio")
            yield Target(f"{row.label}: peak host RAM / weights", peak, round(budget + 0.25, 2))
    yield Target("seconds for `import hotplate`", ours("import_s"), 0.3)
    yield Target("seconds for `hotplate --help`", ours("help_s"), 0.3)


def serve(rows: Rows, settings: Settings) -> Iterator[Target]:
    for name in ("hotplate", "hotplate-unbatched"):
        share = _best(rows, "mixed_to_single_throughput_ratio", name)
        yield Target(f"throughput of {name}, mixed / single", share, 0.95, at_least=True)
    gain = ratio(_best(rows, "mixed_image_s", "plain"), _best(rows, "mixed_image_s", "hotplate"))
    gain = None if _is_cpu(settings) else gain
    yield Target("mixed throughput / that of plain on an accelerator", gain, 4, at_least=True)
    yield Target("seconds added to a request", _best(rows, "overhead_s", "hotplate"), 0.01)


def soak(rows: Rows, settings: Settings) -> Iterator[Target]:
    ours = partial(_figure, rows, "hotplate")
    yield Target("requests lost", ours("lost"), 0)
    yield Target("worst image, in dB", ours("worst_image_db"), _same_image_db(settings), True)
    yield Target("growth / host RAM", ours("growth_to_host_ratio"), 0.01)


def interfaces(rows: Rows, settings: Settings) -> Iterator[Target]:
    ours = [row for row in rows if row.contender != "plain"]

    def worst(name: str, shares: Iterable[float | None], limit: float) -> Target:
        return Target(f"{name}, in the worst row", max(filter(None, shares), default=None), limit)

    for size in ("small", "large"):
        python, server = f"{size}_python_s", f"{size}_server_s"
        plain = _best(rows, python, "plain")
        resident = (ratio(row.figures.get(python), plain) for row in ours if row.memory is None)
        yield worst(f"{size} image without a budget, Python / plain", resident, 1)
        served = (ratio(row.figures.get(server), row.figures.get(python)) for row in ours)
        yield worst(f"{size} image, server / Python", served, 1.1)
    agreements = (row.figures["agreement_db"] for row in ours if "agreement_db" in row.figures)
    least = min(agreements, default=None)
    yield Target("agreement in dB, in the worst row", least, _same_image_db(settings), True)


def scale(rows: Rows, settings: Settings) -> Iterator[Target]:
    for row in rows:
        if row.contender == "hotplate" and row.case:
            job = SCALE_FACTOR if row.case.startswith(_GROWING) else 1
            yield Target(f"{row.case}, growth", row.figures["growth_ratio"], job * _SCALE_NOISE)


_JUDGES: dict[str, Callable[[Rows, Settings], Iterator[Target]]] = {
    judge.__name__: judge
    for judge in (
        *(speed, image, reuse, quantize, stream, swap, lora, conditioning, start, serve),
        *(soak, interfaces, scale),
    )
}


def _best(rows: Rows, figure: str, *contenders: str, memory: int | None = None) -> float | None:
    """The lowest `figure` of `contenders` in the budget `memory`. `--compare` rows do not count."""
    rows = [r for r in rows if r.contender in contenders and (r.memory, r.case) == (memory, None)]
    return min((row.figures[figure] for row in rows if figure in row.figures), default=None)


def _figure(rows: Rows, contender: str, figure: str) -> float | None:
    return _best(rows, figure, contender)


def _against(rows: Rows, figure: str, *peers: str) -> float | None:
    """hotplate's `figure`, as a share of the best of `peers`."""
    return ratio(_best(rows, figure, "hotplate"), _best(rows, figure, *peers))


def _is_cpu(settings: Settings) -> bool:
    return settings.device.type == "cpu"


def _is_full_size(settings: Settings) -> bool:
    """Whether a random model has the size that the targets for an H100 were set at."""
    sizes = {settings.height, settings.width}
    return settings.depth is None and settings.batch is None and sizes <= {None, 1024}


def _same_image_db(settings: Settings) -> int:
    """The PSNR from which two images count as the same.

    In 16 bits, another batch size or kernel rounds every matmul differently.
    """
    return 50 if settings.dtype.itemsize == 4 else 25
