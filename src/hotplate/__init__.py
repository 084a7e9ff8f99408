"""Run diffusers pipelines compiled, with no warm-up, under any memory budget."""

import importlib
from typing import TYPE_CHECKING, Any

from hotplate.errors import (
    BudgetError,
    CacheError,
    HotplateError,
    HotplateWarning,
    LoraError,
    OptionError,
    ToolchainError,
)
from hotplate.quantize_options import Quantize
from hotplate.reports import Report

if TYPE_CHECKING:
    from hotplate.api import accelerate, report

__version__ = "0.1.0"
__all__ = [
    "BudgetError",
    "CacheError",
    "HotplateError",
    "HotplateWarning",
    "LoraError",
    "OptionError",
    "Quantize",
    "Report",
    "ToolchainError",
    "accelerate",
    "report",
]


def __getattr__(name: str) -> Any:
    # Importing torch and diffusers takes seconds, which `hotplate --help` should not pay.
    if name in __all__:
        return getattr(importlib.import_module("hotplate.api"), name)
    raise AttributeError(f"module 'hotplate' has no attribute {name!r}")
