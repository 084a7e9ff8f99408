"""Cold build, first step of a new process, and steady step, beside torch.compile."""

import hashlib
from collections.abc import Iterator

import hotplate
from hotplate.bench import meters, peers, workload
from hotplate.bench.results import Figures, Row, Target, best, ratio
from hotplate.bench.runner import Runner
from hotplate.bench.settings import TORCH_COMPILE, UNTUNED, Job, Settings

# The settings that leave compiled code as it is.
_TIMING_ONLY = {"contenders", "skip_cold", "rounds", "round_steps", "swaps", "memory", "timeout"}
_TIMING_ONLY |= {"cache_interval", "requests", "clients"}
_TIMING_ONLY |= {"quantize", "samples", "draws", "rank_correlation"}  # another suite's

# Shares of the best torch.compile, from an H100's times in ms: the target's, and that peer's.
_H100_STEPS = {"flux": 118 / 129.5, "sdxl": 28 / 33.9, "vae": 28 / 38.2}
_CPU_SPEEDUP = 1.15
_OURS = ("hotplate", UNTUNED)


def measure(job: Job) -> Iterator[Figures]:
    settings, device = job.settings, job.settings.device
    work = workload.load(job, device, keep_pipe=True)

    def prepare() -> None:
        if job.contender in _OURS:
            work.accelerate(work.denoiser)
        elif job.contender in TORCH_COMPILE:
            peers.torch_compile(work.denoiser, job.contender, device)

    first = meters.seconds(device, prepare) + meters.seconds(device, work.step)
    report = hotplate.report(work.denoiser) if job.contender in _OURS else None
    if report and report.programs_built and not job.first_step_only:
        yield {"note": "no first step: it built programs"}
    else:
        yield {"first_step_s": first}
    if job.first_step_only:
        return
    if report:
        yield from workload.eager_note(work.denoiser, settings)
    step = meters.steady_seconds(device, work.step, settings)
    work.save_output()
    yield {"step_s": step}

    if (pipe := work.pipe) is not None:
        if report:
            work.accelerate(pipe)
        else:
            pipe.to(device)
        workload.call_pipeline(pipe, settings)
        rounds = min(settings.rounds, 3)
        image = meters.median_seconds(
            device, lambda: workload.call_pipeline(pipe, settings), rounds
        )
        yield {"image_s": image}


def run(runner: Runner) -> Iterator[Row]:
    contenders = runner.contenders("speed")
    if "hotplate" in contenders and not runner.settings.is_tuned:  # the two rows would be alike
        contenders = [each for each in contenders if each != UNTUNED]
    rows = (_cold_and_warm(runner, each) for each in contenders)
    return runner.beside_plain(rows, "step")


def _cold_and_warm(runner: Runner, contender: str) -> Row:
    if not (runner.settings.compile if contender in _OURS else contender in TORCH_COMPILE):
        return runner.measure("speed", contender)
    settings = vars(runner.settings)
    key = [runner.facts["versions"], [settings[n] for n in sorted(settings.keys() - _TIMING_ONLY)]]
    warmed = runner.caches(contender) / f"warm-{hashlib.sha256(repr(key).encode()).hexdigest()}"
    cold = {}
    if not runner.settings.skip_cold:
        runner.empty_caches(contender)
        row = runner.measure("speed", contender, first_step_only=True)
        if row.reason is not None:
            return Row(contender, reason=row.reason)
        cold["cold_build_s"] = row.figures["first_step_s"]
        warmed.touch()
    row = runner.measure("speed", contender)
    row.figures = cold | row.figures
    if not warmed.exists() and row.figures.pop("first_step_s", None):
        row.notes.append("no first step: its cache was cold")
    if "step_s" in row.figures:
        warmed.touch()
    return row


def targets(rows: list[Row], settings: Settings) -> list[Target]:
    def against(figure: str, *peers: str, ours: str = "hotplate") -> float | None:
        return ratio(best(rows, figure, ours), best(rows, figure, *peers))

    whole, step = "compile-whole", 1.0
    default = UNTUNED if settings.is_tuned else "hotplate"  # as `whole` does not autotune either
    if settings.device == workload.HOST:
        step = 1 / _CPU_SPEEDUP if settings.is_pipeline else step
    elif settings.is_full_size:
        step = _H100_STEPS.get(settings.model, step)
    return [
        Target("step / best torch.compile", against("step_s", *TORCH_COMPILE), step),
        Target(f"first step / {whole}", against("first_step_s", whole), 0.1),
        Target(f"cold build / {whole}", against("cold_build_s", whole, ours=default), 0.5),
    ]
