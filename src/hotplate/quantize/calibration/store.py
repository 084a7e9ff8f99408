"""Reads and writes calibration files: one model's measurements and choices, as JSON."""

import contextlib
import json
import os
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hotplate.digests import digest
from hotplate.errors import CacheError, HotplateWarning
from hotplate.folders import write_text
from hotplate.quantize.calibration.measure import Measurement

FORMAT_VERSION = 1
_NEIGHBOURS = 32


@dataclass
class Record:
    """The contents of one calibration file."""

    measured: dict[str, Measurement] = field(default_factory=dict)
    # By the settings: the layers that were chosen, and the model's error with them.
    choices: dict[str, tuple[frozenset[str], float]] = field(default_factory=dict)
    ranges: dict[str, float] = field(default_factory=dict)  # the usual maximum of an input row


def read(file: Path) -> Record:
    """Read `file`. One that is missing, damaged or another model's is empty, and is made again."""
    is_there = os.path.lexists(file)  # asked first, since another process may be about to write it
    record = _parse(file)
    if record is None and is_there:
        warnings.warn(
            f"the calibration {file} is unreadable, edited or renamed, and will be made again; "
            "to choose layers yourself, use include and exclude",
            HotplateWarning,
            stacklevel=1,
        )
    return record or Record()


def _parse(file: Path) -> Record | None:
    with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
        content = dict(json.loads(file.read_bytes()))
        is_whole = content.pop("checksum", None) == _checksum(file, content)
        if is_whole and content.get("version") == FORMAT_VERSION:
            return Record(
                {name: Measurement(**fields) for name, fields in content["layers"].items()},
                {
                    key: (frozenset(c["layers"]), c["error"])
                    for key, c in content["choices"].items()
                },
                dict(content.get("ranges", {})),
            )
    return None


def neighbours(file: Path) -> list[Record]:
    """Read the latest few other calibrations in `file`'s folder."""
    others = [other for other in file.parent.glob("*.json") if other != file]
    with contextlib.suppress(OSError):  # someone is clearing the folder
        others.sort(key=lambda other: other.stat().st_mtime, reverse=True)
        return [_parse(other) or Record() for other in others[:_NEIGHBOURS]]
    return []


def update(file: Path, record: Record) -> Record:
    """Add `record` to `file`, and return what the file then holds.

    If another process has finished first, its results stand, so that both give the same image.
    """
    stored = read(file)
    if not stored.measured:
        stored.measured, stored.ranges = record.measured, record.ranges
    stored.choices = record.choices | stored.choices
    with writing(file):
        _write(file, stored)
    return stored


def require_writable(file: Path) -> None:
    """Raise now if `file` could not be written, and not after minutes of calibrating."""
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=file.parent).close()


@contextlib.contextmanager
def writing(file: Path) -> Iterator[None]:
    """Turn a failure to write `file` into a `CacheError` that names the remedy."""
    try:
        yield
    except OSError as error:
        raise CacheError(
            f"the calibration cannot be written to {file.parent} ({error.strerror}); choose "
            "another folder with cache_dir"
        ) from error


def _write(file: Path, record: Record) -> None:
    content = {
        "version": FORMAT_VERSION,
        "layers": {name: vars(each) for name, each in record.measured.items()},
        "choices": {
            key: {"layers": sorted(c[0]), "error": c[1]} for key, c in record.choices.items()
        },
        "ranges": record.ranges,
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    write_text(file, json.dumps({"checksum": _checksum(file, content), **content}, indent=1))


def _checksum(file: Path, content: object) -> str:
    return digest(file.name, json.dumps(content, sort_keys=True))
