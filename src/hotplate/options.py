"""The options of `accelerate` and `load`, and the environment variables beside them.

Each option is one field of `Options`. The command line's flags, the server's settings and what a
bundle stores all come from those fields. This module imports no torch, so that `--help` is quick.
"""

# ruff: noqa: RUF009  (`option` returns a `dataclasses.field`)

import dataclasses
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import platformdirs

from hotplate.errors import OptionError, bad_number, closest_name
from hotplate.folders import checked_folder
from hotplate.quantize_options import FORMATS, Quantize
from hotplate.sizes import Share, parse_size

if TYPE_CHECKING:
    import torch

# As people type them, and torch's names.
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
MAX_BUILD_TIMEOUT = 86400
_COMPILE_MODES = ("max", "background")
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}

# Takes a value and the name to call it by in an error. Returns the value to keep.
Parser = Callable[[Any, str], Any]


@dataclass(frozen=True)
class OptionSpec:
    """How one option is checked, and how it appears as a flag and as a server's setting."""

    default: Any
    parse: Parser
    help: str
    # Flags and Ray give text. This converts what it can, and leaves the rest for `parse` to refuse.
    from_text: Callable[[str], Any] = str
    metavar: str | None = None
    choices: Collection[str] | None = None  # of the flag
    off_help: str | None = None  # adds --no-NAME beside a flag that takes a value
    is_local: bool = False  # describes the machine and not the model, so no bundle stores it

    def checked(self, value: Any, name: str) -> Any:
        """Parse a value. None restores the default, except of a switch, where it may mean off."""
        if value is None and not isinstance(self.default, bool):
            return self.default
        return self.parse(value, name)


def option(default: Any, parse: Parser, help: str, **details: Any) -> Any:
    """Declare a field of `Options`. `details` are the other fields of `OptionSpec`."""
    spec = OptionSpec(default, parse, help, **details)
    return dataclasses.field(default=default, metadata={"spec": spec})


def read_word(text: str) -> str:
    return text.strip().lower()


def read_switch(text: str) -> bool | str:
    return _BOOLEANS.get(word := read_word(text), word)


def read_number(text: str) -> float | str:
    try:
        number = float(text)
    except ValueError:
        return text
    return int(number) if number.is_integer() else number


def whole_number(lowest: int) -> Parser:
    def parse(value: Any, name: str) -> int:
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < lowest:
            raise bad_number(name, value, f"a whole number from {lowest} up")
        return int(value)

    return parse


def require_bool(value: object, name: str) -> bool:
    """Refuse all but True and False, since the text "false" would count as true."""
    if not isinstance(value, bool):
        raise OptionError(f"{name}={value!r} is not understood; pass True or False")
    return value


def parse_dtype(value: object, name: str) -> str:
    """Return torch's name for a dtype such as "bf16"."""
    word = read_word(str(value)).removeprefix("torch.")
    if (dtype := DTYPES.get(word, word)) not in DTYPES.values():
        raise OptionError(f"{name}={value!r} is not understood; use {', '.join(DTYPES)}")
    return dtype


def _parse_device(value: Any, name: str) -> Any:
    return value  # checking it takes torch, so `accelerate` does that


def _parse_quantize(value: Any, name: str) -> Quantize | None:
    if isinstance(value, Quantize):
        return value
    return None if read_word(str(value)) in ("false", "none") else Quantize(value)


def _parse_compile(value: Any, name: str) -> Any:
    if not isinstance(value, bool) and not (isinstance(value, str) and value in _COMPILE_MODES):
        raise OptionError(
            f'{name}={value!r} is not understood; pass True or False, or "max" or "background"'
        )
    if value == "background" and os.name != "posix":
        raise OptionError(f'{name}="background" needs Linux or macOS; pass True')
    return value


@dataclass(frozen=True)
class Options:
    """The checked options of one pipeline or model."""

    device: "str | int | torch.device | None" = option(
        None,
        _parse_device,
        "such as cpu, cuda or cuda:1 (default: the best present)",
        is_local=True,
    )
    memory: int | Share | None = option(
        None,
        parse_size,
        "budget for the device, such as 8GiB or 50% (default: what is free)",
        metavar="SIZE",
        is_local=True,
    )
    quantize: Quantize | None = option(
        None,
        _parse_quantize,
        "quantize the layers whose measured error is small",
        from_text=read_word,
        choices=FORMATS,
    )
    cache_dir: Path | None = option(
        None,
        checked_folder,
        "for programs and calibrations (default: $HOTPLATE_CACHE, else your cache folder)",
        metavar="FOLDER",
        is_local=True,
    )
    compile: bool | Literal["max", "background"] = option(
        True,
        _parse_compile,
        "max: also build and autotune the GPU rewrites, whose winners later runs use without this "
        "flag; background: draw at once, eagerly, while missing programs build",
        from_text=read_switch,
        choices=_COMPILE_MODES,
        off_help="run without a compiler",
    )
    cache_interval: int = option(
        1,
        whole_number(1),
        "run the whole denoiser only every N steps (default: 1, always)",
        from_text=read_number,
        metavar="N",
    )
    cache_layer_id: int = option(
        0,
        whole_number(0),
        "the UNet's deepest down block that runs in the cached steps (default: 0)",
        from_text=read_number,
        metavar="N",
    )
    cache_block_id: int = option(
        0,
        whole_number(0),
        "the deepest layer of that block that runs (default: 0)",
        from_text=read_number,
        metavar="N",
    )

    def updated(self, **given: Any) -> "Options":
        """Return these options with `given` checked and applied."""
        for name in given.keys() - OPTIONS.keys():
            close = closest_name(name, OPTIONS)
            hint = f"did you mean {close!r}? The" if close else "the"
            raise OptionError(f"unknown option {name!r}; {hint} options are {', '.join(OPTIONS)}")
        checked = {name: OPTIONS[name].checked(value, name) for name, value in given.items()}
        return dataclasses.replace(self, **checked)

    def cache_folder(self) -> Path:
        """Return the folder of the program cache: the option, the variable, or the user's."""
        if self.cache_dir is not None:
            return self.cache_dir
        if configured := os.environ.get("HOTPLATE_CACHE", "").strip():
            return checked_folder(configured, "HOTPLATE_CACHE")
        return platformdirs.user_cache_path("hotplate")


OPTIONS: dict[str, OptionSpec] = {
    field.name: field.metadata["spec"] for field in dataclasses.fields(Options)
}
SAVED_OPTIONS = tuple(name for name, spec in OPTIONS.items() if not spec.is_local)


def records_folder(cache: Path) -> Path:
    """Return the folder for stored checks and estimates.

    That is the cache, unless a bundle serves as the cache, since a bundle must stay unchanged.
    """

    def is_bundle(folder: Path) -> bool:
        return os.access(folder / "manifest.json", os.F_OK)

    folder = Options().cache_folder() if is_bundle(cache) else cache
    return platformdirs.user_cache_path("hotplate") if is_bundle(folder) else folder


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
    if not configured.isdecimal() or not 0 < int(configured) <= MAX_BUILD_TIMEOUT:
        raise OptionError(
            f"HOTPLATE_BUILD_TIMEOUT={configured!r} is not understood; give whole seconds, "
            f"from 1 to {MAX_BUILD_TIMEOUT}"
        )
    return int(configured)
