"""The disk cache: programs on disk, shared by any number of processes without a lock.

    programs/TARGET/KEY/VARIANT/{manifest.json, data/...}

An entry appears by one rename, never changes, and disappears by another rename. A variant's suffix
tells its kind.
"""

import contextlib
import enum
import errno
import functools
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotplate.digests import digest
from hotplate.errors import CacheError, summary
from hotplate.folders import is_noexec
from hotplate.programs.guards import Guards
from hotplate.programs.interface import Interface
from hotplate.torch_private import loading_folder

PLAIN_FOLDER = "plain"  # holds the plain program, in an entry that has candidates beside it
STAGING_FOLDER = "staging"

_ELSEWHERE = "choose another folder with cache_dir, --cache-dir or HOTPLATE_CACHE"
_MANIFEST = "manifest.json"
_ABANDONED_SECONDS = 6 * 3600
# Other errors, such as too many open files, are no fault of an entry.
_GONE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class EntryKind(enum.StrEnum):
    """What an entry holds. The value is the suffix of its folder."""

    PLAIN = ""
    CANDIDATES = ".candidates"  # the plain program and rewritten ones, until autotuning picks one
    TUNED = ".tuned"  # the winner, which may be the plain program
    FAILED = ".failed"  # no program, but why building one is in vain


_RANKS = {EntryKind.TUNED: 0, EntryKind.PLAIN: 1, EntryKind.CANDIDATES: 1, EntryKind.FAILED: 2}


@dataclass(frozen=True)
class Entry:
    """One variant of a key, as its manifest describes it."""

    folder: Path
    guards: Guards
    interface_json: Any
    files: dict[str, str]  # the SHA-256 of each, by its path inside `folder`
    created: float

    @functools.cached_property
    def interface(self) -> Interface:
        """Read only on demand, since a bundle may hold entries of another build of hotplate."""
        return Interface.from_json(self.interface_json)

    @property
    def kind(self) -> EntryKind:
        return EntryKind(self.folder.suffix)


class DiskCache:
    """The entries under one folder: the user's cache, or the programs of a bundle."""

    def __init__(
        self, folder: Path, *, is_read_only: bool = False, staging: Path | None = None
    ) -> None:
        """`staging`, on the same file system, takes unfinished entries in place of the usual."""
        self.folder, self._is_read_only = folder, is_read_only
        self._programs, self._staging = folder / "programs", staging or folder / STAGING_FOLDER

    def has_programs(self, target: str) -> bool:
        manifests = (self._programs / target).glob(f"*/*/{_MANIFEST}")
        return any(file.parent.suffix != EntryKind.FAILED for file in manifests)

    def entries(self, target: str, key: str) -> list[Entry]:
        """Return the variants of `key`: tuned ones, then the oldest, so that a choice lasts."""
        found = []
        for folder in (self._programs / target / key).glob("*"):
            if entry := _read(folder):
                found.append(entry)
            else:
                self.discard(folder)
        return sorted(found, key=lambda entry: (_RANKS[entry.kind], entry.created))

    def every_entry(self) -> list[Entry]:
        """Return the entries of all targets, those of other builds of hotplate included."""
        return list(filter(None, map(_read, self._programs.glob("*/*/*"))))

    def copy_in(self, entry: Entry) -> None:
        """Copy an entry of another cache, unless it is here already. This is not atomic."""
        folder = self._programs.joinpath(*entry.folder.parts[-3:])
        if not folder.exists():
            for name in (_MANIFEST, *entry.files):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(entry.folder / name, folder / name)

    def verify(self, entry: Entry) -> bool:
        """Whether the files are what was built. Call this before loading native code."""
        try:
            intact = _checksums(entry.folder) == entry.files
        except _GONE:
            intact = False
        except OSError as error:
            raise _unreadable(entry.folder, error) from error
        if not intact:
            self.discard(entry.folder)
        return intact

    def touch(self, entry: Entry) -> None:
        """Note a use of `entry`, for `trim`."""
        with contextlib.suppress(OSError):  # a read-only cache keeps no record of use
            if not self._is_read_only:
                os.utime(entry.folder)

    def stage(self) -> Path:
        """Make a private folder on the same file system, which a rename can publish."""
        try:
            if self._is_read_only:
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            self._staging.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(dir=self._staging))
            folder.chmod(self._staging.stat().st_mode)
        except OSError as error:
            raise self._unwritable(error) from error
        return folder

    def _unwritable(self, error: OSError) -> CacheError:
        return CacheError(
            f"the cache {self.folder} cannot be written ({error.strerror}); {_ELSEWHERE}"
        )

    def why_noexec(self) -> str:
        """Say why no program can load from here, if that is because of a mount."""
        if not is_noexec(folder := loading_folder(self.folder)):
            return ""
        remedy = _ELSEWHERE if folder == self.folder else "set TMPDIR to another folder"
        return f"{folder} is mounted noexec, so no program can load; mount it exec, or {remedy}"

    def why_unloadable(self, error: RuntimeError) -> str:
        """Explain the loader's `error` for an entry that is intact."""
        # The loader puts the file's name, which differs for each program, before the cause.
        cause = re.sub(r"^.*?\.so: ", "", summary(error))
        return self.why_noexec() or (
            f"its program in {self.folder} is intact but cannot be loaded ({cause}); "
            f"check that native code may run from there, or {_ELSEWHERE}"
        )

    def has_mark(self, target: str, name: str) -> bool:
        return os.access(self._programs / target / f"{name}.mark", os.F_OK)

    def mark(self, target: str, name: str) -> None:
        """Leave a hint beside the programs, which goes when they are deleted."""
        with contextlib.suppress(OSError):
            (self._programs / target / f"{name}.mark").touch()

    def require_writable(self) -> None:
        self.stage().rmdir()

    def publish(
        self,
        staged: Path,
        target: str,
        key: str,
        guards: Guards,
        interface: Interface,
        kind: EntryKind,
    ) -> Entry:
        """Turn a staged folder into an entry. If another process was first, return its entry."""
        # What one toolchain has built may not load where another is installed.
        folder = self._programs / target / key / (digest(guards, interface.toolchain) + kind)
        return self._place(staged, folder, guards, interface, time.time())

    def supersede(self, entry: Entry, staged: Path, interface: Interface) -> Entry:
        """Replace candidates by their winner, unless another process has. Return what is there."""
        folder = entry.folder.with_suffix(EntryKind.TUNED)
        return self._retiring(
            entry, self._place(staged, folder, entry.guards, interface, entry.created)
        )

    def successor(self, entry: Entry) -> Entry | None:
        """Return the winner that has superseded an entry of candidates, if one has."""
        tuned = _read(entry.folder.with_suffix(EntryKind.TUNED))
        return self._retiring(entry, tuned) if tuned and self.verify(tuned) else None

    def _retiring(self, entry: Entry, tuned: Entry) -> Entry:
        if tuned.interface.retune_at is None:  # or a banned candidate gets another chance
            self.discard(entry.folder)
        return tuned

    def _place(
        self, staged: Path, folder: Path, guards: Guards, interface: Interface, created: float
    ) -> Entry:
        manifest: dict[str, Any] = {"reads": guards.reads, "sizes": guards.sizes}
        manifest["interface"] = interface.to_json()
        try:
            manifest |= {"files": _checksums(staged), "created": created}
            sealed = {"seal": _seal(folder, manifest), **manifest}
            (staged / _MANIFEST).write_text(json.dumps(sealed, indent=1))
            if folder.exists():  # asked first, or one that arrives just now would be discarded
                if (earlier := _read(folder)) and self.verify(earlier):
                    return earlier
                self.discard(folder)
            folder.parent.mkdir(parents=True, exist_ok=True)
            staged.rename(folder)
        except OSError as error:
            if not folder.is_dir():
                raise self._unwritable(error) from error
        if entry := _read(folder):
            return entry
        raise CacheError(f"the cache entry {folder} is damaged and cannot be replaced; delete it")

    def discard(self, folder: Path) -> None:
        with contextlib.suppress(OSError, CacheError):
            if folder.exists():
                grave = self.stage()
                try:
                    folder.rename(grave / "entry")
                finally:
                    shutil.rmtree(grave)

    def usage(self) -> tuple[int, int]:
        """Return the number of programs and their bytes."""
        sizes = [size for _, size, folder in self._listing() if folder.suffix != EntryKind.FAILED]
        return len(sizes), sum(sizes)

    def trim(self, limit: int, keep: set[Path]) -> None:
        """Drop the least recently used programs, and whatever killed processes left behind."""
        for folder in self._staging.glob("*"):
            with contextlib.suppress(OSError):
                if time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                    shutil.rmtree(folder)
        listing = sorted(self._listing())
        excess = sum(size for _, size, _ in listing) - limit
        for _, size, folder in listing:
            if excess > 0 and folder not in keep:
                self.discard(folder)
                excess -= size

    def _listing(self) -> list[tuple[float, int, Path]]:
        listing = []
        for folder in self._programs.glob("*/*/*"):
            with contextlib.suppress(OSError):  # another process is dropping it
                size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
                listing.append((folder.stat().st_mtime, size, folder))
        return listing


def _seal(folder: Path, manifest: dict[str, Any]) -> str:
    """Digest a manifest and its place, so that a copy from another key or target is refused."""
    return digest(folder.parts[-3:], json.dumps(manifest, sort_keys=True))


def _read(folder: Path) -> Entry | None:
    """Return the entry in `folder`, or None if its manifest is missing or damaged."""
    try:
        manifest = dict(json.loads((folder / _MANIFEST).read_text()))
    except (*_GONE, ValueError, TypeError):
        return None
    except OSError as error:
        raise _unreadable(folder, error) from error
    if manifest.pop("seal", None) != _seal(folder, manifest):
        return None
    guards = Guards(manifest["reads"], manifest["sizes"])
    return Entry(folder, guards, manifest["interface"], manifest["files"], manifest["created"])


def _unreadable(folder: Path, error: OSError) -> CacheError:
    return CacheError(
        f"the cache {folder.parents[3]} cannot be read ({error.strerror}); "
        f"fix that, or {_ELSEWHERE}"
    )


def _checksums(folder: Path) -> dict[str, str]:
    files = (file for file in folder.rglob("*") if file.is_file() and file != folder / _MANIFEST)
    return {file.relative_to(folder).as_posix(): _sha256(file) for file in files}


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:  # memory for a whole program costs as much as its hash
        return hashlib.file_digest(stream, "sha256").hexdigest()
