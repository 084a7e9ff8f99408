"""Splits a call's arguments into a list of tensors and a hashable structure for all else."""

from collections.abc import Sequence
from numbers import Number
from typing import Any

import torch

from hotplate.programs.failures import Uncompilable
from hotplate.torch_private import FakeTensor, tree_leaves

Structure = tuple[Any, ...]
_VALUES = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)
_TENSORS = (torch.Tensor, torch.nn.Parameter, FakeTensor)
_PLAIN = (torch.Tensor, torch.Generator, torch.dtype, torch.device, type(None), Number, str)


def are_plain(value: Any) -> bool:
    """Whether `value` holds no object that a call could change unseen, such as a KV cache."""
    return all(isinstance(leaf, _PLAIN) for leaf in tree_leaves(value))


def flatten(value: Any, tensors: list[torch.Tensor]) -> Structure:
    """Return `value`'s structure, and append its tensors to `tensors` unless they are there."""
    kind = type(value)
    if kind in _TENSORS:
        for index, tensor in enumerate(tensors):
            if tensor is value:
                return ("tensor", index)
        tensors.append(value)
        return ("tensor", len(tensors) - 1)
    if kind in _VALUES:
        return (kind.__name__, value)  # 1, 1.0 and True are equal, but need not trace alike
    if kind is tuple or kind is list:
        return (kind.__name__, *[flatten(item, tensors) for item in value])
    if kind is dict and all(type(key) is str for key in value):
        return ("dict", *[(key, flatten(item, tensors)) for key, item in value.items()])
    raise Uncompilable(f"it takes or returns a {kind.__name__}, which a program cannot")


def unflatten(structure: Sequence[Any], tensors: Sequence[torch.Tensor]) -> Any:
    """Undo `flatten`."""
    kind, *items = structure
    if kind == "tensor":
        return tensors[items[0]]
    if kind == "tuple":
        return tuple([unflatten(item, tensors) for item in items])
    if kind == "list":
        return [unflatten(item, tensors) for item in items]
    if kind == "dict":
        return {key: unflatten(item, tensors) for key, item in items}
    return items[0]


def refill(container: Any, contents: Any) -> None:
    """Replace what a list, set or dict holds, in place, since others refer to it."""
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)
