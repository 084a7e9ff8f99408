"""Which of a library's functions and classes depend on nothing but their arguments.

Users' code may call these and still be traced. Any other may read a file, a clock or a setting.
"""

import builtins
import functools
import inspect
import warnings
from typing import Any

import numpy as np
import torch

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


def is_pure(value: Any) -> bool:
    if id(value) in _KNOWN or isinstance(value, np.ufunc) or is_operator(value):
        return True
    if isinstance(value, type) and issubclass(value, BaseException):
        return True
    owner = getattr(value, "__objclass__", None)
    if isinstance(owner, type):  # a native method, such as `Tensor.view`
        return issubclass(torch.Tensor, owner) or is_pure(owner)
    return f"{getattr(value, '__module__', None)}.".startswith(_PREFIXES)
