"""Pickles a block for another process to trace: without its weights, and with its custom code.

The other process must import none of the user's modules, since one may be a script that loads a
model. So foreign classes and functions travel by value, and only those that the block's scan has
reached. The rest becomes None, and the receiver compares its own scan to see if that mattered.
cloudpickle would take along all that the code can reach, and reorder the members of classes.
"""

import importlib
import io
import marshal
import pickle
import sys
from collections.abc import Collection
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from hotplate.programs.scan import bytecode, libraries
from hotplate.programs.shadow import shadow_of
from hotplate.programs.state import State
from hotplate.torch_private import CHILDREN, MODULE_BOOKKEEPING, WEIGHTS

_NOTHING = type(None), ()
_UNREAD = MODULE_BOOKKEEPING - {CHILDREN, *WEIGHTS}
_FUNCTION_ATTRIBUTES: tuple[str, ...] = ("__module__", "__name__", "__qualname__", "__dict__")
_FUNCTION_ATTRIBUTES += ("__defaults__", "__kwdefaults__")


def dumps(block: nn.Module, state: State) -> bytes:
    """Pickle `block`, of which `state` is a reading. It raises whatever an attribute does."""
    shadows: dict[nn.Module, nn.Module] = {}
    root = shadow_of(block, lambda _: None, shadows)  # a trace puts its own weights there
    blank = vars(nn.Module())
    for shadow in shadows.values():  # such as hooks on loading, which no forward runs
        vars(shadow).update({name: blank[name] for name in _UNREAD & blank.keys()})
    reached = state.scan.paths.keys() - set(map(id, shadows)) | set(map(id, shadows.values()))
    buffer = io.BytesIO()
    _BlockPickler(buffer, reached, state).dump(root)
    return buffer.getvalue()


def loads(data: bytes) -> Any:
    """Unpickle anything, but raise if that would import foreign code."""
    return _LibraryUnpickler(io.BytesIO(data)).load()


class _BlockPickler(pickle.Pickler):
    """`reached` has the ids of the modules, and of the foreign objects, that are taken along."""

    def __init__(self, file: io.BytesIO, reached: Collection[int], state: State) -> None:
        super().__init__(file)
        self._reached, self._is_named = reached, state.scan.is_named

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):  # an attribute, which a trace may not read
            return _placeholder, ()
        is_foreign = libraries.release_of(value) is None
        if (is_foreign or isinstance(value, nn.Module)) and id(value) not in self._reached:
            return _NOTHING
        if isinstance(value, type):
            return self._class(value) if is_foreign else NotImplemented
        if isinstance(value, FunctionType):
            return NotImplemented if _is_importable(value) else _function(value)
        if isinstance(value, nn.Module) or (is_foreign and _is_plain_instance(value)):
            return _instance, (type(value),), vars(value), None, None, _set_attributes
        return _small_part(value)

    def _class(self, cls: type) -> Any:
        header = {n: getattr(cls, n) for n in ("__module__", "__qualname__")}
        header |= {name: vars(cls)[name] for name in ["__slots__"] if name in vars(cls)}
        members = {
            name: vars(cls)[name] if name.startswith("__") or self._is_named(name) else None
            for name, member in libraries.members(cls)
            if name not in header.get("__slots__", ())
            and (name not in libraries.CONSTRUCTORS or id(member) in self._reached)
        }
        return type(cls), (cls.__name__, cls.__bases__, header), members, None, None, _set_members


class _LibraryUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not libraries.is_library(module):
            raise pickle.UnpicklingError(f"{module} is foreign code")
        return super().find_class(module, name)


def _is_importable(function: FunctionType) -> bool:
    """A decorator's wrapper has a library's code under the name of the function that it wraps."""
    is_named = libraries.is_library(function.__module__ or "") and "<" not in function.__qualname__
    return is_named and libraries.release_of(function) is not None


def _is_plain_instance(value: Any) -> bool:
    """Whether all that it holds is in its `__dict__`, unlike a container or an enum's member."""
    bases = type(value).__mro__[:-1]
    has_builtin_base = any(libraries.release_of(base) == "python" for base in bases)
    return not has_builtin_base and not any("__slots__" in vars(base) for base in bases)


def _function(function: FunctionType) -> Any:
    """Its globals and cells follow as its state, since they may lead back to it."""
    code, space = function.__code__, function.__globals__
    is_foreign = libraries.release_of(function) is None
    references = bytecode.uses(code).references if is_foreign else ()
    names = [each.name for each in references if each.scope == "global" and each.name in space]
    state = (
        {name: space[name] for name in [*names, "__package__"] if is_foreign and name in space},
        [cell.cell_contents for cell in function.__closure__ or ()],
        {name: getattr(function, name) for name in _FUNCTION_ATTRIBUTES},
    )
    return _new_function, (code, space["__name__"], is_foreign), state, None, None, _fill_function


def _small_part(value: Any) -> Any:
    """Reduce the parts of classes and functions that pickle does not know."""
    if isinstance(value, ModuleType):
        return _library_module, (value.__name__,)
    if isinstance(value, CodeType):
        return marshal.loads, (marshal.dumps(value),)
    if isinstance(value, MethodType):
        return _method, (value.__func__, value.__self__)
    if type(value) is property:
        return property, (value.fget, value.fset)
    if type(value) in (classmethod, staticmethod):
        return type(value), (value.__func__,)
    return NotImplemented


# What the receiver calls


def _placeholder() -> torch.Tensor:
    return torch.empty(0, device="meta")


def _library_module(name: str) -> ModuleType:
    return sys.modules.get(name) or importlib.import_module(name)


def _method(function: Any, instance: Any) -> MethodType | None:
    return None if function is None or instance is None else MethodType(function, instance)


def _instance(cls: type) -> Any:
    return object.__new__(cls)


def _set_attributes(instance: Any, attributes: dict[str, Any]) -> None:
    object.__getattribute__(instance, "__dict__").update(attributes)


def _set_members(cls: type, members: dict[str, Any]) -> None:
    for name, member in members.items():
        type.__setattr__(cls, name, member)


def _new_function(code: CodeType, module: str, is_foreign: bool) -> FunctionType:
    space = {"__name__": module} if is_foreign else vars(_library_module(module))
    return FunctionType(code, space, closure=tuple(CellType() for _ in code.co_freevars))


def _fill_function(function: FunctionType, state: Any) -> None:
    space, contents, attributes = state
    function.__globals__.update(space)
    for cell, value in zip(function.__closure__ or (), contents, strict=True):
        cell.cell_contents = value
    for name, value in attributes.items():
        setattr(function, name, value)
