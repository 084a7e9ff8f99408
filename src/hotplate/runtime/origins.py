"""Where a model's weights came from: a bundle, or mapped checkpoint files.

A forward checks those files before it reads them, and a bundle's checksums before it returns.
"""

import dataclasses
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from hotplate.programs.disk_cache import DiskCache
from hotplate.quantize_options import Quantize
from hotplate.reports import Calibration
from hotplate.weights.leases import MappedFile


@dataclass(frozen=True)
class Origin:
    """What a bundle holds for one model, besides its weights."""

    bundled_cache: DiskCache | None
    verify: Callable[[], None]  # waits for the checksums of the model's weights
    settings: Quantize | None
    calibration: Calibration | None
    notes: list[str]  # about its programs


_origins: weakref.WeakKeyDictionary[nn.Module, Origin] = weakref.WeakKeyDictionary()
_files: weakref.WeakKeyDictionary[nn.Module, set[MappedFile]] = weakref.WeakKeyDictionary()


def origin_of(model: nn.Module) -> Origin | None:
    return _origins.get(model)


def set_origin(model: nn.Module, origin: Origin) -> None:
    """Call before `model` is accelerated."""
    _origins[model] = origin


def depend_on(model: nn.Module, files: set[MappedFile]) -> None:
    """Have `check` raise if one of `files` is overwritten before its weights could be copied."""
    _files[model] = {
        file for file in files.union(_files.get(model, ())) if not file.is_safe_for_good
    }


def check(model: nn.Module) -> None:
    """Raise if a file behind `model` has changed. Reading a truncated mapping kills the process."""
    if files := _files.get(model):
        for file in files:
            file.check()
        depend_on(model, set())


def verify(model: nn.Module) -> None:
    """Wait for a bundle's checksums. Call before anything made from its weights is handed out.

    Asking only then lets the first blocks run while the later ones are still being read.
    """
    check(model)
    if origin := _origins.get(model):
        origin.verify()


def portable(settings: Quantize) -> Quantize:
    """Return `settings` without what only says where this machine keeps its files."""
    return dataclasses.replace(settings, cache_dir=None, plot_calibrate_info=False)


def was_saved_with(settings: Quantize | None, model: nn.Module) -> bool:
    """Whether `model` comes from a bundle that was quantized with `settings`."""
    if (origin := _origins.get(model)) is None:
        return False
    given, own = (
        each and dataclasses.replace(portable(each), quality_level=each.level)
        for each in (settings, origin.settings)
    )
    return given == own


def is_calibrated_for(settings: Quantize | None, model: nn.Module) -> bool:
    """Whether `model` came with the outcome of calibrating for `settings`."""
    origin = _origins.get(model)
    return bool(settings and origin and origin.calibration) and was_saved_with(settings, model)
