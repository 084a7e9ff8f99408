"""A throwaway twin of a module, to run on fake tensors without disturbing the original."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hotplate.torch_private import CALL_SLOT, CHILDREN, FORWARD_HOOKS, WEIGHTS


def replicate(
    module: nn.Module,
    weight: Callable[[torch.Tensor], Any] = lambda tensor: tensor,
    twins: dict[nn.Module, nn.Module] | None = None,
) -> nn.Module:
    """Share `module`'s attributes, but not its tables, its hooks or any replaced method."""
    twins = {} if twins is None else twins
    if module not in twins:
        twin = twins[module] = object.__new__(type(module))
        cls, attributes = type(module), vars(twin)
        for name, value in vars(module).items():
            if not (callable(value) and callable(getattr(cls, name, None))):
                attributes[name] = value
        for name in (CALL_SLOT, "_hotplate", "_hf_hook"):
            attributes.pop(name, None)
        for kind in FORWARD_HOOKS:
            attributes[kind] = {}
        for kind in WEIGHTS:
            attributes[kind] = {
                k: t if t is None else weight(t) for k, t in attributes[kind].items()
            }
        attributes[CHILDREN] = {
            name: child if child is None else replicate(child, weight, twins)
            for name, child in attributes[CHILDREN].items()
        }
    return twins[module]


def weight_tables(module: nn.Module) -> dict[str, dict[str, Any]]:
    """Each table of parameters or buffers under `module`, by a name that tells them apart."""
    return {
        f"{path}:{kind}": vars(m)[kind] for path, m in module.named_modules() for kind in WEIGHTS
    }
