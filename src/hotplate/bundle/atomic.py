"""Replacing a folder atomically, so that a kill or a full disk leaves the old bundle whole."""

import contextlib
import ctypes
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from hotplate.bundle import manifest
from hotplate.errors import BundleError
from hotplate.folders import DRAFT_PREFIX, checked_folder, draft_of

_LOCK = ".saving"
_CURRENT_FOLDER, _EXCHANGE = -100, 2  # AT_FDCWD and RENAME_EXCHANGE
_CANNOT_EXCHANGE = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)


def destination(given: object, name: str) -> Path:
    """Return the folder that `given` resolves to, or raise if a bundle may not replace it.

    `name` is what error messages call the argument.
    """
    folder = checked_folder(given, name).resolve()
    if os.path.ismount(folder) or folder == Path.cwd():
        what = "the current folder" if folder == Path.cwd() else "a mount point"
        raise BundleError(
            f"{folder} is {what}, which cannot be replaced in one step; "
            f"give a folder inside it, such as {folder / 'bundle'}"
        )
    with _writing(folder):
        _listed_files(folder)
        with scratch(folder):
            return folder


@contextlib.contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """Yield a temporary path on the disk of `folder`, without creating any of its parents."""
    nearest = next(path for path in (folder, *folder.parents) if path.parent.exists())
    with _writing(folder), draft_of(nearest) as draft:
        yield draft


def previous(folder: Path) -> Path:
    """Return where the old bundle is moved on a file system that cannot exchange two folders."""
    return folder.with_name(f".{folder.name}.previous")


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `folder` if nothing is raised."""
    with _writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        _tidy(folder)
        with draft_of(folder) as draft, filelock.FileLock(draft.parent / _LOCK):
            draft.mkdir()
            yield draft
            _carry_over(folder, draft)
            for path in (*draft.rglob("*"), draft):
                if not path.is_symlink() and (path.is_file() or path.is_dir()):
                    _flush(path)
            _swap(draft, folder)
            _flush(folder.parent)


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    """Turn an `OSError` into a `BundleError` with a remedy."""
    try:
        yield
    except OSError as error:
        is_barred = isinstance(error, PermissionError) or error.errno == errno.EROFS
        remedy = "make it and its parent writable" if is_barred else "free some space beside it"
        raise BundleError(
            f"the bundle {folder} cannot be written ({error.strerror or error}); "
            f"{remedy}, or give another folder"
        ) from error


def _listed_files(folder: Path) -> set[str]:
    """Return the old bundle's files. Raise for a folder that is neither empty nor a bundle."""
    if not folder.exists() or not any(folder.iterdir()):
        return set()
    try:
        return {manifest.NAME, *manifest.parse(folder)["files"]}
    except (BundleError, KeyError, TypeError) as error:
        raise BundleError(
            f"{folder} is not a bundle, and saving would replace what it holds; "
            "give a new or empty folder"
        ) from error


def _carry_over(folder: Path, draft: Path) -> None:
    """Copy into `draft` what users have put beside a bundle's files, such as a README."""
    listed = _listed_files(folder)
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        is_folder = path.is_dir() and not path.is_symlink()
        if name in listed or manifest.is_program(f"{name}/"):
            continue
        if is_folder:
            if not any(each.startswith(f"{name}/") for each in listed):
                (draft / name).mkdir(parents=True, exist_ok=True)
        elif os.path.lexists(draft / name):
            raise BundleError(f"{path} is not part of the bundle, and would be replaced; move it")
        else:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, draft / name, follow_symlinks=False)
    if folder.exists():
        shutil.copymode(folder, draft)


def _tidy(folder: Path) -> None:
    """Undo what a killed save left behind. Its draft can be as large as the model."""
    if previous(folder).exists() and not folder.exists():
        previous(folder).rename(folder)
    for lock in folder.parent.glob(f"{DRAFT_PREFIX}*/{_LOCK}"):
        if (lock.parent / folder.name).exists():  # so its lock was taken once
            with contextlib.suppress(OSError), filelock.FileLock(lock, timeout=0):
                shutil.rmtree(lock.parent)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)


def _swap(draft: Path, folder: Path) -> None:
    """Move `draft` to `folder`, and the old bundle, if there is one, to `draft`."""
    try:
        draft.rename(folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        if not _exchange(draft, folder):
            _swap_by_renaming(draft, folder)


def _exchange(first: Path, second: Path) -> bool:
    """Exchange two folders atomically. Return False if the system cannot."""
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 is None:
        return False
    if renameat2(_CURRENT_FOLDER, bytes(first), _CURRENT_FOLDER, bytes(second), _EXCHANGE) == 0:
        return True
    if (code := ctypes.get_errno()) in _CANNOT_EXCHANGE:
        return False
    raise OSError(code, os.strerror(code))


def _swap_by_renaming(draft: Path, folder: Path) -> None:
    aside = previous(folder)
    if aside.exists() and _listed_files(aside):
        shutil.rmtree(aside)
    folder.rename(aside)
    try:
        draft.rename(folder)
    except BaseException:
        if not folder.exists():
            aside.rename(folder)
        raise
    aside.rename(draft)
