"""A bundle's programs, as a store that nothing writes to."""

import contextlib
import os
import shutil
import tempfile
import weakref
from pathlib import Path

from hotplate.bundle import manifest
from hotplate.bundle.files import Files
from hotplate.digests import digest
from hotplate.programs.store import Store

# Checkpoints of one architecture bring the same programs, and the process loads them once.
_shelves: dict[str, Store] = {}


def shelf_of(files: Files) -> Store | None:
    """Call only for a bundle whose maker is trusted, and whose files are verified."""
    records = {name: each for name, each in files.records.items() if manifest.is_program(name)}
    if not records:
        return None
    key = digest(records)
    if key not in _shelves or not _shelves[key].every_entry():
        if (copy := _private_copy(files, list(records))) is None:
            return Store(files.checked_folder("programs").parent, is_read_only=True)
        _shelves[key] = copy
    return _shelves[key]


def _private_copy(files: Files, names: list[str]) -> Store | None:
    """Programs load on their first call, and by then the bundle may have been replaced."""
    with contextlib.suppress(OSError):  # a container may have nowhere to write
        if os.statvfs(tempfile.gettempdir()).f_flag & getattr(os, "ST_NOEXEC", 0):
            return None
        folder = Path(tempfile.mkdtemp(prefix="hotplate-programs-"))
        store = Store(folder, is_read_only=True)
        weakref.finalize(store, _remove, folder, os.getpid())
        for name in names:
            file = files.open(name)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(file.read(0, file.nbytes))
        return store
    return None


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked worker that ends first
        shutil.rmtree(folder, ignore_errors=True)
