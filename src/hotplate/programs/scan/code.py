"""Follows functions and classes to all that they can reach, for a scan."""

import builtins
import enum
import functools
import importlib.util
import logging
import sys
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import nn

from hotplate.programs.scan import bytecode, libraries
from hotplate.programs.scan.findings import ABSENT, OPAQUE, Findings
from hotplate.programs.scan.purity import CONTAINERS, has_visible_state, is_pure

_NATIVE_CALLABLES = (BuiltinFunctionType, MethodDescriptorType, np.ufunc)
_LOG_METHODS = {"debug", "info", "warning", "warning_once", "error"}


def describe_callable(scan: Findings, value: Any, path: str, depth: int) -> str:
    """Describe a function or a method. It is empty for a callable instance, which is data."""
    if isinstance(value, MethodType):
        return scan.describe((value.__func__, value.__self__), path, depth)
    if type(value) is functools.partial:
        return scan.describe((value.func, value.args, value.keywords), path, depth)
    inner = libraries.unwrapped(value)
    if isinstance(value, FunctionType) and libraries.release_of(value) is None:
        return _foreign_function(scan, value, path, depth)
    if isinstance(inner, FunctionType) and libraries.release_of(inner) is None:
        # A decorator may only pass calls on. A cache around foreign code has state of its own.
        if not isinstance(value, FunctionType):
            return OPAQUE + f"a cache around {libraries.name_of(inner)}"
        return _library_function(scan, value, path, depth)
    if isinstance(inner, FunctionType):
        outer = value if isinstance(value, FunctionType) else inner
        if not is_pure(inner):
            _library_function(scan, inner, path, depth)  # to see whether it holds foreign code
            return OPAQUE + libraries.name_of(inner)
        return _library_function(scan, outer, path, depth)
    if isinstance(value, _NATIVE_CALLABLES) or libraries.package_of(value) == "torch":
        owner = getattr(value, "__self__", None)
        if isinstance(owner, CONTAINERS):  # such as `SETTINGS.get`
            return f"{scan.describe(owner, path, depth)}.{value.__name__}"
        if not isinstance(value, nn.Module):
            return libraries.name_of(value) if is_pure(value) else OPAQUE + libraries.name_of(value)
    return ""


def follow_library(scan: Findings, root: Any) -> str:
    """Take in a class, function or module of a library, with any patches. Return its digest."""
    found = libraries.library_code(root)
    if scan.visit(found, ""):
        scan.watch.include(found.watch)
        scan.parts.append(found.digest)
        scan.library_names.append(found.names)
        for name, patch in found.patches.items():
            is_partial = isinstance(patch, functools.partialmethod)
            patch = (patch.func, patch.args, patch.keywords) if is_partial else patch
            scan.assume(f"{name}#{len(scan.assumed)}", patch)
        for name, value in found.data.items():
            _assume_once_named(scan, scan.foreign_names.__contains__, root, name, value)
    return found.digest


def _assume_once_named(
    scan: Findings, is_named: Callable[[str], bool], cls: type, name: str, value: Any
) -> None:
    """Guard a member of a class, if some code turns out to name it."""

    def assume() -> None:
        if not isinstance(value, MemberDescriptorType) and not _is_field(value):
            scan.assume(f"{cls.__qualname__}.{name}#{len(scan.assumed)}", value)

    scan.defer(functools.partial(is_named, name), assume)


def _library_function(scan: Findings, function: FunctionType, path: str, depth: int) -> str:
    """Describe a library's function. One that was made at run time has a closure to guard."""
    found = follow_library(scan, function)
    is_made = "<locals>" in function.__code__.co_qualname
    if is_made and "__wrapped__" not in vars(function) and scan.visit(function, path):
        for name, cell in _cells(function).items():
            scan.assume_described(
                f"{path}({name})", _cell(scan, cell, (), f"{path}({name})", depth)
            )
    return found


def _foreign_function(scan: Findings, function: FunctionType, path: str, depth: int) -> str:
    """Describe foreign code. It can read anything within its reach, so all of that is guarded."""
    scan.visit(function, path)
    scan.has_foreign_code = True
    fingerprint, names = bytecode.summary(function.__code__)
    uses = bytecode.uses(function.__code__)
    scan.parts.append((path, fingerprint))
    scan.foreign_names.update(names)
    scan.foreign_names |= {bytecode.OWN_CLASS} & uses.borrowed
    scan.borrowed |= uses.borrowed
    scan.stored |= uses.stored
    if uses.obstacle:
        scan.assume_described(f"{path}!", OPAQUE + uses.obstacle)
    scan.watch.attribute(function, "__code__")
    for name in ("__defaults__", "__kwdefaults__"):
        scan.watch.attribute(function, name)
        scan.assume(f"{path}.{name}", getattr(function, name), depth)
    for name, value in scan.attributes_of(function).items():
        if not name.startswith("__"):
            scan.assume(f"{path}.{name}", value, depth)
    for reference in uses.references:
        at = f"{path}({'.'.join([reference.name, *reference.attributes])})"
        scan.assume_described(at, _outer_name(scan, function, reference, at, depth))
    return f"<{path}>"


def _outer_name(
    scan: Findings, function: FunctionType, reference: bytecode.OuterName, path: str, depth: int
) -> str:
    """Describe the global, free variable or import that `function` reads."""
    scope, name, attributes = reference
    spaces: list[Any] = [function.__globals__, vars(builtins)]
    if scope == "free":
        return _cell(scan, _cells(function)[name], attributes, path, depth)
    if scope == "import":
        name = importlib.util.resolve_name(name, function.__globals__.get("__package__") or ".")
        spaces = [sys.modules]
    for space in spaces:
        scan.watch.entry(space, name)
        if name in space:
            return _attribute(scan, space[name], attributes, path, depth)
    # An import that has not run yet would run a module's code.
    return f"{OPAQUE}imports {name}" if scope == "import" else ABSENT


def _cell(scan: Findings, cell: Any, attributes: tuple[str, ...], path: str, depth: int) -> str:
    try:
        value = cell.cell_contents
    except ValueError:
        return OPAQUE + "a variable that is not set yet"
    scan.watch.cell(cell)
    return _attribute(scan, value, attributes, path, depth)


def _attribute(
    scan: Findings, value: Any, attributes: tuple[str, ...], path: str, depth: int
) -> str:
    """Describe `value`. A module is understood only where code names what it takes from it."""
    while isinstance(value, ModuleType) and attributes:
        module, (name, *rest) = value, attributes
        if module is torch.ops and rest and name in ("aten", "prims"):
            return ".".join(attributes)
        scan.watch.entry(vars(module), name)
        if libraries.release_of(type(module)) is None or name not in vars(module):
            is_absent = type(module) is ModuleType and "__getattr__" not in vars(module)
            return ABSENT if is_absent else f"{OPAQUE}{module.__name__}.{name}"
        value, attributes = vars(module)[name], tuple(rest)
    if isinstance(value, logging.Logger) and _LOG_METHODS & set(attributes[:1]):
        return "a log"
    if isinstance(value, type):
        return describe_class(scan, value, is_called=not attributes)
    return scan.describe(value, path, depth)


def describe_class(scan: Findings, cls: type, is_called: bool) -> str:
    """Describe a class that code holds as a value, and so may call."""
    if libraries.release_of(cls) is None:
        follow_class(scan, cls)
        if is_called:
            _follow_constructors(scan, cls)
    elif is_pure(cls) or issubclass(cls, enum.Enum):
        follow_class(scan, cls)
    else:
        return OPAQUE + libraries.name_of(cls)
    return scan.paths[id(cls)]


def _follow_constructors(scan: Findings, cls: type) -> None:
    for base in cls.__mro__:
        if libraries.release_of(base) is None and scan.visit(base.__mro__, ""):
            for name, member in libraries.members(base):
                if name in libraries.CONSTRUCTORS and not issubclass(cls, tuple | enum.Enum):
                    _assume_once_named(scan, bool, base, name, member)


def follow_class(scan: Findings, cls: type) -> str:
    """Take in the code of a class and its bases. Return the class's path."""
    if id(cls) in scan.paths:
        return scan.paths[id(cls)]
    scan.visit(cls, name := f"{cls.__qualname__}#{len(scan.parts)}")
    scan.parts.append((name, [follow_class(scan, base) for base in cls.__bases__]))
    if libraries.release_of(cls) is not None:
        follow_library(scan, cls)
        return name
    if not has_visible_state(cls):
        scan.assume_described(name, OPAQUE + cls.__name__)
    if libraries.release_of(type(cls)) is None:
        follow_class(scan, type(cls))
    if not issubclass(cls, nn.Module):  # as in `type(self)()`
        is_made = functools.partial(scan.foreign_names.__contains__, bytecode.OWN_CLASS)
        scan.defer(is_made, functools.partial(_follow_constructors, scan, cls))
    scan.watch.table(vars(cls))
    scan.watch.attribute(cls, "__mro__")
    for key, member in libraries.members(cls):
        if isinstance(vars(cls)[key], classmethod):  # it may make an instance
            is_named = functools.partial(scan.is_named, key)
            scan.defer(is_named, functools.partial(_follow_constructors, scan, cls))
        if key not in libraries.CONSTRUCTORS:
            _assume_once_named(
                scan, bool if key.startswith("__") else scan.is_named, cls, key, member
            )
    return name


def _cells(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _is_field(value: Any) -> bool:
    """Whether `value` only gives an item of a named tuple, or a native class's own attribute."""
    return type(value).__name__ in ("_tuplegetter", "getset_descriptor")
