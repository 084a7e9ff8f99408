"""Shadow modules: throwaway copies that run on fake tensors and leave the original alone."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn

from hotplate import forks
from hotplate.hf_private import HF_HOOK
from hotplate.programs.failures import Uncompilable
from hotplate.torch_private import CALL_SLOT, CHILDREN, FORWARD_HOOKS, WEIGHTS

# Whatever an instance has under these names leads back to the original.
ENTRY_POINTS = (CALL_SLOT, "forward", "encode", "decode", "_hotplate", HF_HOOK)

_lock = forks.Lock()
_fake_threads: list[int] = []


@contextlib.contextmanager
def fake_mode_lock() -> Iterator[None]:
    """Hold this around any run on fake tensors, which patches classes for the whole process."""
    with _lock:
        try:
            _fake_threads.append(threading.get_ident())
            yield
        finally:
            _fake_threads.clear()


def refuse_in_fake_mode() -> None:
    """Raise in a run on fake tensors, where a closure has led from a shadow to the original."""
    if _fake_threads and threading.get_ident() in _fake_threads:
        raise Uncompilable("it calls a module that is not one of its own")


def effective_layer(module: nn.Module) -> nn.Module:
    """Return `module`, or the base layer that runs in its place if it is a merged adapter."""
    layer = getattr(vars(module).get(CALL_SLOT), "stands_for", None)
    return module if layer is None else layer


def named_children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, effective_layer(child)) for name, child in module.named_children()]


def named_modules(root: nn.Module) -> dict[str, nn.Module]:
    """As `root.named_modules()`, but of the modules that run."""
    # Not by an inner function: its cycle would keep the model alive until a collection.
    names: dict[nn.Module, str] = {}
    pending = [("", root)]
    while pending:
        path, module = pending.pop()
        if module not in names:
            names[module] = path
            pending += [(f"{path}.{n}".lstrip("."), c) for n, c in reversed(named_children(module))]
    return {path: module for module, path in names.items()}


def shadow_of(
    module: nn.Module,
    weight: Callable[[torch.Tensor], Any] = lambda tensor: tensor,
    shadows: dict[nn.Module, nn.Module] | None = None,
    keep_hook: Callable[[Any], bool] = lambda hook: False,
) -> nn.Module:
    """Return a copy that shares `module`'s attributes, but not its tables or its hooks.

    `weight` gives each weight's stand-in. `shadows` receives the shadow of every module inside, and
    may already name some.
    """
    shadows = {} if shadows is None else shadows
    if module not in shadows:
        shadow = shadows[module] = object.__new__(type(module))
        attributes = vars(shadow)
        for name, value in vars(module).items():
            if isinstance(value, MethodType) and value.__self__ is module:
                value = MethodType(value.__func__, shadow)
            if name not in ENTRY_POINTS and not hasattr(type(value), "is_transparent"):
                attributes[name] = value
        for kind in FORWARD_HOOKS:
            hooks = attributes[kind].items()
            attributes[kind] = OrderedDict(item for item in hooks if keep_hook(item[1]))
        for kind in WEIGHTS:
            attributes[kind] = {
                k: t if t is None else weight(t) for k, t in attributes[kind].items()
            }
        attributes[CHILDREN] = {
            name: child
            if child is None
            else shadow_of(effective_layer(child), weight, shadows, keep_hook)
            for name, child in attributes[CHILDREN].items()
        }
    return shadows[module]


def weight_tables(module: nn.Module) -> dict[str, dict[str, Any]]:
    """Return each table of parameters or buffers under `module`, by a name of its own."""
    return {
        f"{path}:{kind}": vars(m)[kind]
        for path, m in named_modules(module).items()
        for kind in WEIGHTS
    }
