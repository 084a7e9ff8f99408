"""Three checkpoints of one architecture on disk, for the suites that start a server."""

from pathlib import Path

from hotplate.bench import meters, random_models, workload
from hotplate.bench.settings import Job

NAMES = ("a", "b", "c")


def save(job: Job) -> tuple[dict[str, Path], int]:
    """Return their folders by name, and a budget with room for two of them."""
    settings = job.settings
    pipe = (workload.load_pipeline if settings.is_pipeline else random_models.sdxl_pipeline)(
        settings
    )
    folders = {name: job.folder / "checkpoints" / name for name in NAMES}
    for folder in folders.values():
        pipe.save_pretrained(folder)
        for parameter in workload.denoiser_of(pipe).parameters():
            parameter.mul_(1 + 1 / 16)
    size = sum(map(meters.weight_bytes, workload.models_of(pipe)))
    # On an accelerator the budget has to hold the activations too.
    return folders, int(size * (2.1 if settings.device == workload.HOST else 2.75))
