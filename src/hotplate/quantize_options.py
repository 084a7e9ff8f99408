"""`hotplate.Quantize`, and the registry of weight formats. Imports no torch."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from hotplate.errors import OptionError, bad_number
from hotplate.folders import checked_folder

# Each name with its `Format` class, which is imported when it is first used. Fastest first.
FORMATS = {
    "fp8": "hotplate.quantize.formats.fp8:Fp8",
    "int8": "hotplate.quantize.formats.int8:Int8",
    "int4": "hotplate.quantize.formats.int4:Int4",
}
DEFAULT_FORMAT = "int8"
DEFAULT_LEVEL, HIGHEST_LEVEL = 3, 7


@dataclass(frozen=True)
class Quantize:
    """Which layers to quantize, and to what. docs/quantization.md explains each field."""

    format: str = DEFAULT_FORMAT
    quality_level: int | None = None
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    prompts: Sequence[str] = ()
    conv_mae_threshold: float | None = None
    linear_mae_threshold: float | None = None
    conv_compute_density_threshold: float = 0
    linear_compute_density_threshold: float = 0
    cache_dir: str | os.PathLike[str] | None = None
    plot_calibrate_info: bool = False

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {"format": str(self.format).strip().lower()}
        if checked["format"] not in FORMATS:
            raise OptionError(
                f"{self.format!r} is not a format to quantize to; use {', '.join(FORMATS)}"
            )
        level = self.quality_level
        if level is not None and (
            isinstance(level, bool)
            or not isinstance(level, Integral)
            or not 0 <= int(level) <= HIGHEST_LEVEL
        ):
            wanted = (
                f"a whole number from 0, which quantizes everything, to {HIGHEST_LEVEL}, "
                "the most careful"
            )
            raise bad_number("quality_level", level, wanted)
        checked["quality_level"] = None if level is None else int(level)
        for kind in ("conv", "linear"):
            self._check_number(f"{kind}_mae_threshold", 1, "from 0 to 1, such as 0.006")
            self._check_number(f"{kind}_compute_density_threshold", math.inf, "of 0 or more")
        for name in ("include", "exclude", "prompts"):
            value = getattr(self, name)
            value = [value] if isinstance(value, str) else () if value is None else value
            if not isinstance(value, Sequence) or not all(isinstance(v, str) for v in value):
                raise OptionError(f"{name}={value!r} is not understood; give a list of strings")
            checked[name] = tuple(value)
        if self.cache_dir is not None:
            checked["cache_dir"] = checked_folder(self.cache_dir, "cache_dir")
        if not isinstance(self.plot_calibrate_info, bool):
            raise OptionError("plot_calibrate_info takes True or False; it plots into cache_dir")
        vars(self).update(checked)

    def _check_number(self, name: str, highest: float, advice: str) -> None:
        value = getattr(self, name)
        if value is None:
            vars(self)[name] = None if name.endswith("mae_threshold") else 0
            return
        if (
            isinstance(value, bool)
            or not isinstance(value, Real)
            or not 0 <= float(value) <= highest
        ):
            raise bad_number(name, value, f"a number {advice}")
        vars(self)[name] = float(value)

    @property
    def level(self) -> int:
        """The quality level in force. It defaults to 0 if an MAE threshold is given."""
        if self.quality_level is not None:
            return self.quality_level
        has_threshold = (self.conv_mae_threshold, self.linear_mae_threshold) != (None, None)
        return 0 if has_threshold else DEFAULT_LEVEL

    def thresholds(self, kind: str) -> tuple[float | None, float]:
        """The highest MAE and the lowest density for a "conv" or a "linear"."""
        highest_mae = getattr(self, f"{kind}_mae_threshold")
        return highest_mae, getattr(self, f"{kind}_compute_density_threshold")

    def covers(self, component: str, layer: str) -> bool:
        """Whether a layer may be quantized. `component` is its model's name, or "" if alone."""
        is_denoiser = component == "" or component.startswith(("unet", "transformer"))
        included = (
            any(matches(p, component, layer) for p in self.include) if self.include else is_denoiser
        )
        return included and not any(matches(p, component, layer) for p in self.exclude)

    def folder(self, cache: Path) -> Path:
        return Path(self.cache_dir) if self.cache_dir else cache / "calibration"


def matches(pattern: str, component: str, layer: str) -> bool:
    """Whether `pattern`, with shell wildcards, matches whole dotted parts of a layer's name."""
    return fnmatchcase(f".{component}.{layer}.", f"*.{pattern.strip().strip('.')}.*")
