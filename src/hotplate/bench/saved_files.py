"""The start suite's files: reading them, and the system's cache of them. Imports no diffusers."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import hotplate
from hotplate.bench.settings import Job

_PIECE_BYTES, _READ_BYTES, _READERS = 16 << 20, 1 << 20, 8


def load_bundle(job: Job) -> Any:
    return hotplate.load(job.saved_folder, device=job.settings.device, memory=job.memory)


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def evict(folder: Path) -> None:
    """Make the next read of these files go to the disk. This needs no privileges."""
    for path in _files(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())  # pages that are not written yet would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read(folder: Path) -> None:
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
