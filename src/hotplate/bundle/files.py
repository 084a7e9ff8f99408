"""A bundle's files and their checksums. Each chunk has its own, so threads can share a file."""

import contextlib
import json
import mmap
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from hotplate.bundle.manifest import NAME, REMEDY, is_program
from hotplate.errors import BundleError

CHUNK_BYTES = 16 << 20  # part of the format
# Reads are large, since a thread has to take the GIL again after each read and each hash.
_READ_BYTES = 8 << 20
_per_thread = threading.local()


def _reader_count() -> int:
    """Return how many threads read. Even with few cores, a disk is faster with a queue."""
    return min(max(os.cpu_count() or 1, 4), 16)


def _checksum(descriptor: int, chunk: int) -> str:
    # Read, and not mapped: the pages stay out of this process, and a bad disk is no SIGBUS.
    if not hasattr(_per_thread, "buffer"):
        memory = mmap.mmap(-1, _READ_BYTES, access=mmap.ACCESS_COPY)
        # Faulting it in by small pages takes longer than hashing a small model.
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        _per_thread.buffer = memoryview(memory)
    state, buffer = xxhash.xxh3_128(), _per_thread.buffer
    position, end = chunk * CHUNK_BYTES, (chunk + 1) * CHUNK_BYTES
    while position < end and (count := os.preadv(descriptor, [buffer[: end - position]], position)):
        state.update(buffer[:count])
        position += count
    return state.hexdigest()


def _chunks(nbytes: int) -> range:
    return range(-(-nbytes // CHUNK_BYTES))


def listing(folder: Path) -> dict[str, Any]:
    """Return the size and the checksums of every file in `folder`, for the manifest."""

    def describe(path: Path) -> dict[str, Any]:
        with path.open("rb") as file:
            nbytes = path.stat().st_size
            chunks = pool.map(lambda chunk: _checksum(file.fileno(), chunk), _chunks(nbytes))
            return {"bytes": nbytes, "xxh3_128": list(chunks)}

    with ThreadPoolExecutor(_reader_count()) as pool:
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        return {path.relative_to(folder).as_posix(): describe(path) for path in paths}


class File:
    """One file of a bundle, held open so that replacing the bundle does not change it."""

    def __init__(self, path: Path, record: Mapping[str, Any]) -> None:
        self.path, self.nbytes, self._checksums = path, record.get("bytes", -1), record["xxh3_128"]
        try:
            # Without the flag, a pipe in a file's place would hang.
            self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except FileNotFoundError as error:
            raise self._fault("is missing") from error
        except OSError as error:
            raise self._fault(f"cannot be read ({error.strerror})") from error
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        status = os.fstat(self.descriptor)
        if (nbytes := status.st_size) != self.nbytes:
            raise BundleError(
                f"{path} is cut or altered: it has {nbytes} bytes instead of {self.nbytes}; "
                f"{REMEDY} (git must fetch LFS files, and leave line endings as they are)"
            )
        self._changed_at = status.st_ctime_ns
        # No lock, so that a fork cannot leave one held. At worst a chunk is checked twice.
        self._unchecked = set(_chunks(self.nbytes))

    def distrust_if_changed(self) -> None:
        """Forget what has been checked, if the file may have been written since it was opened."""
        if os.fstat(self.descriptor).st_ctime_ns != self._changed_at:
            self._unchecked = set(_chunks(self.nbytes))

    def _fault(self, what: str) -> BundleError:
        return BundleError(f"{self.path} {what}; {REMEDY}")

    def verify(self, start: int = 0, end: int | None = None) -> None:
        """Return once these bytes are known to be the ones that were saved."""
        if self._unchecked:
            for chunk in _chunks(self.nbytes if end is None else end)[start // CHUNK_BYTES :]:
                self._check(chunk)

    def _check(self, chunk: int) -> None:
        if chunk not in (unchecked := self._unchecked):
            return
        try:
            found = _checksum(self.descriptor, chunk)
        except OSError as error:
            raise self._fault(f"cannot be read ({error.strerror})") from error
        if [found] != self._checksums[chunk : chunk + 1]:
            raise self._fault("has been altered: its checksum differs from the manifest's")
        unchecked.discard(chunk)

    def read(self, start: int, end: int) -> bytes:
        """Return these bytes, verified."""
        self.verify(start, end)
        return os.pread(self.descriptor, end - start, start)


class Files:
    """The files that a manifest lists. No other file, and none outside `folder`, is opened."""

    def __init__(self, folder: Path, records: Mapping[str, Any]) -> None:
        self.folder, self.records = folder, records
        self._open: dict[str, File] = {}

    def open(self, name: str) -> File:
        return self._open.get(name) or File(self._path(name), self.records[name])

    def _path(self, name: str) -> Path:
        if name not in self.records:
            raise BundleError(f"{self.folder / NAME} does not list {name!r}; {REMEDY}")
        path = self.folder / name
        # In the Hub's cache, every file is a link to a blob beside the snapshot.
        repository = self.folder.parent.parent
        is_cached = self.folder.parent.name == "snapshots" and repository.name.startswith("models-")
        real = Path(os.path.realpath(path))  # which leaves a loop of links for `File` to name
        if not real.is_relative_to(repository.parent if is_cached else self.folder):
            raise BundleError(f"{path} is a link that leads out of the bundle; {REMEDY}")
        return path

    def json(self, name: str) -> Any:
        file = self.open(name)
        return json.loads(file.read(0, file.nbytes))

    def programs(self) -> dict[str, bytes]:
        """Read the programs' files into memory, so that what is checked is also what runs."""
        opened = ((name, self.open(name)) for name in filter(is_program, self.records))
        return {name: file.read(0, file.nbytes) for name, file in opened}

    def checked_folder(self, name: str) -> Path:
        """Return a folder for a library to read. Raise if it has a file that is not listed."""
        folder = self.folder / name
        if not any(listed.startswith(f"{name}/") for listed in self.records):
            raise BundleError(f"{self.folder / NAME} lists no file in {name!r}; {REMEDY}")
        for path in folder.rglob("[!.]*"):
            if path.is_file() and path.relative_to(self.folder).as_posix() not in self.records:
                raise BundleError(f"{path} is not part of the bundle, and could change it; move it")
        return folder

    def read_ahead(self, names: Iterable[str]) -> list[File]:
        """Start verifying these files in order, on threads. That also warms the page cache."""
        self._open |= {name: self.open(name) for name in names}
        opened = list(self._open.values())
        work = iter([(file, chunk) for file in opened for chunk in _chunks(file.nbytes)])
        for _ in range(_reader_count()):
            threading.Thread(
                target=_verify_chunks, args=(work,), name="hotplate-read", daemon=True
            ).start()
        return opened


def _verify_chunks(work: Iterator[tuple[File, int]]) -> None:
    for file, chunk in work:
        try:
            file.verify(chunk * CHUNK_BYTES, min((chunk + 1) * CHUNK_BYTES, file.nbytes))
        except BundleError:  # the chunk stays unchecked, so whoever needs it finds the fault
            return
