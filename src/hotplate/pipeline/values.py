"""The tensors in what a model is given and in what it returns."""

from collections.abc import Callable
from operator import is_
from typing import Any

import torch

from hotplate.torch_private import (
    tensors_in,
    tree_flatten,
    tree_map_only,
    tree_unflatten,
)


def on_device(device: torch.device, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Containers are rebuilt only if they must be, since a callee may add to the caller's."""

    def is_there(value: Any) -> bool:
        return all(tensor.device == device for tensor in tensors_in(value))

    def moved(value: Any) -> Any:
        return (
            value if is_there(value) else tree_map_only(torch.Tensor, lambda t: t.to(device), value)
        )

    if is_there((args, kwargs)):
        return args, kwargs
    return tuple(map(moved, args)), {name: moved(value) for name, value in kwargs.items()}


def map_outputs(kind: type, function: Callable[[Any], Any], result: Any) -> Any:
    leaves, structure = tree_flatten(result)
    for leaf in leaves:
        if hasattr(leaf, "logvar"):  # the distribution that a VAE's encoder returns
            vars(leaf).update(tree_map_only(kind, function, vars(leaf)))
    mapped = [function(leaf) if isinstance(leaf, kind) else leaf for leaf in leaves]
    return result if all(map(is_, mapped, leaves)) else tree_unflatten(mapped, structure)


def contiguous(result: Any) -> Any:
    """Callers expect the layout that they get without us, and may `view` it."""
    return map_outputs(torch.Tensor, lambda t: t.contiguous() if t.ndim == 4 else t, result)
