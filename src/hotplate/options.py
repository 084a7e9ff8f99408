"""The options of `accelerate`, shared by Python and the command line. Imports no torch."""

import dataclasses
import difflib
import os
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import platformdirs

from hotplate.errors import OptionError, bad_number
from hotplate.folders import checked_folder
from hotplate.quantize_options import Quantize
from hotplate.sizes import Share, parse_size

if TYPE_CHECKING:
    import torch

# As people type them, and torch's names.
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
# Each with its lowest value, which is its default too.
_WHOLE_NUMBERS = {"cache_interval": 1, "cache_layer_id": 0, "cache_block_id": 0}


@dataclass(frozen=True)
class Options:
    """Checked options. `None` stands for the default."""

    device: "str | int | torch.device | None" = None
    memory: int | Share | None = None
    quantize: Quantize | None = None
    cache_dir: Path | None = None
    compile: bool | Literal["max"] = True
    cache_interval: int = 1
    cache_layer_id: int = 0
    cache_block_id: int = 0

    def updated(self, **given: Any) -> "Options":
        """Return these options with `given` checked and applied."""
        known = [field.name for field in dataclasses.fields(self)]
        for name in given.keys() - known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]!r}? The" if close else "the"
            raise OptionError(f"unknown option {name!r}; {hint} options are {', '.join(known)}")
        if given.get("memory") is not None:
            given["memory"] = parse_size(given["memory"], "memory")
        if not isinstance(given.get("quantize"), Quantize | None):
            is_off = str(given["quantize"]).strip().lower() in ("false", "none")
            given["quantize"] = None if is_off else Quantize(given["quantize"])
        if given.get("cache_dir") is not None:
            given["cache_dir"] = checked_folder(given["cache_dir"], "cache_dir")
        mode = given.get("compile", True)
        if not isinstance(mode, bool) and not (isinstance(mode, str) and mode == "max"):
            raise OptionError(f'compile={mode!r} is not understood; pass True or False, or "max"')
        for name, lowest in _WHOLE_NUMBERS.items():
            if name in given:
                given[name] = _whole_number(given[name], name, lowest)
        return dataclasses.replace(self, **given)

    def cache_folder(self) -> Path:
        if self.cache_dir is not None:
            return self.cache_dir
        if configured := os.environ.get("HOTPLATE_CACHE", "").strip():
            return checked_folder(configured, "HOTPLATE_CACHE")
        return platformdirs.user_cache_path("hotplate")


def records_folder(cache: Path) -> Path:
    """Where checks and estimates go. A bundle that serves as the cache must stay as it is."""

    def is_bundle(folder: Path) -> bool:
        return os.access(folder / "manifest.json", os.F_OK)

    folder = Options().cache_folder() if is_bundle(cache) else cache
    return platformdirs.user_cache_path("hotplate") if is_bundle(folder) else folder


def require_bool(value: object, name: str) -> None:
    """The text "false" would count as true."""
    if not isinstance(value, bool):
        raise OptionError(f"{name}={value!r} is not understood; pass True or False")


def _whole_number(value: Any, name: str, lowest: int) -> int:
    if value is None:
        return lowest
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < lowest:
        raise bad_number(name, value, f"a whole number from {lowest} up")
    return int(value)


def cache_limit() -> int:
    """The size past which the cache drops its least recently used programs."""
    configured = os.environ.get("HOTPLATE_CACHE_LIMIT", "").strip()
    limit = parse_size(configured or "10GiB", "HOTPLATE_CACHE_LIMIT")
    if isinstance(limit, Share):
        raise OptionError('HOTPLATE_CACHE_LIMIT cannot be a share; give a size such as "10GiB"')
    return limit


def build_timeout() -> float:
    """The seconds after which the build of one program is stopped."""
    configured = os.environ.get("HOTPLATE_BUILD_TIMEOUT", "").strip() or "900"
    if not configured.isdecimal() or not 0 < int(configured) <= 86400:
        raise OptionError(
            f"HOTPLATE_BUILD_TIMEOUT={configured!r} is not understood; give whole seconds, "
            "from 1 to 86400"
        )
    return int(configured)
