"""Describing Python values and all that their code can reach, or marking them as opaque.

A library's code is trusted to read only its arguments and attributes. Foreign code, which is all
other, is followed name by name. Whatever is not understood here is opaque: nothing that depends on
it may be frozen in a program or a graph.
"""

import argparse
import builtins
import collections
import enum
import functools
import importlib.util
import logging
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch import nn

from hotplate.digests import digest
from hotplate.programs import bytecode, code
from hotplate.programs.purity import is_pure
from hotplate.programs.watch import Watch
from hotplate.torch_private import CHILDREN, FORWARD_HOOKS, MODULE_BOOKKEEPING, WEIGHTS

# These start the description of a value whose changes cannot be seen. The second is for a tensor
# or a path, from which a library's code takes nothing that a graph would freeze.
OPAQUE, PASSIVE = "\0", "\1"
ABSENT = "absent"

_LITERALS = {type(None), bool, int, float, complex, bytes, range, slice, type(...), torch.Size}
_LITERALS |= {type(NotImplemented), torch.dtype, torch.device, torch.memory_format, torch.layout}
_SCALARS = (str, int, float, complex, bytes)
_CONTAINERS = (dict, list, tuple, set, frozenset)
_NAMESPACES = (SimpleNamespace, argparse.Namespace)
# The standard library's classes that hold nothing beyond their items and attributes.
_PLAIN_BASES = {object, collections.OrderedDict, collections.defaultdict, collections.UserDict}
_PLAIN_BASES |= {*_SCALARS, *_CONTAINERS, *_NAMESPACES, argparse.Namespace.__base__}  # type: ignore[arg-type]
_ABSTRACT_MODULES = ("abc", "collections.abc", "contextlib", "enum", "typing")
_NATIVE_CALLABLES = (BuiltinFunctionType, MethodDescriptorType, np.ufunc)
_LOG_METHODS = {"debug", "info", "warning", "warning_once", "error"}
_MAX_DEPTH = 32
_MAX_ITEMS = 4096  # each is compared again at every step
_MAX_ITEMS_IN_ALL = 50_000
_MAX_ASSUMED = 5000  # a closure may lead to a whole application, and to all of its libraries
_LONGEST_TEXT = 24

Entries = Iterable[tuple[Mapping[Any, Any], Any]]
_finders: list[Callable[[Any], Entries]] = []


def finds_registered_code(finder: Callable[[Any], Entries]) -> Callable[[Any], Entries]:
    """Register `finder`, which gives the entries of registries that an instance leads to."""
    _finders.append(finder)
    return finder


def is_opaque(description: str) -> bool:
    return OPAQUE in description or PASSIVE in description


class Scan:
    """Every value has a path. An attribute's is `owner:name`."""

    def __init__(self) -> None:
        self.values: dict[str, str] = {}  # path -> description
        self.assumed: list[str] = []  # the paths that code reaches other than as attributes
        self.parts: list[Any] = []  # all the code, for a digest
        self.watch = Watch()
        self.paths: dict[int, str] = {}
        self.instances: list[Any] = []
        self.foreign_names: set[str] = set()  # all that foreign code may look up
        self.borrowed: set[str] = set()  # those that it takes from something other than `self`
        self.stored: set[str] = set()
        self.has_foreign_code = False
        self._names: list[Any] = [{"forward"}]
        self._items = 0  # lists that hold one another would be walked without end
        self._alive: list[Any] = []  # so that no id in `paths` is used again
        self._waiting: list[tuple[Callable[[], bool], Callable[[], Any]]] = []

    def is_named(self, name: str) -> bool:
        """Whether any of the code may look `name` up."""
        return self.is_named_by_foreign_code(name) or self.is_named_by_a_library(name)

    def is_named_by_a_library(self, name: str) -> bool:
        return any(name in each for each in self._names)

    def is_named_by_foreign_code(self, name: str) -> bool:
        return name in self.foreign_names or bool(self.foreign_names & {"getattr", "operator"})

    def finish(self) -> None:
        """Scan what has waited for some code to name it. A method that none names is ignored."""
        while True:
            waiting, self._waiting = self._waiting, []
            ready = [is_ready() for is_ready, _ in waiting]
            self._waiting = [each for each, goes in zip(waiting, ready, strict=True) if not goes]
            if not any(ready):
                break
            for (_, scan), goes in zip(waiting, ready, strict=True):
                if goes:
                    scan()
        self._waiting.clear()

    def assume(self, path: str, value: Any, depth: int = 0) -> None:
        self._assume(path, self.describe(value, path, depth))

    def _assume(self, path: str, description: str) -> None:
        self.values[path] = description
        self.assumed.append(path)

    def _is_new(self, value: Any, path: str) -> bool:
        if id(value) in self.paths:
            return False
        self.paths[id(value)] = path
        self._alive.append(value)
        return True

    # Values

    def describe(self, value: Any, path: str, depth: int = 0) -> str:
        try:
            return self._describe(value, path, depth + 1)
        except Exception:  # a proxy or a mock may raise whatever it is asked
            return OPAQUE + type(value).__name__

    def _describe(self, value: Any, path: str, depth: int) -> str:
        kind: Any = type(value)
        if kind in _LITERALS:
            return repr(value)
        if kind is str:  # guards are written to disk, where a long text has no business
            return repr(value) if len(value) <= _LONGEST_TEXT else f"text{digest(value)}"
        if kind is re.Pattern:  # which never changes, and whose `repr` is cut short
            return f"pattern{digest(repr(value.pattern), value.flags)}"
        if isinstance(value, type):
            return self._class_as_value(value, path, is_called=True)
        if id(value) in self.paths:
            return f"<{self.paths[id(value)]}>"
        if isinstance(value, torch.Tensor | PurePath):
            return PASSIVE + kind.__name__
        is_too_much = depth > _MAX_DEPTH or len(self.assumed) > _MAX_ASSUMED
        if is_too_much or isinstance(value, ModuleType):
            return OPAQUE + code.name_of(value)
        if hasattr(kind, "is_transparent"):
            return "ours"
        if isinstance(value, np.number | np.bool_ | np.dtype):
            return repr(value)
        if hasattr(kind, "__members__") and code.release_of(kind):  # an enum, perhaps a native one
            return repr(value)
        if callable(value) and (description := self._callable(value, path, depth)):
            return description
        if not _is_plain(kind):
            return OPAQUE + kind.__name__
        if isinstance(value, _CONTAINERS + _SCALARS + _NAMESPACES):
            return self._container(value, path, depth)
        if isinstance(value, nn.Module):  # from outside the block, so only as a plain function
            tables = [vars(value)[kind] for kind in (CHILDREN, *WEIGHTS, *FORWARD_HOOKS)]
            for table in tables:
                self.watch.table(table)
            if any(tables):
                return OPAQUE + kind.__name__
        self.instance(value, path, depth, MODULE_BOOKKEEPING)
        return f"<{path}>"

    def _container(self, value: Any, path: str, depth: int) -> str:
        """A subclass's attributes count too: diffusers' configs keep their settings in both."""
        kind, parts = type(value), []
        if isinstance(value, _SCALARS):
            parts = [next(base for base in _SCALARS if isinstance(value, base)).__repr__(value)]
        elif isinstance(value, _CONTAINERS):
            self._items += len(value)
            if len(value) > _MAX_ITEMS or self._items > _MAX_ITEMS_IN_ALL:
                return OPAQUE + kind.__name__
            if isinstance(value, dict | list | set):
                self.watch.collection(value)
            if isinstance(value, dict):
                self.watch.table(value)
            items = dict.items(value) if isinstance(value, dict) else value
            parts = [self.describe(each, f"{path}[{i}]", depth) for i, each in enumerate(items)]
            parts = sorted(parts) if isinstance(value, set | frozenset) else parts
        if kind not in _CONTAINERS and self._is_new(value, f"{path}*"):
            parts.append(self._class(kind))
            for name, attribute in self._attributes(value).items():
                parts.append(f"{name}={self.describe(attribute, f'{path}*{name}', depth)}")
            del self.paths[id(value)]  # its description is a guard only where it is read
        return f"{kind.__name__}({', '.join(parts)})"

    def _attributes(self, value: Any, ignored: str | None = None) -> dict[str, Any]:
        kind: Any = type(value)
        # Past `__getattr__`, which may have effects.
        attributes = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else None
        if ignored:
            self.watch.table_but(vars(value), [ignored])
        elif attributes is not None:
            self.watch.table(attributes)
            if not isinstance(value, nn.Module):
                self.watch.collection(attributes)
        found = dict(attributes or ())
        for name in _slots(kind):
            try:
                found[name] = object.__getattribute__(value, name)
            except AttributeError:
                if hasattr(kind, "__getattr__"):
                    raise
            self.watch.attribute(value, name)
        return found

    def instance(
        self, value: Any, path: str, depth: int, skip: frozenset[str], swept: str | None = None
    ) -> None:
        """Describe each attribute on its own. The one that is `swept` is an input of programs."""
        self._is_new(value, path)
        self.instances.append(value)
        self.parts.append((path, self._class(type(value))))
        for name, attribute in self._attributes(value, swept).items():
            at = f"{path}:{name}"
            if name in skip or name.startswith("_hotplate"):
                continue
            if name == swept:
                self.values[at] = "an input"
            elif type(attribute) in _LITERALS:
                self.values[at] = repr(attribute)
            elif isinstance(attribute, MethodType) or code.release_of(attribute) is None:
                self.values[at] = OPAQUE + "unnamed"
                describe = functools.partial(self._set, at, attribute, depth)
                self._waiting.append((functools.partial(self.is_named, name), describe))
            elif not hasattr(type(attribute), "is_transparent"):
                self._set(at, attribute, depth)
        for index, (table, key) in enumerate(e for finder in _finders for e in finder(value)):
            self.watch.entry(table, key)
            if callable(entry := table.get(key)):
                self.assume(f"{path}@{index}", entry, depth)

    def _set(self, path: str, value: Any, depth: int) -> None:
        self.values[path] = self.describe(value, path, depth)

    # Code

    def _callable(self, value: Any, path: str, depth: int) -> str:
        """Empty for an instance that is called, which is described as any other."""
        if isinstance(value, MethodType):
            return self.describe((value.__func__, value.__self__), path, depth)
        if type(value) is functools.partial:
            return self.describe((value.func, value.args, value.keywords), path, depth)
        inner = code.unwrapped(value)
        if isinstance(value, FunctionType) and code.release_of(value) is None:
            return self._function(value, path, depth)
        if isinstance(inner, FunctionType) and code.release_of(inner) is None:
            # A decorator may only pass calls on. A cache around foreign code has state of its own.
            if not isinstance(value, FunctionType):
                return OPAQUE + f"a cache around {code.name_of(inner)}"
            return self._library_function(value, path, depth)
        if isinstance(inner, FunctionType):
            outer = value if isinstance(value, FunctionType) else inner
            if not is_pure(inner):
                self._library_function(inner, path, depth)  # to see whether it holds foreign code
                return OPAQUE + code.name_of(inner)
            return self._library_function(outer, path, depth)
        if isinstance(value, _NATIVE_CALLABLES) or code.package_of(value) == "torch":
            owner = getattr(value, "__self__", None)
            if isinstance(owner, _CONTAINERS):  # such as `SETTINGS.get`
                return f"{self.describe(owner, path, depth)}.{value.__name__}"
            if not isinstance(value, nn.Module):
                return code.name_of(value) if is_pure(value) else OPAQUE + code.name_of(value)
        return ""

    def library(self, root: Any) -> str:
        found = code.library_code(root)
        if self._is_new(found, ""):
            self.watch.include(found.watch)
            self.parts.append(found.digest)
            self._names.append(found.names)
            for name, patch in found.patches.items():
                is_partial = isinstance(patch, functools.partialmethod)
                patch = (patch.func, patch.args, patch.keywords) if is_partial else patch
                self.assume(f"{name}#{len(self.assumed)}", patch)
            for name, value in found.data.items():
                self._once_named(self.foreign_names.__contains__, root, name, value)
        return found.digest

    def _once_named(
        self, is_named: Callable[[str], bool], cls: type, name: str, value: Any
    ) -> None:
        def scan() -> None:
            if not isinstance(value, MemberDescriptorType) and not _is_field(value):
                self.assume(f"{cls.__qualname__}.{name}#{len(self.assumed)}", value)

        self._waiting.append((functools.partial(is_named, name), scan))

    def _library_function(self, function: FunctionType, path: str, depth: int) -> str:
        found = self.library(function)
        is_made = "<locals>" in function.__code__.co_qualname
        if is_made and "__wrapped__" not in vars(function) and self._is_new(function, path):
            for name, cell in _cells(function).items():
                self._assume(f"{path}({name})", self._cell(cell, (), f"{path}({name})", depth))
        return found

    def _function(self, function: FunctionType, path: str, depth: int) -> str:
        """Foreign code can read anything within its reach, so all of that is state."""
        self._is_new(function, path)
        self.has_foreign_code = True
        fingerprint, names = bytecode.summary(function.__code__)
        uses = bytecode.uses(function.__code__)
        self.parts.append((path, fingerprint))
        self.foreign_names.update(names)
        self.foreign_names |= {bytecode.OWN_CLASS} & uses.borrowed
        self.borrowed |= uses.borrowed
        self.stored |= uses.stored
        if uses.obstacle:
            self._assume(f"{path}!", OPAQUE + uses.obstacle)
        self.watch.attribute(function, "__code__")
        for name in ("__defaults__", "__kwdefaults__"):
            self.watch.attribute(function, name)
            self.assume(f"{path}.{name}", getattr(function, name), depth)
        for name, value in self._attributes(function).items():
            if not name.startswith("__"):
                self.assume(f"{path}.{name}", value, depth)
        for reference in uses.references:
            at = f"{path}({'.'.join([reference.name, *reference.attributes])})"
            self._assume(at, self._reference(function, reference, at, depth))
        return f"<{path}>"

    def _reference(
        self, function: FunctionType, reference: bytecode.Reference, path: str, depth: int
    ) -> str:
        scope, name, attributes = reference
        spaces: list[Any] = [function.__globals__, vars(builtins)]
        if scope == "free":
            return self._cell(_cells(function)[name], attributes, path, depth)
        if scope == "import":
            name = importlib.util.resolve_name(name, function.__globals__.get("__package__") or ".")
            spaces = [sys.modules]
        for space in spaces:
            self.watch.entry(space, name)
            if name in space:
                return self._attribute(space[name], attributes, path, depth)
        # An import that has not run yet would run a module's code.
        return f"{OPAQUE}imports {name}" if scope == "import" else ABSENT

    def _cell(self, cell: Any, attributes: tuple[str, ...], path: str, depth: int) -> str:
        try:
            value = cell.cell_contents
        except ValueError:
            return OPAQUE + "a variable that is not set yet"
        self.watch.cell(cell)
        return self._attribute(value, attributes, path, depth)

    def _attribute(self, value: Any, attributes: tuple[str, ...], path: str, depth: int) -> str:
        """A module is understood only where the code names the attribute that it takes from it."""
        while isinstance(value, ModuleType) and attributes:
            module, (name, *rest) = value, attributes
            if module is torch.ops and rest and name in ("aten", "prims"):
                return ".".join(attributes)
            self.watch.entry(vars(module), name)
            if code.release_of(type(module)) is None or name not in vars(module):
                is_absent = type(module) is ModuleType and "__getattr__" not in vars(module)
                return ABSENT if is_absent else f"{OPAQUE}{module.__name__}.{name}"
            value, attributes = vars(module)[name], tuple(rest)
        if isinstance(value, logging.Logger) and _LOG_METHODS & set(attributes[:1]):
            return "a log"
        if isinstance(value, type):
            return self._class_as_value(value, path, is_called=not attributes)
        return self.describe(value, path, depth)

    def _class_as_value(self, cls: type, path: str, is_called: bool) -> str:
        if code.release_of(cls) is None:
            self._class(cls)
            if is_called:
                self._construct(cls)
        elif is_pure(cls) or issubclass(cls, enum.Enum):
            self._class(cls)
        else:
            return OPAQUE + code.name_of(cls)
        return self.paths[id(cls)]

    def _construct(self, cls: type) -> None:
        for base in cls.__mro__:
            if code.release_of(base) is None and self._is_new(base.__mro__, ""):
                for name, member in code.members(base):
                    if name in code.CONSTRUCTORS and not issubclass(cls, tuple | enum.Enum):
                        self._once_named(bool, base, name, member)

    def _class(self, cls: type) -> str:
        if id(cls) in self.paths:
            return self.paths[id(cls)]
        self._is_new(cls, name := f"{cls.__qualname__}#{len(self.parts)}")
        self.parts.append((name, [self._class(base) for base in cls.__bases__]))
        if code.release_of(cls) is not None:
            self.library(cls)
            return name
        if not _is_plain(cls):
            self._assume(name, OPAQUE + cls.__name__)
        if code.release_of(type(cls)) is None:
            self._class(type(cls))
        if not issubclass(cls, nn.Module):  # as in `type(self)()`
            is_made = functools.partial(self.foreign_names.__contains__, bytecode.OWN_CLASS)
            self._waiting.append((is_made, functools.partial(self._construct, cls)))
        self.watch.table(vars(cls))
        self.watch.attribute(cls, "__mro__")
        for key, member in code.members(cls):
            if isinstance(vars(cls)[key], classmethod):  # it may make an instance
                is_named = functools.partial(self.is_named, key)
                self._waiting.append((is_named, functools.partial(self._construct, cls)))
            if key not in code.CONSTRUCTORS:
                self._once_named(bool if key.startswith("__") else self.is_named, cls, key, member)
        return name


def _cells(function: FunctionType) -> dict[str, Any]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def _is_field(value: Any) -> bool:
    """Whether `value` only gives an item of a named tuple, or a native class's own attribute."""
    return type(value).__name__ in ("_tuplegetter", "getset_descriptor")


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> list[str]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return [n for n, m in members if isinstance(m, MemberDescriptorType) and not n.endswith("__")]


@functools.lru_cache(maxsize=1024)
def _is_plain(cls: type) -> bool:
    """Whether instances keep all their state where Python can see it."""
    for base in cls.__mro__:
        if base in _PLAIN_BASES or base is type or base.__module__ in _ABSTRACT_MODULES:
            continue
        is_native = isinstance(vars(base).get("__new__"), BuiltinFunctionType)
        if is_native or code.release_of(base) == "python" or code.package_of(base) == "numpy":
            return False
    return True
