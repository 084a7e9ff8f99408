"""The options of `accelerate`, shared by Python and the command line. Imports no torch."""

import dataclasses
import difflib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from hotplate.errors import OptionError
from hotplate.folders import checked_folder
from hotplate.quantize_options import Quantize
from hotplate.sizes import Share, parse_size

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Options:
    """Checked options. `None` stands for the default."""

    device: "str | int | torch.device | None" = None
    memory: int | Share | None = None
    quantize: Quantize | None = None
    cache_dir: Path | None = None
    compile: bool = True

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
            is_off = str(given["quantize"]).lower() in ("false", "none")
            given["quantize"] = None if is_off else Quantize(given["quantize"])
        if given.get("cache_dir") is not None:
            given["cache_dir"] = checked_folder(given["cache_dir"], "cache_dir")
        if not isinstance(given.get("compile", True), bool):
            raise OptionError(f"compile={given['compile']!r} is not understood; pass True or False")
        return dataclasses.replace(self, **given)

    def cache_folder(self) -> Path:
        if self.cache_dir is not None:
            return self.cache_dir
        if configured := os.environ.get("HOTPLATE_CACHE"):
            return checked_folder(configured, "HOTPLATE_CACHE")
        return platformdirs.user_cache_path("hotplate")


def cache_limit() -> int:
    """The size past which the cache drops its least recently used programs."""
    limit = parse_size(os.environ.get("HOTPLATE_CACHE_LIMIT") or "10GiB", "HOTPLATE_CACHE_LIMIT")
    if isinstance(limit, Share):
        raise OptionError('HOTPLATE_CACHE_LIMIT cannot be a share; give a size such as "10GiB"')
    return limit
