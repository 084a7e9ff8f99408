"""Programs on disk, shared by any number of processes without a lock.

    programs/TARGET/KEY/VARIANT/{manifest.json, data/...}

An entry appears by one rename, never changes, and disappears by another rename. A variant's suffix
tells its kind.
"""

import contextlib
import enum
import errno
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
from hotplate.torch_private import loading_folder

_ELSEWHERE = "choose another folder with cache_dir, --cache-dir or HOTPLATE_CACHE"
_MANIFEST = "manifest.json"
_ABANDONED_SECONDS = 6 * 3600
# Other errors, such as too many open files, are no fault of an entry.
_GONE = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class Kind(enum.StrEnum):
    PLAIN = ""
    PROVISIONAL = ".provisional"  # rival programs, until the winner of their trial supersedes it
    TUNED = ".tuned"  # that winner, which may be the plain program
    FAILED = ".failed"  # no program, but why building one is in vain


_RANKS = {Kind.TUNED: 0, Kind.PLAIN: 1, Kind.PROVISIONAL: 1, Kind.FAILED: 2}


@dataclass(frozen=True)
class Entry:
    folder: Path
    guards: Guards
    interface: Any
    files: dict[str, str]
    created: float

    @property
    def kind(self) -> Kind:
        return Kind(self.folder.suffix)


class DiskCache:
    def __init__(self, folder: Path, *, is_read_only: bool = False) -> None:
        self.folder, self._is_read_only = folder, is_read_only
        self._programs, self._staging = folder / "programs", folder / "staging"

    def has_programs(self, target: str) -> bool:
        manifests = (self._programs / target).glob(f"*/*/{_MANIFEST}")
        return any(file.parent.suffix != Kind.FAILED for file in manifests)

    def entries(self, target: str, key: str) -> list[Entry]:
        """The variants of `key`: winners of trials, then the oldest, so that a choice lasts."""
        found = []
        for folder in (self._programs / target / key).glob("*"):
            if entry := _read(folder):
                found.append(entry)
            else:
                self.discard(folder)
        return sorted(found, key=lambda entry: (_RANKS[entry.kind], entry.created))

    def every_entry(self) -> list[Entry]:
        return list(filter(None, map(_read, self._programs.glob("*/*/*"))))

    def copy_in(self, entry: Entry) -> None:
        """Take an entry of another store, unless it is here already. This is not atomic."""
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
        with contextlib.suppress(OSError):  # a read-only cache keeps no record of use
            if not self._is_read_only:
                os.utime(entry.folder)

    def stage(self) -> Path:
        """A private folder on the same file system."""
        try:
            if self._is_read_only:
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            self._staging.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(dir=self._staging))
            folder.chmod(self._staging.stat().st_mode)
        except OSError as error:
            raise self.unwritable(error) from error
        return folder

    def unwritable(self, error: OSError) -> CacheError:
        return CacheError(
            f"the cache {self.folder} cannot be written ({error.strerror}); {_ELSEWHERE}"
        )

    def noexec(self) -> str:
        """Why no program can be loaded from here, if that is because of a mount."""
        if not is_noexec(folder := loading_folder(self.folder)):
            return ""
        remedy = _ELSEWHERE if folder == self.folder else "set TMPDIR to another folder"
        return f"{folder} is mounted noexec, so no program can load; mount it exec, or {remedy}"

    def unloadable(self, error: RuntimeError) -> str:
        # The loader puts the file's name, which differs for each program, before the cause.
        cause = re.sub(r"^.*?\.so: ", "", summary(error))
        return self.noexec() or (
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
        self, staged: Path, target: str, key: str, guards: Guards, interface: Any, kind: Kind
    ) -> Entry:
        """Return the entry, which may be that of another process that finished first."""
        # What one toolchain has built may not load where another is installed.
        folder = self._programs / target / key / (digest(guards, interface["toolchain"]) + kind)
        return self._place(staged, folder, guards, interface, time.time())

    def supersede(self, entry: Entry, staged: Path, interface: Any) -> Entry:
        """Replace a provisional entry, unless another process has. Return what stands there."""
        folder = entry.folder.with_suffix(Kind.TUNED)
        return self._retiring(
            entry, self._place(staged, folder, entry.guards, interface, entry.created)
        )

    def successor(self, entry: Entry) -> Entry | None:
        """What has superseded a provisional entry."""
        settled = _read(entry.folder.with_suffix(Kind.TUNED))
        return self._retiring(entry, settled) if settled and self.verify(settled) else None

    def _retiring(self, entry: Entry, settled: Entry) -> Entry:
        if "retry" not in settled.interface:  # or a rival was set aside, and gets another trial
            self.discard(entry.folder)
        return settled

    def _place(
        self, staged: Path, folder: Path, guards: Guards, interface: Any, created: float
    ) -> Entry:
        manifest = {"reads": guards.reads, "sizes": guards.sizes, "interface": interface}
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
                raise self.unwritable(error) from error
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
        sizes = [size for _, size, folder in self._listing() if folder.suffix != Kind.FAILED]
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
    """Covers the entry's place too, so that one copied from another key or machine is foreign."""
    return digest(folder.parts[-3:], json.dumps(manifest, sort_keys=True))


def _read(folder: Path) -> Entry | None:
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
    return {
        file.relative_to(folder).as_posix(): hashlib.sha256(file.read_bytes()).hexdigest()
        for file in files
    }
