"""From the start of a process to its first image: a bundle, beside diffusers and flashpack.

Importing diffusers is part of what is timed, so this module imports it only inside measurements.
"""

import gc
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import hotplate
from hotplate.bench import meters, quality
from hotplate.bench.harness import Harness, remove_folder
from hotplate.bench.results import Figures, Row
from hotplate.bench.settings import BenchJob

_PIECE_BYTES, _READ_BYTES, _READERS = 16 << 20, 1 << 20, 8


def run(harness: Harness, contenders: Sequence[str]) -> Iterator[Row]:
    plain = None
    for contender in contenders:
        saved = harness.measure(measure_saving, contender, title="start, saving")
        if saved.reason is not None:
            yield saved
            continue
        size, loading = saved.figures["weight_bytes"], {}
        if contender == "hotplate":
            remove_folder(harness.job(contender).cache_folder)  # a new machine has only the bundle
        if contender != "compile-whole":  # which reads the weights as plain diffusers does
            loading = harness.measure(measure_loading, contender, title="start, loading").figures
        for memory in (None, *(harness.budgets(size) if contender == "hotplate" else ())):
            row = _first_images(harness, contender, memory, size, loading.get("library_bytes"))
            plain = row if contender == "plain" else plain
            row.compare(plain, quality.error)
            for state in PAGE_CACHE_STATES if memory is None and "warm_read_s" in loading else ():
                row.figures[f"{state}_load_s"] = seconds = loading[f"{state}_load_s"]
                least = max(loading[f"{state}_read_s"], size / harness.link_speed)
                row.figures[f"{state}_load_to_limit_ratio"] = least / seconds
            if row.label == "hotplate" and row.reason is None and harness.settings.compile:
                row.extend(_images_without_programs(harness))
            yield row


def _images_without_programs(harness: Harness) -> Row:
    """Time the first image of `compile="background"` on an empty cache, in turns with plain's."""
    row, times = Row("hotplate"), dict[str, list[float]](plain=[], hotplate=[])
    for _ in range(harness.settings.rounds):
        for contender, seconds in times.items():
            result = harness.measure(measure_unbuilt_image, contender, title="start, unbuilt")
            if result.reason is not None:
                row.notes.append(f"no image on an empty cache: {result.reason}")
                return row
            seconds.append(result.figures["seconds"])
    row.figures["unbuilt_image_s"] = statistics.median(times["hotplate"])
    row.add_ratio("unbuilt_to_plain_ratio", "unbuilt_image_s", statistics.median(times["plain"]))
    return row


def _first_images(
    harness: Harness, contender: str, memory: int | None, size: int, libraries: int | None
) -> Row:
    """Start `--rounds` processes for each state of the page cache, and keep the medians."""
    row = Row(contender, memory, {"weight_bytes": size})
    for state in PAGE_CACHE_STATES if memory is None else ["warm"]:
        times = []
        for _ in range(harness.settings.rounds):
            PAGE_CACHE_STATES[state](harness.job(contender).saved_folder)
            measurement = partial(measure_first_image, began=time.time())
            result = harness.measure(measurement, contender, memory, title=f"start, {state}")
            row.reason, row.notes = result.reason, list(dict.fromkeys(row.notes + result.notes))
            if result.reason is not None:
                return row
            times.append(result.figures["seconds"])
        row.figures[f"{state}_image_s"] = statistics.median(times)
    if libraries is not None:
        row.figures["host_to_weights_ratio"] = (result.figures["peak_bytes"] - libraries) / size
    row.output = result.output
    return row


def measure_saving(job: BenchJob) -> Iterator[Figures]:
    from hotplate.bench.saved_models import SavedModel

    yield {"weight_bytes": SavedModel(job).save()}


def measure_first_image(job: BenchJob, began: float) -> Iterator[Figures]:
    # As in a real worker, `hotplate.load` comes first, and imports diffusers itself.
    bundle = hotplate.load(job.saved_folder, **job.load_options) if job.is_hotplate else None
    from hotplate.bench.saved_models import SavedModel

    saved = SavedModel(job)
    work = saved.load(bundle)
    meters.seconds(job.settings.device, lambda: saved.draw(work))
    yield {"seconds": time.time() - began, "peak_bytes": meters.peak_host_bytes()}
    if job.is_hotplate and job.settings.compile:
        report = hotplate.report(work.whole)
        built, eager = report.programs_built, len(report.eager_blocks)
        if built or eager:
            yield {"note": f"{built} programs were built and {eager} blocks ran eagerly"}
    work.save_output(work.step())


def measure_unbuilt_image(job: BenchJob) -> Iterator[Figures]:
    """Time all from a model on the host to its first image, importing hotplate's runtime too."""
    from hotplate.bench import workload
    from hotplate.bench.saved_models import SavedModel

    work, device = workload.load(job, workload.HOST, keep_pipe=True), job.settings.device
    remove_folder(cache := job.cache_folder / "unbuilt")

    def draw() -> None:
        if job.is_hotplate:
            work.accelerate(work.whole, compile="background", cache_dir=cache)
        else:
            work.whole.to(device)
        SavedModel(job).draw(work)

    yield {"seconds": meters.seconds(device, draw)}


def measure_loading(job: BenchJob) -> Iterator[Figures]:
    """Time loading with the libraries imported, which takes everyone as long and hides the rest."""
    from hotplate.bench.saved_models import SavedModel

    settings, saved = job.settings, SavedModel(job)
    saved.load_weights()
    yield {"library_bytes": meters.library_bytes(settings.device, settings.dtype)}

    def times(state: str, work: Callable[[], None]) -> Iterator[float]:
        for _ in range(settings.rounds):
            gc.collect()  # pages that are still mapped cannot be evicted
            PAGE_CACHE_STATES[state](saved.folder)
            yield meters.seconds(settings.device, work)

    for state in PAGE_CACHE_STATES:
        yield {f"{state}_load_s": statistics.median(times(state, saved.load_weights))}
        yield {f"{state}_read_s": min(times(state, lambda: _read(saved.folder)))}


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def _evict(folder: Path) -> None:
    """Drop the folder's files from the page cache. This needs no privileges."""
    for path in _files(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # pages that are not written yet would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _read(folder: Path) -> None:
    """Read every byte, as fast as several threads can, and keep none."""

    def piece(path: Path, start: int) -> None:
        buffer = bytearray(_READ_BYTES)
        with path.open("rb", buffering=0) as file:
            file.seek(start)
            for _ in range(_PIECE_BYTES // _READ_BYTES):
                file.readinto(buffer)

    pieces = [(p, at) for p in _files(folder) for at in range(0, p.stat().st_size, _PIECE_BYTES)]
    with ThreadPoolExecutor(_READERS) as pool:
        list(pool.map(lambda each: piece(*each), pieces))


# How to put a folder's files into each state.
PAGE_CACHE_STATES = {"cold": _evict, "warm": _read}
