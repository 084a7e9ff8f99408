"""Folders, as people type them."""

import os
from pathlib import Path

from hotplate.errors import OptionError


def checked_folder(value: object, name: str) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise OptionError(f"{name}={value!r} is not a path; give a folder")
    folder = Path(value).expanduser().absolute()
    if folder.exists() and not folder.is_dir():
        raise OptionError(f"{name}={str(folder)!r} is a file; give a folder")
    return folder
