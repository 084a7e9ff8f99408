"""Folders as people type them, and files that appear in one step."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hotplate.errors import OptionError

DRAFT_PREFIX = ".hotplate-"


def checked_folder(value: object, name: str) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise OptionError(f"{name}={value!r} is not a path; give a folder")
    try:
        folder = Path(value).expanduser().absolute()
        is_file = folder.exists() and not folder.is_dir()
    except PermissionError:  # it may never be needed, and writing there says what is wrong
        return folder
    except (OSError, RuntimeError) as error:  # the second for an unknown ~user
        raise OptionError(f"{name} {value} cannot be reached ({error}); check the path") from error
    if is_file:
        raise OptionError(f"{name}={str(folder)!r} is a file; give a folder")
    return folder


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A path of the same name on the same file system, which is deleted unless it is moved."""
    parent = path.resolve().parent
    with tempfile.TemporaryDirectory(
        prefix=DRAFT_PREFIX, dir=parent, ignore_cleanup_errors=True
    ) as folder:
        yield Path(folder) / path.name


def write_text(path: Path, text: str) -> None:
    """Other processes see the old file or the new one, never a part."""
    with draft_of(path) as draft:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path.resolve())
