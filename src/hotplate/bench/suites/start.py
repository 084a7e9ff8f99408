"""From the start of a process to its first image: a bundle, beside diffusers and flashpack."""

import gc
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch

from hotplate.bench import meters, quality, saved_files
from hotplate.bench.results import Figures, Row, Target, best, ratio
from hotplate.bench.runner import Runner
from hotplate.bench.settings import Job, Settings

if TYPE_CHECKING:
    from hotplate.bench.saved_models import SavedModel

_TASK = "start.json"
_STATES = {"cold": saved_files.evict, "warm": saved_files.read}  # of the system's cache of files
_COMMANDS = {"import_s": ("-c", "import hotplate"), "help_s": ("-m", "hotplate", "--help")}


def measure(job: Job) -> Iterator[Figures]:
    task = json.loads((job.folder / _TASK).read_text())
    # As in a real worker, `hotplate.load` comes first, and imports diffusers itself.
    is_ours = (task["name"], job.contender) == ("image", "hotplate")
    loaded = saved_files.load_bundle(job) if is_ours else None
    from hotplate.bench.saved_models import SavedModel

    saved = SavedModel(job)
    if task["name"] == "save":
        yield {"weight_bytes": saved.save()}
    elif task["name"] == "image":
        work = saved.load(loaded)
        meters.seconds(job.settings.device, lambda: saved.draw(work))
        yield {"seconds": time.time() - task["began"], "peak_bytes": meters.peak_host_bytes()}
        if note := saved.doubts(work):
            yield {"note": note}
        work.save_output()
    else:
        yield from _measure_loading(saved)


def _measure_loading(saved: "SavedModel") -> Iterator[Figures]:
    """With the libraries imported, which is the same for everyone and hides the rest."""
    settings, folder = saved.job.settings, saved.folder
    saved.bring_weights()
    yield {"library_bytes": meters.library_bytes(settings.device, settings.dtype)}

    def timings(state: str, work: Callable[[], None]) -> Iterator[float]:
        for _ in range(settings.rounds):
            gc.collect()  # pages that are still mapped cannot be evicted
            _STATES[state](folder)
            yield meters.seconds(settings.device, work)

    for state in _STATES:
        yield {f"{state}_load_s": statistics.median(timings(state, saved.bring_weights))}
        yield {f"{state}_read_s": min(timings(state, lambda: saved_files.read(folder)))}


def _work(runner: Runner, name: str, contender: str, memory: int | None = None) -> Row:
    (runner.folder / _TASK).write_text(json.dumps({"name": name, "began": time.time()}))
    return runner.measure("start", contender, memory)


def run(runner: Runner) -> Iterator[Row]:
    for contender in runner.contenders("start"):
        saved = _work(runner, "save", contender)
        if saved.reason is not None:
            yield saved
            continue
        size = saved.figures["weight_bytes"]
        if contender == "hotplate":
            runner.empty_caches(contender)  # a new machine has only the bundle
        # torch.compile reads the weights as plain diffusers does.
        loading = {} if contender == "compile-whole" else _work(runner, "load", contender).figures
        libraries = loading.get("library_bytes")
        row = _images(runner, contender, None, size, libraries)
        for name in _STATES if "warm_read_s" in loading else ():
            row.figures[f"{name}_load_s"] = seconds = loading[f"{name}_load_s"]
            least = max(loading[f"{name}_read_s"], size / runner.link_speed)
            row.figures[f"{name}_load_to_limit_ratio"] = least / seconds
        if contender == "hotplate":
            row.figures |= _command_seconds(runner.settings.rounds)
        yield row
        for memory in runner.budgets(size) if contender == "hotplate" else ():
            yield _images(runner, contender, memory, size, libraries)


def _images(
    runner: Runner, contender: str, memory: int | None, size: int, libraries: int | None
) -> Row:
    row = Row(contender, memory, {"weight_bytes": size})
    folder = Job(runner.settings, runner.folder, contender).saved_folder
    for state in _STATES if memory is None else ["warm"]:
        timings = []
        for _ in range(runner.settings.rounds):
            _STATES[state](folder)
            result = _work(runner, "image", contender, memory)
            row.reason, row.notes = result.reason, list(dict.fromkeys(row.notes + result.notes))
            if result.reason is not None:
                return row
            timings.append(result.figures["seconds"])
        row.figures[f"{state}_image_s"] = statistics.median(timings)
    if libraries is not None:
        row.figures["host_to_weights_ratio"] = (result.figures["peak_bytes"] - libraries) / size
    runner.compare(row, "plain", error=quality.distance)
    return row


def _command_seconds(rounds: int) -> Figures:
    def seconds(arguments: tuple[str, ...]) -> float:
        command = [sys.executable, *arguments]
        return meters.median_seconds(
            torch.device("cpu"),
            lambda: subprocess.run(command, check=True, capture_output=True),
            rounds,
        )

    return {name: seconds(arguments) for name, arguments in _COMMANDS.items()}


def targets(rows: list[Row], settings: Settings) -> list[Target]:
    def ours(figure: str) -> float | None:
        return best(rows, figure, "hotplate")

    found = []
    for name in _STATES:
        image, load = f"{name}_image_s", f"{name}_load_s"
        for figure, peer, limit in (
            (image, "plain", 1),
            (image, "compile-whole", 1 / 3),
            (load, "flashpack", 1),
        ):
            what = "first image" if figure == image else "loading"
            value = ratio(ours(figure), best(rows, figure, peer))
            found.append(Target(f"{name} {what} / {peer}", value, round(limit, 3)))
        speed = ours(f"{name}_load_to_limit_ratio")
        found.append(
            Target(f"{name} loading's speed / slower of storage and link", speed, 0.8, True)
        )
    found.append(Target("peak host RAM / weights", ours("host_to_weights_ratio"), 1.1))
    for row in (row for row in rows if row.memory is not None and row.figures):
        # On a CPU the budget itself is host RAM.
        own = (
            (row.memory or 0) / row.figures["weight_bytes"] if settings.device.type == "cpu" else 0
        )
        peak = row.figures.get("host_to_weights_ratio")
        found.append(Target(f"{row.label}: peak host RAM / weights", peak, round(own + 0.25, 2)))
    return [
        *found,
        Target("seconds for `import hotplate`", ours("import_s"), 0.3),
        Target("seconds for `hotplate --help`", ours("help_s"), 0.3),
    ]
