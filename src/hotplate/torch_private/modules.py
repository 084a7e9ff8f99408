"""Private parts of `nn.Module`, of torch's modes and of `torch.compile`'s wrappers."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch._dynamo import external_utils
from torch._dynamo.eval_frame import OptimizedModule
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes, _pop_mode, _push_mode

# The slot that `Module.compile` fills. It runs outside hooks, and copies and pickles omit it.
CALL_SLOT = "_compiled_call_impl"
CHILDREN, PARAMETERS = "_modules", "_parameters"
WEIGHTS = (PARAMETERS, "_buffers")
TRANSIENT_BUFFERS = "_non_persistent_buffers_set"
APPLY = "_apply"  # the method behind every cast and move of a module
CONV_FORWARD = "_conv_forward"  # the method that a convolution's `forward` gives its weights to
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
MODULE_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"} | {CALL_SLOT}
_GLOBAL_HOOKS = [vars(nn.modules.module)[f"_global{name}"] for name in FORWARD_HOOKS]

call_with_hooks: Callable[..., Any] = nn.Module._call_impl
RUN_MODULE = call_with_hooks.__code__
GET_ATTRIBUTE = nn.Module.__getattr__.__code__
LOAD_STATE = nn.Module._load_from_state_dict.__code__
SAVE_STATE = nn.Module._save_to_state_dict.__code__
stack_frame = sys._getframe
TENSOR_DATA: Any = vars(torch._C.TensorBase)["data"]
without_dispatch_modes: Any = _disable_current_modes


def call_with_own_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call `forward` and the module's plain forward hooks, but no global or backward hook."""
    output = module.forward(*args, **kwargs)
    for hook in tuple(module._forward_hooks.values()):
        replacement = hook(module, args, output)
        output = output if replacement is None else replacement
    return output


def is_observed() -> bool:
    """Whether something expects to see every module or every operation."""
    if any(_GLOBAL_HOOKS) or torch._C._len_torch_dispatch_stack():
        return True
    modes = _get_current_function_mode_stack()
    return not all(isinstance(m, DeviceContext) or hasattr(m, "is_transparent") for m in modes)


@contextlib.contextmanager
def dispatching(mode: Any) -> Iterator[None]:
    """As `with mode`, which also sets flags that `torch.compile` reads in every thread."""
    _push_mode(mode)
    try:
        yield
    finally:
        _pop_mode()


def without_transparent_mode() -> contextlib.AbstractContextManager[Any]:
    """Leave the function mode that was entered last, if it is one that changes no result."""
    modes = _get_current_function_mode_stack()
    is_ours = modes and hasattr(modes[-1], "is_transparent")
    return _pop_mode_temporarily() if is_ours else contextlib.nullcontext()


@contextlib.contextmanager
def without_our_modes() -> Iterator[None]:
    """Leave the dispatch mode and the function mode that were entered last."""
    with _disable_current_modes(), _pop_mode_temporarily():
        yield


def uncompiled(value: Any) -> Any:
    """Return what `torch.compile` was given, or `value` itself."""
    while True:
        if isinstance(value, OptimizedModule):
            value = value._orig_mod
        elif "_torchdynamo_orig_callable" in getattr(value, "__dict__", ()):
            value = value._torchdynamo_orig_callable
        elif getattr(value, "__globals__", None) is vars(external_utils):
            value = inspect.getclosurevars(value).nonlocals["fn"]
        else:
            return value


def parse_to(*args: Any, **kwargs: Any) -> tuple[Any, Any, Any]:
    """Return the device, dtype and memory format that `Module.to` would read."""
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    return device, dtype, memory_format
