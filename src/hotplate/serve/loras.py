"""The LoRAs that requests may name, and those that a checkpoint has loaded."""

import contextlib
import itertools
import re
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotplate.errors import LoraError
from hotplate.loading import OwnLoras
from hotplate.serve.errors import ApiError, quoted, suggestion

_SUFFIX = ".safetensors"


@dataclass(frozen=True)
class LoraFile:
    name: str
    path: Path
    version: tuple[int, ...]  # a file that is replaced is another LoRA


Loras = tuple[tuple[LoraFile, float], ...]


class LoraFolder:
    """A request's name is only ever looked up in the listing, and never joined to a path."""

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

    def find(self, name: str) -> LoraFile:
        if name in self._paths or name in self.names():
            with contextlib.suppress(OSError, KeyError):  # deleted since the listing
                path = self._paths[name]
                status = path.stat()
                # Archives and `cp -p` keep a file's date, and LoRAs of one rank have one size.
                version = (status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size)
                return LoraFile(name, path, version)
        others = [other for other in self._paths if other != name]
        advice = suggestion(name.removesuffix(_SUFFIX), others, "/v1/loras lists those that are")
        raise ApiError(404, f"{quoted(name)} is not served; {advice}", "lora", "lora_not_found")


def _lora_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Unlike `rglob`, this follows links, which is how collections are shared between programs."""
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


class Adapters:
    """Keeps the most recently used LoRAs loaded in one pipeline. For the device's thread alone."""

    def __init__(self, pipe: Any, capacity: int) -> None:
        self._pipe, self._capacity = pipe, capacity
        self._loaded: OrderedDict[LoraFile, str] = OrderedDict()
        self._active: Loras | None = ()
        self._numbers = itertools.count()
        self._own = OwnLoras(pipe)

    def __len__(self) -> int:
        return len(self._loaded)

    def activate(self, loras: Loras) -> None:
        if loras == self._active:
            return
        self._active = None  # unknown, should any of this fail
        files = [file for file, _ in loras]
        for file in filter(self._loaded.__contains__, files):
            self._loaded.move_to_end(file)
        for file in files:
            if file not in self._loaded:
                self._load(file)
        if loras:
            self._pipe.enable_lora()
            self._pipe.set_adapters([self._loaded[f] for f in files], [s for _, s in loras])
        elif self._loaded:
            self._pipe.disable_lora()
        self._own.restore()
        self._active = loras

    def _load(self, file: LoraFile) -> None:
        if _rewrites_model(self._pipe, file):
            message = (
                f"{quoted(file.name)} is a control LoRA, which would change the model for every "
                "request; use it from Python, with FluxControlPipeline"
            )
            raise ApiError(400, message, "lora", "invalid_lora")
        if len(self._loaded) >= self._capacity:
            self._pipe.delete_adapters(self._loaded.popitem(last=False)[1])
        adapter = f"served_{next(self._numbers)}"  # peft refuses names with dots
        try:
            self._pipe.load_lora_weights(
                str(file.path.parent), weight_name=file.path.name, adapter_name=adapter
            )
        except LoraError as error:
            cause = str(error).replace(str(file.path.parent), "lora_dir")
            raise ApiError(400, cause, "lora", "invalid_lora") from error
        self._loaded[file] = adapter


def _rewrites_model(pipe: Any, file: LoraFile) -> bool:
    """FLUX's loader overwrites norms and widens the input layer, and no switch turns that off."""
    norms = getattr(pipe, "_control_lora_supported_norm_keys", None)
    if norms is None:
        return False
    try:
        tensors = pipe.lora_state_dict(str(file.path.parent), weight_name=file.path.name)
    except Exception:  # loading it will say what is wrong
        return False
    layer = pipe.transformer.x_embedder
    down, up = (tensors.get(f"transformer.x_embedder.lora_{factor}.weight") for factor in "AB")
    return (
        any(norm in key for key in tensors for norm in norms)
        or (down is not None and down.shape[1:] > (layer.in_features,))
        or (up is not None and up.shape[:1] > (layer.out_features,))
    )
