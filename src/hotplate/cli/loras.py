"""`--lora`, which `generate` and `build` share."""

import argparse
import contextlib
import itertools
import os
import warnings
from pathlib import Path
from typing import Any

from hotplate.cli import flags
from hotplate.errors import HotplateWarning, OptionError
from hotplate.folders import typed_path

_SUFFIXES = (".safetensors", ".bin", ".pt", ".ckpt")


def add_lora_flag(group: flags.Group) -> None:
    group.add_argument(
        "--lora",
        type=_lora,
        action="append",
        default=[],
        metavar="FILE[:SCALE]",
        help="a LoRA's file, folder or Hub id, and its scale (default: 1); may be repeated. "
        "For Wan 2.2, a scale such as 1/0 has one for each transformer",
    )


def _lora(text: str) -> tuple[str, list[float]]:
    """Split FILE:SCALE. A path may hold colons of its own, so one that exists is taken whole."""
    from hotplate.bundle import hub

    source, colon, scale = text.rpartition(":")
    if not colon or os.path.lexists(_path(text)):
        source, scale = text, "1"
    path, repo = _path(source), source.strip()
    is_local = os.path.lexists(path)
    if not is_local and (repo.endswith(_SUFFIXES) or not hub.is_id(repo)):
        raise argparse.ArgumentTypeError(f"{source!r} does not exist")
    number = flags.number(float, -1e6, 1e6, "a scale, such as the 0.8 of FILE:0.8")
    return str(path) if is_local else repo, [number(each) for each in scale.split("/", 1)]


def _path(text: str) -> Path:
    try:
        return typed_path(text, "the LoRA", "a file, a folder or a Hub id")
    except OptionError as error:  # argparse would drop its message
        raise argparse.ArgumentTypeError(str(error)) from error


def load_loras(pipe: Any, loras: list[tuple[str, list[float]]]) -> None:
    """Load and activate the LoRAs that `--lora` names."""
    from hotplate.loading import LoraSelector, load_lora

    if not hasattr(pipe, "load_lora_weights"):
        raise OptionError(f"{type(pipe).__name__} takes no --lora; drop it")
    weights = [_weight(pipe, scales) for _, scales in loras]
    for source, _ in loras:
        _require_one_file(source)
    selector, taken = LoraSelector(pipe), set().union(*pipe.get_list_adapters().values())
    free = (name for index in itertools.count() if (name := f"lora_{index}") not in taken)
    names = [next(free) for _ in loras]
    for name, (source, _) in zip(names, loras, strict=True):
        for note in load_lora(pipe, source, name):
            warnings.warn(f"{source}: {note}", HotplateWarning, stacklevel=1)
    selector.select(dict(zip(names, weights, strict=True)))


def _weight(pipe: Any, scales: list[float]) -> float | dict[str, float]:
    """Return the scale as diffusers takes it. Wan 2.2 may have one for each transformer."""
    if len(scales) == 1:
        return scales[0]
    if getattr(pipe, "transformer_2", None) is None:
        raise OptionError(f"this {type(pipe).__name__} has one denoiser; give --lora one scale")
    return {"transformer": scales[0], "transformer_2": scales[1]}


def _require_one_file(source: str) -> None:
    """Refuse a folder or repository of several LoRAs, of which diffusers would load any one."""
    from huggingface_hub import model_info

    names: list[str] = []
    with contextlib.suppress(Exception):  # loading it will say what is wrong
        if Path(source).is_dir():
            names = [file.name for file in Path(source).iterdir()]
        elif not Path(source).exists():
            names = [file.rfilename for file in model_info(source).siblings or ()]
    files = sorted(name for name in names if name.endswith(".safetensors"))
    if len(files) > 1 and "pytorch_lora_weights.safetensors" not in files:
        raise OptionError(
            f"{source} holds {len(files)} LoRAs, such as {files[0]!r} and {files[1]!r}; "
            "give --lora the path of one file"
        )
