"""The allowlist of code that a bundle may name. Any other name could run a stranger's code."""

import importlib
import sys
from typing import Any

from hotplate import hf_private
from hotplate.bundle.refusals import Unsavable
from hotplate.errors import BundleError

LIBRARIES = ("diffusers", "transformers")
LAYERS = (*LIBRARIES, "torch.nn")
KERNEL_SETTINGS = (hf_private.ATTN_IMPLEMENTATION, hf_private.EXPERTS_IMPLEMENTATION)
# Importing a module runs it, so only those that define models are imported by name.
_INNER_MODULES = (
    "diffusers.models.",
    "diffusers.pipelines.",
    "transformers.models.",
    "transformers.activations.",
)


def _is_of(cls: type, packages: tuple[str, ...]) -> bool:
    return f"{cls.__module__}.".startswith(tuple(f"{package}." for package in packages))


def name_of(cls: type, packages: tuple[str, ...] = LIBRARIES) -> str:
    """Return the name to save `cls` under: the public one if any, which outlasts a move."""
    for package in packages:
        for module in (package, cls.__module__) if _is_of(cls, (package,)) else ():
            is_allowed = module == package or f"{module}.".startswith(_INNER_MODULES)
            if is_allowed and getattr(sys.modules[module], cls.__name__, None) is cls:
                return f"{module}.{cls.__name__}"
    raise Unsavable(f"a {cls.__name__}, which is not a class of diffusers or transformers")


def named(name: str, bases: Any, packages: tuple[str, ...] = LIBRARIES) -> Any:
    """Import the class that a bundle names. Raise unless it is allowed, and one of `bases`."""
    module, _, attribute = name.rpartition(".")
    if module not in packages and not f"{module}.".startswith(_INNER_MODULES):
        raise ValueError(f"it names {name}, which is not a class of diffusers or transformers")
    cls = getattr(importlib.import_module(module), attribute)
    if not isinstance(cls, type) or not _is_of(cls, packages) or not issubclass(cls, bases):
        raise ValueError(f"it names {name}, which is not a class that belongs there")
    return cls


def names_hub_kernel(attribute: str, value: Any) -> bool:
    """Whether a config's attribute names a kernel that transformers would download and run."""
    return attribute.startswith(KERNEL_SETTINGS) and "/" in str(value)


def torchao_name(cls: type) -> str:
    """Return the name to save one of torchao's classes under."""
    if not _is_of(cls, ("torchao",)) or _torchao_classes().get(cls.__name__) is not cls:
        raise Unsavable(f"a {cls.__name__}, which is not plain data")
    return cls.__name__


def torchao_named(name: str) -> Any:
    """Return the class of torchao's that a bundle names."""
    if name not in _torchao_classes():
        raise ValueError(f"it names {name}, which torchao does not list as safe to load")
    return _torchao_classes()[name]


def _torchao_classes() -> dict[str, Any]:
    """Return the tensor and config classes that torchao itself loads from safetensors."""
    try:
        from torchao.prototype.safetensors.safetensors_utils import ALLOWED_CLASSES
    except ImportError as error:
        raise BundleError("these weights need torchao; pip install torchao") from error
    return ALLOWED_CLASSES
