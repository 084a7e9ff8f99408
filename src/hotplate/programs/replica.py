"""A throwaway twin of a module, to run on fake tensors without disturbing the original."""

import contextlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn

from hotplate import forks
from hotplate.programs.arguments import Uncompilable
from hotplate.torch_private import CALL_SLOT, CHILDREN, FORWARD_HOOKS, WEIGHTS

# Whatever is set here leads back to the original.
WAYS_IN = (CALL_SLOT, "forward", "encode", "decode", "_hotplate", "_hf_hook")

_lock = forks.Lock()
_pretenders: list[int] = []


@contextlib.contextmanager
def pretending() -> Iterator[None]:
    """Around any run on fake tensors. These patch classes and set flags for the whole process."""
    with _lock:
        try:
            _pretenders.append(threading.get_ident())
            yield
        finally:
            _pretenders.clear()


def refuse_pretence() -> None:
    """A closure can lead from a twin back to the original, which must never see a fake tensor."""
    if _pretenders and threading.get_ident() in _pretenders:
        raise Uncompilable("it calls a module that is not one of its own")


def seen_through(module: nn.Module) -> nn.Module:
    """The layer that runs in place of `module`, if that is an adapter which has been merged."""
    layer = getattr(vars(module).get(CALL_SLOT), "stands_for", None)
    return module if layer is None else layer


def named_children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, seen_through(child)) for name, child in module.named_children()]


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


def replicate(
    module: nn.Module,
    weight: Callable[[torch.Tensor], Any] = lambda tensor: tensor,
    twins: dict[nn.Module, nn.Module] | None = None,
    keep_hook: Callable[[Any], bool] = lambda hook: False,
) -> nn.Module:
    """Share `module`'s attributes, but not its tables, or its hooks."""
    twins = {} if twins is None else twins
    if module not in twins:
        twin = twins[module] = object.__new__(type(module))
        attributes = vars(twin)
        for name, value in vars(module).items():
            if isinstance(value, MethodType) and value.__self__ is module:
                value = MethodType(value.__func__, twin)
            if name not in WAYS_IN and not hasattr(type(value), "is_transparent"):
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
            else replicate(seen_through(child), weight, twins, keep_hook)
            for name, child in attributes[CHILDREN].items()
        }
    return twins[module]


def weight_tables(module: nn.Module) -> dict[str, dict[str, Any]]:
    """Each table of parameters or buffers under `module`, by a name that tells them apart."""
    return {
        f"{path}:{kind}": vars(m)[kind]
        for path, m in named_modules(module).items()
        for kind in WEIGHTS
    }
