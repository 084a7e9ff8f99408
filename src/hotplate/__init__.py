"""Run diffusers pipelines compiled, with no warm-up, under any memory budget."""

import importlib
from typing import TYPE_CHECKING, Any

from hotplate.errors import (
    BudgetError,
    BundleError,
    CacheError,
    HotplateError,
    HotplateWarning,
    LoraError,
    OptionError,
    ToolchainError,
)
from hotplate.quantize_options import Quantize
from hotplate.reports import Report
from hotplate.version import __version__ as __version__

if TYPE_CHECKING:
    from hotplate.api import accelerate, report
    from hotplate.bundle.reader import load
    from hotplate.bundle.writer import save

__all__ = [
    "BudgetError",
    "BundleError",
    "CacheError",
    "HotplateError",
    "HotplateWarning",
    "LoraError",
    "OptionError",
    "Quantize",
    "Report",
    "ToolchainError",
    "accelerate",
    "load",
    "report",
    "save",
]
_HOMES = {"accelerate": "api", "report": "api", "load": "bundle.reader", "save": "bundle.writer"}


def __getattr__(name: str) -> Any:
    # Importing torch and diffusers takes seconds, which `hotplate --help` should not pay.
    if name in _HOMES:
        return getattr(importlib.import_module(f"hotplate.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'hotplate' has no attribute {name!r}")
