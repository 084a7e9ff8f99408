"""A bundle's programs, as a store that nothing writes to."""

import contextlib
from pathlib import Path

from hotplate import forks
from hotplate.bundle import signatures
from hotplate.bundle.files import Files
from hotplate.folders import is_noexec
from hotplate.programs.disk_cache import DiskCache, Entry

# Checkpoints of one architecture bring the same programs, and the process loads them once.
_shelves: dict[str, DiskCache] = {}


def bundled_cache_of(files: Files, programs: dict[str, bytes], cache: Path) -> DiskCache:
    """Call only for programs that are trusted."""
    key = signatures.fingerprint(programs.items())
    if key not in _shelves or not _shelves[key].every_entry():
        copies = (_private_copy(programs, parent) for parent in (None, cache))
        if (copy := next(filter(None, copies), None)) is None:
            return _InPlace(files.checked_folder("programs").parent, programs)
        _shelves[key] = copy
    return _shelves[key]


def _private_copy(programs: dict[str, bytes], parent: Path | None) -> DiskCache | None:
    """Programs load on their first call and stay mapped, while the bundle may be overwritten."""
    with contextlib.suppress(OSError):  # a container may have nowhere to write
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        store = _Private(parent)
        folder = store.folder
        if is_noexec(folder):
            return None
        for name, data in programs.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        return store
    return None


class _Private(DiskCache):
    def __init__(self, parent: Path | None) -> None:
        self._temporary = forks.TemporaryFolder("hotplate-programs-", parent)
        super().__init__(Path(self._temporary.name), is_read_only=True)


class _InPlace(DiskCache):
    """Programs that stay in the bundle's folder. Any that are put there later are not trusted."""

    def __init__(self, folder: Path, programs: dict[str, bytes]) -> None:
        super().__init__(folder, is_read_only=True)
        self._trusted = [entry for entry in self.every_entry() if self._is_among(entry, programs)]

    def _is_among(self, entry: Entry, programs: dict[str, bytes]) -> bool:
        """An entry's manifest has the SHA-256 of its other files."""
        file = entry.folder / "manifest.json"
        return programs.get(file.relative_to(self.folder).as_posix()) == file.read_bytes()

    def verify(self, entry: Entry) -> bool:
        return entry in self._trusted and super().verify(entry)
