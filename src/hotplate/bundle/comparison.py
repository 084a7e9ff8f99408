"""Structural equality between a live value and one that was rebuilt from saved files."""

import enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import nn

from hotplate.bundle.values import tokenizer_as_text

# The ids of objects and of their rebuilt copies, which are compared elsewhere.
Pairs = set[tuple[int, int]]
_PRIMITIVES = (bool, int, float, complex, str, bytes)


def are_alike(first: Any, second: Any, pairs: Pairs) -> bool:
    """Whether two values would behave the same. What cannot be compared counts as different."""
    inside: Pairs = set()  # the pairs being compared, which a cycle may lead back to

    def alike(a: Any, b: Any) -> bool:
        pair = id(a), id(b)
        if a is b or pair in pairs or pair in inside:
            return True
        a, b = _number_or_text(a), _number_or_text(b)
        if type(a) is not type(b):
            return False
        if isinstance(a, _PRIMITIVES):
            return bool(a == b or (a != a and b != b))
        if isinstance(a, set | frozenset):
            return bool(a == b)
        if isinstance(a, torch.Tensor | np.ndarray):
            return _are_equal_arrays(a, b)
        if (parts := _parts(a)) is None or (others := _parts(b)) is None:
            return False
        if isinstance(a, dict):
            if a.keys() != b.keys():
                return False
            others = [b[key] for key in a]
        inside.add(pair)
        is_alike = len(parts) == len(others) and all(map(alike, parts, others))
        inside.remove(pair)
        return is_alike

    return alike(first, second)


def _number_or_text(value: Any) -> Any:
    """Reduce an enum or a NumPy scalar to the value that a library reads back from its JSON."""
    if isinstance(value, enum.Enum) and isinstance(value, int | str):
        return value.value
    return value.item() if isinstance(value, np.generic) else value


def _are_equal_arrays(first: Any, second: Any) -> bool:
    if first.dtype != second.dtype or first.shape != second.shape:
        return False
    if isinstance(first, np.ndarray):
        return bool(first.tobytes() == second.tobytes())
    if first.is_meta or second.is_meta:
        return False
    first, second = first.cpu(), second.cpu()
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def _parts(value: Any) -> list[Any] | None:
    """Return all that makes up `value`, or None if that is not known."""
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, Tokenizer):
        return [tokenizer_as_text(value)]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, type | ModuleType):
        return None
    # A layer of the model is alike only to its own rebuilt copy, which is in `pairs`.
    if isinstance(value, nn.Module) and next(value.parameters(), None) is not None:
        return None
    try:
        if isinstance(value, FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, cells]
        reduced = value.__reduce_ex__(4)  # what pickle would take, native state included
        return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
    except Exception:  # each class refuses in its own way
        return None
