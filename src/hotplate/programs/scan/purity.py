"""Which of a library's functions and classes depend on nothing but their arguments.

Users' code may call these and still be traced. Any other may read a file, a clock or a setting.
"""

import argparse
import builtins
import collections
import functools
import inspect
import warnings
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from hotplate.programs.scan import libraries
from hotplate.torch_private import is_operator

_MODULES = """
    math cmath operator _operator itertools typing collections numbers einops
    torch.nn torch.functional torch.fft torch.linalg torch.special torch.amp torch._tensor
    torch._C._nn torch._C._fft torch._C._linalg torch._C._special torch.utils.checkpoint
    torch.autograd.grad_mode torch.autograd.function
    diffusers.models diffusers.pipelines diffusers.utils.deprecation_utils diffusers.utils.outputs
    diffusers.utils.import_utils diffusers.utils.peft_utils diffusers.utils.torch_utils
    transformers.models transformers.activations transformers.integrations
    transformers.masking_utils transformers.modeling_outputs transformers.modeling_rope_utils
    transformers.pytorch_utils peft.tuners torchao triton xformers flash_attn sageattention hotplate
"""
_PREFIXES = tuple(f"{name}." for name in _MODULES.split())
_MEMBERS = {
    builtins: """
        abs all any bool callable complex dict divmod enumerate filter float frozenset getattr
        hasattr int isinstance issubclass iter len list map max min next object pow range reversed
        round set slice sorted str sum super tuple type zip
    """,
    functools: "partial reduce",
    inspect: "signature",
    warnings: "warn",
    np: "arange array asarray clip concatenate cumsum float32 float64 linspace ndarray prod stack",
    # The settings among these are part of a program's key, or `State.obstacle` minds them.
    torch: """
        Size Tensor FloatTensor LongTensor device dtype finfo iinfo is_tensor
        get_autocast_dtype get_default_dtype is_autocast_enabled is_grad_enabled
    """,
}
_KNOWN = {id(getattr(m, name)) for m, names in _MEMBERS.items() for name in names.split()}

SCALARS = (str, int, float, complex, bytes)
CONTAINERS = (dict, list, tuple, set, frozenset)
NAMESPACES = (SimpleNamespace, argparse.Namespace)
# The standard library's classes that hold nothing beyond their items and attributes.
_PLAIN_BASES = {object, collections.OrderedDict, collections.defaultdict, collections.UserDict}
_PLAIN_BASES |= {*SCALARS, *CONTAINERS, *NAMESPACES, argparse.Namespace.__base__}  # type: ignore[arg-type]
_ABSTRACT_MODULES = ("abc", "collections.abc", "contextlib", "enum", "typing")


def is_pure(value: Any) -> bool:
    """Whether a library's function or class is known to depend on its arguments alone."""
    if id(value) in _KNOWN or isinstance(value, np.ufunc) or is_operator(value):
        return True
    if isinstance(value, type) and issubclass(value, BaseException):
        return True
    owner = getattr(value, "__objclass__", None)
    if isinstance(owner, type):  # a native method, such as `Tensor.view`
        return issubclass(torch.Tensor, owner) or is_pure(owner)
    return f"{getattr(value, '__module__', None)}.".startswith(_PREFIXES)


@functools.lru_cache(maxsize=1024)
def has_visible_state(cls: type) -> bool:
    """Whether instances keep all their state where Python can see it."""
    for base in cls.__mro__:
        if base in _PLAIN_BASES or base is type or base.__module__ in _ABSTRACT_MODULES:
            continue
        is_native = isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        if (
            is_native
            or libraries.release_of(base) == "python"
            or libraries.package_of(base) == "numpy"
        ):
            return False
    return True
