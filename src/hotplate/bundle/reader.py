"""`hotplate.load`: finding a bundle, checking it, and deciding whether to trust its programs.

This file imports no torch, so that the disk is busy while the libraries are being imported.
"""

import os
import warnings
from pathlib import Path
from typing import Any

from hotplate.bundle import atomic, hub, manifest, signatures
from hotplate.bundle.files import File, Files
from hotplate.errors import BundleError, HotplateWarning
from hotplate.folders import checked_folder
from hotplate.garbage import without_collections
from hotplate.options import Options, require_bool

# `load` waits for the checksums of this many bytes of weights. The first call waits for the rest.
CHECKED_AT_ONCE = 1 << 30
# A text encoder runs first and a VAE last, so their files are read in that order.
_READ_ORDER = {"text_encoder": 0, "image_encoder": 0, "vae": 2, "safety_checker": 3}


def load(source: str | os.PathLike[str], /, *, trust_programs: bool = False, **options: Any) -> Any:
    """Return the pipeline or model that a bundle holds, accelerated.

    Args:
        source: The bundle's folder, or its id on the Hugging Face Hub.
        trust_programs: Programs are native code. Unless this is set, only those that this user has
            saved run, and any others are built again.
        options: Those of `accelerate`, such as `device` and `memory`. They override the bundle's.
    """
    chosen = Options().updated(**options)
    require_bool(trust_programs, "trust_programs")
    folder, cache = _locate(source, trust_programs), chosen.cache_folder()
    content = manifest.read(folder)
    if content.get("parts") is None:
        raise BundleError(
            f"{source} holds only programs; load the model with diffusers, and pass this folder "
            "to accelerate as cache_dir"
        )
    files = Files(folder, content["files"])
    is_allowed = trust_programs or folder == Path(os.path.realpath(cache))
    signed = signatures.signed_by_user(content)
    names = [name for name in files.records if not manifest.is_program(name)]
    large = sorted(
        (name for name in names if name.endswith(f"/{manifest.WEIGHTS}")), key=_read_rank
    )
    weights = files.read_ahead(large)
    for name in sorted({*names} - {*large}):
        files.open(name).verify()
    programs = files.programs() if is_allowed or signed else {}
    if not is_allowed and signatures.fingerprint(programs.items()) != signed:
        programs = {}
    if not programs and chosen.compile and any(map(manifest.is_program, files.records)):
        warnings.warn(f"{source} {manifest.DISTRUSTED}", HotplateWarning, stacklevel=2)
    with without_collections():
        from hotplate.api import accelerate
        from hotplate.bundle.restoring import restore

        target, saved = restore(files, content, programs, cache)
        _verify_the_start(weights)
        return accelerate(target, **saved | options)


def _locate(source: Any, trust_programs: bool) -> Path:
    """Return the bundle's folder, downloading it if `source` is a Hub id."""
    folder = checked_folder(source, "the bundle").resolve()
    try:
        for candidate in (folder, atomic.previous(folder)) if folder.name else (folder,):
            if candidate.is_dir():
                return candidate
    except PermissionError as error:
        raise BundleError(f"the bundle {folder} cannot be reached; check permissions") from error
    if not isinstance(source, str) or not hub.is_id(repo := source.strip()):
        raise BundleError(f"the bundle {folder} does not exist; give a folder or a Hub id")
    return hub.download(repo, trust_programs).resolve()


def _read_rank(file: str) -> int:
    return next((rank for name, rank in _READ_ORDER.items() if file.startswith(name)), 1)


def _verify_the_start(weights: list[File]) -> None:
    """Wait for the checksums of the first `CHECKED_AT_ONCE` bytes."""
    left = CHECKED_AT_ONCE
    for file in weights:
        file.verify(0, min(left, file.nbytes))
        left = max(0, left - file.nbytes)
