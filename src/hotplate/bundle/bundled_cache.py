"""A bundle's programs, as a read-only disk cache."""

import contextlib
from pathlib import Path

from hotplate import forks
from hotplate.bundle import signatures
from hotplate.bundle.files import Files
from hotplate.folders import is_noexec
from hotplate.programs.disk_cache import DiskCache, Entry

# Checkpoints of one architecture bring the same programs, and the process loads them once.
_caches: dict[str, DiskCache] = {}


def bundled_cache_of(files: Files, programs: dict[str, bytes], cache: Path) -> DiskCache:
    """Return a cache that serves `programs`, which the caller must have found trusted.

    They are copied to the temporary folder, or else into `cache`, or else left in the bundle.
    """
    key = signatures.fingerprint(programs.items())
    if key not in _caches or not _caches[key].every_entry():
        copies = (_private_copy(programs, parent) for parent in (None, cache))
        if (copy := next(filter(None, copies), None)) is None:
            return _InPlace(files.checked_folder("programs").parent, programs)
        _caches[key] = copy
    return _caches[key]


def _private_copy(programs: dict[str, bytes], parent: Path | None) -> DiskCache | None:
    """Write the programs to a new folder in `parent`, or return None if they cannot run there.

    Programs load on their first call and stay mapped, while the bundle may be overwritten.
    """
    with contextlib.suppress(OSError):  # a container may have nowhere to write
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        copy = _PrivateCopy(parent)
        folder = copy.folder
        if is_noexec(folder):
            return None
        for name, data in programs.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return copy
    return None


class _PrivateCopy(DiskCache):
    """A cache in a temporary folder, which lives as long as this object."""

    def __init__(self, parent: Path | None) -> None:
        self._temporary = forks.TemporaryFolder("hotplate-programs-", parent)
        super().__init__(Path(self._temporary.name), is_read_only=True)


class _InPlace(DiskCache):
    """A cache in the bundle's own folder, which distrusts programs that are put there later."""

    def __init__(self, folder: Path, programs: dict[str, bytes]) -> None:
        super().__init__(folder, is_read_only=True)
        self._trusted = [entry for entry in self.every_entry() if self._is_among(entry, programs)]

    def _is_among(self, entry: Entry, programs: dict[str, bytes]) -> bool:
        """Compare an entry's manifest, which has the SHA-256 of its other files."""
        file = entry.folder / "manifest.json"
        return programs.get(file.relative_to(self.folder).as_posix()) == file.read_bytes()

    def verify(self, entry: Entry) -> bool:
        return entry in self._trusted and super().verify(entry)
