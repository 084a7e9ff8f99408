"""The LoRAs that requests may name."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from hotplate.serve.errors import ApiError, quoted, suggestion

_SUFFIX = ".safetensors"


@dataclass(frozen=True)
class ServedLora:
    """One version of a LoRA's file."""

    name: str
    path: Path
    version: tuple[int, ...]  # a file that is replaced is another LoRA


Loras = tuple[tuple[ServedLora, float], ...]  # with their scales


class LoraFolder:
    """Finds LoRAs by name. A client's name is looked up in the listing, never joined to a path."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._paths: dict[str, Path] = {}

    def names(self) -> list[str]:
        """List the folder afresh."""
        if self._folder is not None:
            self._paths = {
                path.relative_to(self._folder).with_suffix("").as_posix(): path
                for path in _lora_files(self._folder)
            }
        return sorted(self._paths)

    def find(self, name: str) -> ServedLora:
        if name in self._paths or name in self.names():
            with contextlib.suppress(OSError, KeyError):  # deleted since the listing
                path = self._paths[name]
                status = path.stat()
                # Archives and `cp -p` keep a file's date, and LoRAs of one rank have one size.
                version = (status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size)
                return ServedLora(name, path, version)
        others = [other for other in self._paths if other != name]
        advice = suggestion(name.removesuffix(_SUFFIX), others, "/v1/loras lists those that are")
        raise ApiError(404, f"{quoted(name)} is not served; {advice}", "lora", "lora_not_found")


def _lora_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the LoRAs under `folder`. Unlike `rglob` it follows links, as shared folders need."""
    real = folder.resolve()
    if real in above:
        return
    try:
        paths = list(folder.iterdir())
    except OSError:  # removed meanwhile, or not ours to read
        return
    for path in paths:
        # A name that is not UTF-8 has surrogates in it, which JSON cannot carry.
        if path.name.startswith(".") or re.search("[\ud800-\udfff]", path.name):
            continue
        with contextlib.suppress(OSError):
            if path.is_dir():
                yield from _lora_files(path, (*above, real))
            elif path.suffix == _SUFFIX and path.is_file():
                yield path
