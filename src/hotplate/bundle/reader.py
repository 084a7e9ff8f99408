"""`load`."""

import os
import warnings
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from hotplate.api import accelerate
from hotplate.bundle import atomic, hub, manifest, models, parts, values
from hotplate.bundle.files import File, Files
from hotplate.bundle.shelf import shelf_of
from hotplate.bundle.tensors import Address
from hotplate.errors import BundleError, HotplateError, HotplateWarning, OptionError, summary
from hotplate.folders import checked_folder
from hotplate.options import Options
from hotplate.pipeline import bundled
from hotplate.quantize_options import Quantize

# `load` waits for the checksums of this many bytes of weights. The first call waits for the rest.
CHECKED_AT_ONCE = 1 << 30
# A text encoder runs first and a VAE last, so their files are read in that order.
_TURNS = {"text_encoder": 0, "image_encoder": 0, "vae": 2, "safety_checker": 3}
_SAVED_OPTIONS = {"quantize", "compile", "cache_interval", "cache_layer_id", "cache_block_id"}


def load(source: str | os.PathLike[str], /, *, trust_programs: bool = False, **options: Any) -> Any:
    """Return the pipeline or model that a bundle holds, accelerated.

    Args:
        source: The bundle's folder, or its id on the Hugging Face Hub.
        trust_programs: Programs are native code. Those of a Hub id run only if this is set, and
            are otherwise built again. Those of a folder always run.
        options: Those of `accelerate`, such as `device` and `memory`. They override the bundle's.
    """
    Options().updated(**options)
    if not isinstance(trust_programs, bool):
        raise OptionError(
            f"trust_programs={trust_programs!r} is not understood; pass True or False"
        )
    folder, is_trusted = _locate(source, trust_programs)
    content = manifest.read(folder)
    if content.get("parts") is None:
        raise BundleError(
            f"{source} holds only programs; load the model with diffusers, and pass this folder "
            "to accelerate as cache_dir"
        )
    try:
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            target, saved = _read(Files(folder, content["files"]), content, is_trusted)
    except HotplateError:
        raise
    except Exception as error:  # every file is as it was saved, so its content does not fit
        raise BundleError(
            f"{folder / manifest.NAME} cannot be loaded: {summary(error)}; use a bundle that "
            f"hotplate wrote, for models that diffusers {diffusers.__version__} and transformers "
            f"{transformers.__version__} have"
        ) from error
    if not is_trusted and any(map(manifest.is_program, content["files"])):
        warnings.warn(
            f"the programs of {source} are native code, and will be built again; if you trust "
            "its maker, pass trust_programs=True or --trust-programs",
            HotplateWarning,
            stacklevel=2,
        )
    return accelerate(target, **saved | options)


def _locate(source: Any, trust_programs: bool) -> tuple[Path, bool]:
    folder = checked_folder(source, "the bundle").resolve()
    for candidate in (folder, atomic.previous(folder)) if folder.name else (folder,):
        if candidate.is_dir():
            return candidate, True
    if not isinstance(source, str) or not hub.is_id(source):
        raise BundleError(f"the bundle {folder} does not exist; give a folder or a Hub id")
    return hub.download(source, trust_programs).resolve(), trust_programs


def _read(files: Files, content: manifest.Manifest, is_trusted: bool) -> tuple[Any, dict[str, Any]]:
    folders = parts.model_folders(content)
    names = [f"{folder}/{models.WEIGHTS}" for folder in sorted(folders, key=_turn)]
    weights = files.read_ahead(names)
    for name in files.records.keys() - names:
        if is_trusted or not manifest.is_program(name):
            files.open(name).verify()

    options = {
        k: v for k, v in values.decode_all(content["options"]).items() if k in _SAVED_OPTIONS
    }
    if options["quantize"]:
        options["quantize"] = bundled.portable(Quantize(**options["quantize"]))
    shelf = shelf_of(files) if is_trusted else None
    made: dict[Address, torch.Tensor] = {}
    loaded = {folder: models.read(files, folder, made) for folder in folders}
    for folder, model in loaded.items():
        verify = files.open(f"{folder}/{models.WEIGHTS}").verify
        calibration = models.read_calibration(files, folder)
        bundled.set_origin(model, bundled.Origin(shelf, verify, options["quantize"], calibration))
    target = parts.assemble(content, files, loaded)
    _verify_the_start(weights)
    return target, options


def _turn(folder: str) -> int:
    return next((turn for name, turn in _TURNS.items() if folder.startswith(name)), 1)


def _verify_the_start(weights: list[File]) -> None:
    left = CHECKED_AT_ONCE
    for file in weights:
        file.verify(0, min(left, file.nbytes))
        left = max(0, left - file.nbytes)
