"""Copies the state that a model's code may change as it runs, such as a count of steps."""

import copy
from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace
from typing import Any

from torch import nn

from hotplate.programs.scan.libraries import release_of

_MAPPINGS, _COLLECTIONS = (dict, defaultdict, OrderedDict), (list, deque, set)
_DEPTH = 6  # an attribute may lead on to a whole application


def scratch_copy(
    value: Any, copies: dict[int, Any], shared: tuple[type, ...], depth: int = _DEPTH
) -> Any:
    """Copy containers and the user's own objects, but no module and nothing of a `shared` type.

    `copies` is the memo, by id, so that two references to one object get one copy.
    """
    kind = type(value)
    if id(value) in copies or not depth or isinstance(value, (nn.Module, *shared)):
        return copies.get(id(value), value)
    if not (is_container := kind in _MAPPINGS + _COLLECTIONS) and not _is_record(value):
        return value
    result = copies[id(value)] = copy.copy(value) if is_container else _shallow(value)
    if kind is not set:
        members = result if is_container else vars(result)
        for key in list(members) if isinstance(members, dict) else range(len(members)):
            members[key] = scratch_copy(members[key], copies, shared, depth - 1)
    return result


def _is_record(value: Any) -> bool:
    """Whether it is an object of the user's that consists of its `__dict__` alone."""
    kind: Any = type(value)
    if hasattr(kind, "__del__"):
        return False
    is_plain = kind.__new__ is object.__new__ and not getattr(kind, "__slots__", ())
    return kind is SimpleNamespace or (
        is_plain and not release_of(kind) and hasattr(value, "__dict__")
    )


def _shallow(record: Any) -> Any:
    """Copy an object without running its code, as `copy.copy` would."""
    kind: Any = type(record)
    result = kind.__new__(kind)
    vars(result).update(vars(record))
    return result
