"""Reading the paths that users type, and replacing files atomically."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from hotplate import forks
from hotplate.errors import OptionError, summary

DRAFT_PREFIX = ".hotplate-"


def typed_path(value: object, name: str, kind: str) -> Path:
    """Return a user's path with `~` expanded. An error asks for `kind`, such as "a folder"."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip():
        raise OptionError(f"{name}={value!r} is not a path; give {kind}")
    try:
        path = Path(text).expanduser()
        # Blanks around a path come from pasting, or from a script with Windows line endings.
        if isinstance(value, str) and not os.path.lexists(path):
            path = Path(text.strip()).expanduser()
        # It may be new or never needed, and using it says what is wrong.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            path.stat()
    except (OSError, ValueError, RuntimeError) as error:  # the last for an unknown ~user
        cause = getattr(error, "strerror", None) or summary(error)
        raise OptionError(f"{name} {text} cannot be reached ({cause}); check the path") from error
    return path


def checked_folder(value: object, name: str) -> Path:
    """Return the absolute path of a folder, which need not exist yet."""
    folder = typed_path(value, name, "a folder").absolute()
    with contextlib.suppress(PermissionError):
        if folder.exists() and not folder.is_dir():
            raise OptionError(f"{name}={str(folder)!r} is a file; give a folder")
    return folder


def is_noexec(folder: Path) -> bool:
    """Whether `folder` lies on a mount from which native code cannot be loaded."""
    return hasattr(os, "ST_NOEXEC") and bool(os.statvfs(folder).f_flag & os.ST_NOEXEC)


@contextlib.contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Yield a temporary path of this name on this file system. It is deleted unless moved."""
    parent = path.resolve().parent
    with forks.TemporaryFolder(DRAFT_PREFIX, parent) as folder:
        yield Path(folder) / path.name


@contextlib.contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to. Other processes see the old file or the new one, never a part."""
    with draft_of(path) as draft:
        yield draft
        draft.replace(path.resolve())


def write_text(path: Path, text: str) -> None:
    with replacing_file(path) as draft:
        draft.write_text(text, encoding="utf-8")
