"""`--lora`, which `generate` and `build` share."""

import argparse
import itertools
import os
from pathlib import Path
from typing import Any

from hotplate.cli import flags
from hotplate.errors import OptionError
from hotplate.folders import typed_path

_SUFFIXES = (".safetensors", ".bin", ".pt", ".ckpt")


def add_lora_flag(group: "argparse._ActionsContainer") -> None:
    group.add_argument(
        "--lora",
        type=_lora,
        action="append",
        default=[],
        metavar="FILE[:SCALE]",
        help="a LoRA's file, folder or Hub id, and its scale (default: 1); may be repeated",
    )


def _lora(text: str) -> tuple[str, float]:
    """A path may hold colons of its own, so one that exists is taken whole."""
    from hotplate.bundle import hub

    source, colon, scale = text.rpartition(":")
    if not colon or os.path.lexists(_path(text)):
        source, scale = text, "1"
    path, repo = _path(source), source.strip()
    is_local = os.path.lexists(path)
    if not is_local and (repo.endswith(_SUFFIXES) or not hub.is_id(repo)):
        raise argparse.ArgumentTypeError(f"{source!r} does not exist")
    number = flags.number(float, -1e6, 1e6, "a scale, such as the 0.8 of FILE:0.8")
    return str(path) if is_local else repo, number(scale)


def _path(text: str) -> Path:
    try:
        return typed_path(text, "the LoRA", "a file, a folder or a Hub id")
    except OptionError as error:  # argparse would drop its message
        raise argparse.ArgumentTypeError(str(error)) from error


def load_loras(pipe: Any, loras: list[tuple[str, float]]) -> None:
    from hotplate.loading import OwnLoras

    if not hasattr(pipe, "load_lora_weights"):
        raise OptionError(f"{type(pipe).__name__} takes no --lora; drop it")
    own, taken = OwnLoras(pipe), set().union(*pipe.get_list_adapters().values())
    free = (name for index in itertools.count() if (name := f"lora_{index}") not in taken)
    names = [next(free) for _ in loras]
    for name, (source, _) in zip(names, loras, strict=True):
        pipe.load_lora_weights(source, adapter_name=name)
    pipe.enable_lora()
    pipe.set_adapters(names, [scale for _, scale in loras])
    own.restore()
