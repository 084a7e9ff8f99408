"""Many mixed requests at one server, with each image compared to that of plain diffusers."""

import contextlib
import itertools
import random
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import urllib3
from PIL import Image

from benchmarks import images
from hotplate import loading
from hotplate.bench import quality, random_loras, serving, workload
from hotplate.bench.harness import Harness
from hotplate.bench.results import Figures, Row
from hotplate.bench.settings import BenchJob, Settings
from hotplate.hf import calling

_REQUESTS, _KINDS = 2000, 60
_LORAS = ("x", "y")
_LORA_CHOICES: list[dict[str, float]] = [{}, {}, {"x": 1}, {"y": 0.5}, {"x": 0.5, "y": 1}]
_PROMPTS = ("a red fox", "a lighthouse in a storm", "two pears on a blue plate")
_BAD_FIELDS: list[dict[str, Any]] = [{"size": "13x13"}, {"model": "?"}, {"lora": {"name": "?"}}]


@dataclass
class _Case:
    """One kind of request, and the images that plain diffusers draws for it."""

    fields: dict[str, Any]
    pictures: dict[str, Image.Image] = field(default_factory=dict)
    wanted: list[Any] = field(default_factory=list)  # none for a request that must be refused


def measure(job: BenchJob) -> Iterator[Figures]:
    settings, rng = job.settings, random.Random(0)
    count = settings.requests or _REQUESTS
    folders, budget = serving.save_checkpoints(job)
    cases = [_case(settings, rng, seed=2 * number) for number in range(min(count, _KINDS))]
    for name, folder in folders.items():
        _draw_plainly(job, folder, [case for case in cases if case.fields["model"] == name])
    wanted = [image for case in cases for image in case.wanted]
    pairs = [(a, b) for a, b in itertools.combinations(wanted, 2) if a.shape == b.shape]
    yield {"nearest_other_image_db": max(itertools.starmap(images.image_db, pairs), default=None)}
    cases += [_Case(cases[0].fields | bad) for bad in _BAD_FIELDS]

    lora_flag = f"--lora-dir={job.folder / 'loras'}"
    with (
        serving.server(settings, folders, f"--memory={budget}", lora_flag) as client,
        ThreadPoolExecutor(settings.clients) as clients,
    ):
        scores, memory = [], []
        for score in clients.map(lambda case: _score(client, case), rng.choices(cases, k=count)):
            scores.append(score)
            memory.append(client.process.memory_info().rss)
        swaps = client.total("hotplate_swaps_total")
    # The first quarter is for every LoRA, size and batch to be met.
    quarters = [statistics.median(part.tolist()) for part in np.array_split(memory, min(4, count))]
    early, late = quarters[min(1, count - 1)], quarters[-1]
    yield {
        "note": f"{len(scores)} requests, {swaps:.0f} swaps",
        "lost": scores.count(None),
        "worst_image_db": min((score for score in scores if score is not None), default=None),
        "host_bytes": int(late),
        "host_growth_bytes": int(late - early),
    }


def _case(settings: Settings, rng: random.Random, seed: int) -> _Case:
    width, height = settings.width or 64, settings.height or 64
    width += rng.choice((0, 0, 16))
    fields = {
        "model": rng.choice(serving.CHECKPOINTS),
        "prompt": rng.choice(_PROMPTS),
        "seed": seed,
        "n": rng.choice((1, 1, 1, 2)),
        "size": f"{width}x{height}",
        "num_inference_steps": settings.steps,
        "lora": [{"name": n, "scale": scale} for n, scale in rng.choice(_LORA_CHOICES).items()],
    }
    case = _Case(fields)
    if uploads := rng.choice((0, 0, 0, 1, 2)):
        fields["strength"] = 1 if settings.steps == 1 else 0.75
        case.pictures["image"] = Image.radial_gradient("L").resize((width, height)).convert("RGB")
    if uploads == 2:
        case.pictures["mask"] = Image.new("L", (width, height))
        case.pictures["mask"].paste(255, (0, 0, width // 2, height))
    return case


def _draw_plainly(job: BenchJob, folder: Path, cases: list[_Case]) -> None:
    """Fill in the images that each case must give, with none of the server's code."""
    pipe = loading.load_pipeline(str(folder), dtype=job.settings.dtype).to(job.settings.device)
    files = [job.folder / "loras" / f"{name}.safetensors" for name in _LORAS]
    for seed, file in enumerate(files):
        random_loras.write(pipe, file, seed, rank=4)
    for file in files:
        pipe.load_lora_weights(file, adapter_name=file.stem)
    editors = (diffusers.AutoPipelineForImage2Image, diffusers.AutoPipelineForInpainting)
    pipes = [pipe, *(editor.from_pipe(pipe) for editor in editors)]
    for case in cases:
        fields, chosen = case.fields, pipes[len(case.pictures)]
        chosen.set_progress_bar_config(disable=True)
        scales = {lora["name"]: lora["scale"] for lora in fields["lora"]}
        pipe.set_adapters(list(_LORAS), [scales.get(name, 0) for name in _LORAS])
        names = {"prompt", "num_inference_steps", "strength"} & fields.keys()
        arguments = {name: fields[name] for name in names}
        arguments |= zip(("image", "mask_image"), case.pictures.values(), strict=False)
        if calling.takes(chosen, "width"):
            arguments |= zip(("width", "height"), map(int, fields["size"].split("x")), strict=True)
        for seed in range(fields["seed"], fields["seed"] + fields["n"]):
            image = chosen(**arguments, generator=torch.Generator().manual_seed(seed)).images[0]
            case.wanted.append(np.asarray(image))


def _score(client: serving.Client, case: _Case) -> float | None:
    """The PSNR of the request's worst image. None if it did not get the answer that was due."""
    # Copies, since saving a picture is not safe for threads.
    files = {name: workload.png(picture.copy()) for name, picture in case.pictures.items()}
    with contextlib.suppress(urllib3.exceptions.HTTPError):
        response = client.post(case.fields, **files)
        if not case.wanted:
            return quality.EQUAL_DB if response.status in (400, 404) else None
        if response.status == 200:
            drawn = list(map(images.pixels, images.files_in(response.json())))
            if len(drawn) == len(case.wanted):
                return min(map(images.image_db, drawn, case.wanted))
    return None


def run(harness: Harness, contenders: Sequence[str]) -> Iterator[Row]:
    row = harness.measure(measure, "hotplate")
    row.add_ratio("growth_to_host_ratio", "host_growth_bytes", row.figures.get("host_bytes"))
    yield row
