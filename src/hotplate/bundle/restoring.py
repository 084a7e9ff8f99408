"""Turning a bundle's checked files into a pipeline or model, ready for `accelerate`."""

from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from hotplate.bundle import components, manifest, models, values
from hotplate.bundle.bundled_cache import bundled_cache_of
from hotplate.bundle.files import Files
from hotplate.bundle.tensors import Address
from hotplate.bundle.weight_file import WeightFile
from hotplate.errors import BundleError, HotplateError, OptionError, summary
from hotplate.hf import bundle_guards
from hotplate.options import SAVED_OPTIONS
from hotplate.quantize_options import Quantize
from hotplate.runtime import origins


def restore(
    files: Files, content: manifest.Manifest, programs: dict[str, bytes], cache: Path
) -> tuple[Any, dict[str, Any]]:
    """Return what was saved, and the options that it was saved with. `programs` are trusted."""
    try:
        with torch.inference_mode(False):
            return _restore(files, content, programs, cache)
    except HotplateError:
        raise
    except Exception as error:  # every file is as it was saved, so its content does not fit
        raise BundleError(
            f"{files.folder / manifest.NAME} cannot be loaded: {summary(error)}; use a bundle that "
            f"hotplate wrote, for models that diffusers {diffusers.__version__} and transformers "
            f"{transformers.__version__} have"
        ) from error


def _restore(
    files: Files, content: manifest.Manifest, programs: dict[str, bytes], cache: Path
) -> tuple[Any, dict[str, Any]]:
    saved = values.decode_all(content["options"])
    options = {name: value for name, value in saved.items() if name in SAVED_OPTIONS}
    if options["quantize"]:
        options["quantize"] = _quantize_settings(options["quantize"], files)
    bundled_cache = bundled_cache_of(files, programs, cache) if programs else None
    is_distrusted = not programs and any(map(manifest.is_program, files.records))
    notes = [manifest.DISTRUSTED] if is_distrusted else []
    made: dict[Address, torch.Tensor] = {}
    opened = {
        name: files.open(f"{name}/{manifest.WEIGHTS}") for name in components.model_folders(content)
    }
    weights = {folder: WeightFile(file) for folder, file in opened.items()}
    # Models may share weights, so each one is checked against overwrites of every file.
    mapped = {file.protect(cache) for file in weights.values()}
    loaded = {folder: models.read(files, folder, file, made) for folder, file in weights.items()}
    for folder, model in loaded.items():
        calibration = models.read_calibration(files, folder)
        verify = opened[folder].verify
        origins.set_origin(
            model, origins.Origin(bundled_cache, verify, options["quantize"], calibration, notes)
        )
        origins.depend_on(model, mapped)
        bundle_guards.install(model)
    return components.assemble(content, files, loaded), options


def _quantize_settings(saved: dict[str, Any], files: Files) -> Quantize:
    """Return the saved settings. A later release may have written a format that this one lacks."""
    try:
        return origins.portable(Quantize(**saved))
    except OptionError as error:
        raise BundleError(
            f"{files.folder} was quantized in a way that this hotplate does not know ({error}); "
            "upgrade hotplate"
        ) from error
