"""Pipelines in diffusers' own layout, from a folder or from the Hub."""

import json
import re
from pathlib import Path
from typing import Any

import diffusers
import torch

from hotplate.bundle import hub
from hotplate.errors import HotplateError, OptionError, summary

WHAT_A_MODEL_IS = "give a Hub id, a pipeline's folder, a bundle, or a .safetensors or .ckpt file"
_VARIANT_FILE = re.compile(r"[^.]+\.([^.]+?)(-\d+-of-\d+)?\.(safetensors|bin)")


def download(repo: str, variant: str | None) -> Path:
    try:
        return Path(diffusers.DiffusionPipeline.download(repo, variant=variant))
    except Exception as error:
        if variant is not None and isinstance(error, ValueError) and "variant" in str(error):
            usual = variant.strip().lower()
            remedy = "drop --variant" if usual == variant else f"try --variant {usual}"
            raise OptionError(f"{repo} has no variant {variant!r}; {remedy}") from error
        raise HotplateError(f"cannot load {repo!r}: {hub_fault(repo, error)}") from error


def load_folder(folder: Path, dtype: torch.dtype, variant: str | None) -> Any:
    if not (folder / "model_index.json").is_file():
        raise HotplateError(
            f"{folder} is not a diffusers pipeline, as it has no model_index.json; "
            f"{WHAT_A_MODEL_IS}"
        )
    weights = [*folder.glob("*/*.safetensors"), *folder.glob("*/*.bin")]
    present = {match[1] if (match := _VARIANT_FILE.fullmatch(f.name)) else None for f in weights}
    if present and variant not in present:
        lacks = "only variants of its weights" if variant is None else f"no variant {variant!r}"
        remedies = sorted(f"pass --variant {v}" if v else "drop --variant" for v in present)
        raise OptionError(f"{folder} has {lacks}; {', or '.join(remedies)}")
    return from_pretrained(folder, str(folder), dtype, variant)


def from_pretrained(folder: Path, name: str, dtype: torch.dtype, variant: str | None) -> Any:
    try:
        return diffusers.DiffusionPipeline.from_pretrained(folder, dtype=dtype, variant=variant)
    except Exception as error:  # every file format and component has errors of its own
        if isinstance(cause := error.__context__, json.JSONDecodeError):
            raise HotplateError(
                f"cannot load {name}: {summary(error)} ({cause}); save it as JSON in plain UTF-8"
            ) from error
        raise HotplateError(
            f"cannot load {name}: {summary(error)}; check that its files are complete, that "
            f"diffusers {diffusers.__version__} supports it, and whether it needs a --variant"
        ) from error


def hub_fault(repo: str, error: BaseException) -> str:
    lacking = f"it is not a diffusers pipeline, as it has no model_index.json; {WHAT_A_MODEL_IS}"
    return hub.fault(repo, error, lacking) or f"{summary(error)}; {WHAT_A_MODEL_IS}"
