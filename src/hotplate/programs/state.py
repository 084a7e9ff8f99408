"""The Python side of a block, which tracing freezes: its code and its attributes."""

import contextlib
import enum
import functools
import logging
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from hotplate.digests import digest
from hotplate.programs import code
from hotplate.programs.replica import named_modules, seen_through
from hotplate.programs.watch import Watch
from hotplate.torch_private import (
    CALL_SLOT,
    CHILDREN,
    FORWARD_HOOKS,
    MODULE_BOOKKEEPING,
    WEIGHTS,
    OpOverload,
)

# Starts the description of a value that we cannot tell to be unchanged.
OPAQUE = "\0"
ABSENT = "absent"
_LITERALS = (type(None), bool, int, float, complex, str, bytes, range, slice, type(...))
_LITERALS += (enum.Enum, torch.dtype, torch.device, torch.memory_format, torch.layout, OpOverload)  # type: ignore[assignment]
_MAX_DEPTH = 8
# Ours, or plumbing that runs outside the block's own forward.
_PATCHES = frozenset({"forward", "__getstate__", "_hotplate", "_hf_hook", "_diffusers_hook"})

Swept = dict[str, str]  # a module's name -> one of its attributes


class State:
    """A reading of `block`. It holds until `watch.changed()`.

    The attributes that are `swept` reach programs as tensors, so their values are no part of it.
    """

    def __init__(
        self, block: nn.Module, keep_alive: bool = True, swept: Swept | None = None
    ) -> None:
        self._swept: Swept = swept or vars(block).get("swept", {})
        self.values: dict[str, str] = {}  # attribute's path -> description
        self.watch = Watch()
        self.hooks: list[Any] = []  # on the modules inside
        self.replaced: list[str] = []  # modules inside with a `forward` of their own
        self._paths: dict[int, str] = {}
        self._instances: list[Any] = []
        self._code: dict[Any, str] = {}
        modules = named_modules(block)
        self._paths |= {id(module): f"/{name}" for name, module in modules.items()}
        tree = [(name, self._module(name, module)) for name, module in modules.items()]
        # Models reach these through registries too, which no scan of their code can follow.
        tree.append(("", self._library(nn.functional)))
        self.code = digest(tree)
        self.has_opaque_code = OPAQUE in "".join(description for _, description in tree)
        self._instances = [each for each in self._instances if keep_alive or each is not block]
        self.watch.classes_of(self._instances)
        self.watch.start()

    def _module(self, name: str, module: nn.Module) -> str:
        attributes = vars(module)
        self.watch.table(attributes[CHILDREN])
        for child in module.children():
            if seen_through(child) is not child:
                self.watch.entry(vars(child), CALL_SLOT)
        for kind in FORWARD_HOOKS:
            self.watch.table(attributes[kind])
            self.hooks += attributes[kind].values() if name else ()
        if name and not has_own_forward(module):
            self.replaced.append(name)
        skipped = MODULE_BOOKKEEPING | _PATCHES
        return self._instance(module, f"/{name}", 0, skipped) + str(list(attributes[CHILDREN]))

    def _instance(
        self, value: Any, path: str, depth: int, skip: frozenset[str] = frozenset()
    ) -> str:
        self._paths[id(value)] = path
        self._instances.append(value)
        if swept := self._swept.get(path.removeprefix("/")):
            self.watch.table_but(vars(value), [swept])
        else:
            self.watch.table(vars(value))
        for name, attribute in vars(value).items():
            if name == swept:
                self.values[f"{path}:{name}"] = "an input"
            elif name not in skip and not hasattr(type(attribute), "is_transparent"):
                at = f"{path}:{name}"
                literal = isinstance(attribute, _LITERALS)
                self.values[at] = repr(attribute) if literal else self._value(attribute, at, depth)
        return self._class(type(value))

    def _value(self, value: Any, path: str, depth: int) -> str:
        depth += 1
        if isinstance(value, _LITERALS):
            return repr(value)
        if id(value) in self._paths:
            return f"<{self._paths[id(value)]}>"
        if depth > _MAX_DEPTH or isinstance(value, torch.Tensor) or code.is_impure(value):
            return OPAQUE + type(value).__name__
        if isinstance(value, nn.Module):  # from outside the block, so only as a plain function
            tables = [vars(value)[kind] for kind in (CHILDREN, *WEIGHTS, *FORWARD_HOOKS)]
            for table in tables:
                self.watch.table(table)
            if any(tables):
                return OPAQUE + type(value).__name__
            return self._instance(value, path, depth, MODULE_BOOKKEEPING)
        if isinstance(value, dict):
            self.watch.table(value)
            items = [f"{k!r}: {self._value(v, f'{path}[{k!r}]', depth)}" for k, v in value.items()]
            return f"{{{', '.join(items)}}}"
        if isinstance(value, list | tuple | set | frozenset):
            if isinstance(value, list | set):
                self.watch.collection(value)
            items = [self._value(item, f"{path}[{i}]", depth) for i, item in enumerate(value)]
            ordered = items if isinstance(value, list | tuple) else sorted(items)
            return f"{type(value).__name__}({', '.join(ordered)})"
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return self._value((value.__func__, value.__self__), path, depth)
        if isinstance(value, functools.partial | functools.partialmethod):
            return self._value((value.func, value.args, value.keywords), path, depth)
        if isinstance(value, BuiltinFunctionType | ModuleType | logging.Logger):
            return getattr(value, "__name__", "logger")
        if type(value).__module__ == "functools" and hasattr(value, "__wrapped__"):
            return self._value(value.__wrapped__, path, depth)
        if hasattr(value, "__dict__") and code.release_of(type(value)) != "python":
            return self._instance(value, path, depth)
        if type(value).__name__ == "SimpleNamespace":
            return self._value(vars(value), path, depth)
        return OPAQUE + type(value).__name__

    def _class(self, cls: type) -> str:
        if cls not in self._code:
            self._code[cls] = cls.__qualname__  # for code that refers to itself
            parts = []
            for base in cls.__mro__:
                if code.release_of(base) is not None:
                    parts.append(self._library(base))
                    continue
                self.watch.table(vars(base))
                for name, member in code.methods(base):
                    if not name.startswith("_abc_"):
                        parts.append(name + self._value(member, f"{base.__qualname__}.{name}", 0))
            self._code[cls] = _summarized(parts)
        return self._code[cls]

    def _library(self, root: Any) -> str:
        found = code.library_code(root)
        self.watch.include(found.watch)
        patches = [self._value(patch, name, 0) for name, patch in found.patches.items()]
        return "".join([found.digest, *patches])

    def _function(self, function: FunctionType) -> str:
        """The user's functions can read anything within reach, so all of that is state."""
        if function not in self._code:
            self._code[function] = name = function.__qualname__
            is_library = code.release_of(function) is not None
            parts = [self._library(function) if is_library else code.bytecode(function)]
            if not is_library or ("<locals>" in name and not hasattr(function, "__wrapped__")):
                defaults = (function.__defaults__, function.__kwdefaults__)
                parts.append(self._value(defaults, f"{name}()", 0))
                for index, cell in enumerate(function.__closure__ or ()):
                    with contextlib.suppress(ValueError):  # the variable is not set yet
                        parts.append(self._value(cell.cell_contents, f"{name}({index})", 0))
                        self.watch.cell(cell)
            for space, key in () if is_library else code.references(function):
                is_users = space is function.__globals__ or code.release_of(space) is None
                if (
                    is_users
                    or code.is_impure(space[key])
                    or isinstance(space[key], FunctionType | BuiltinFunctionType)
                ):
                    parts.append(self._value(space[key], f"{name}.{key}", 0))
                    self.watch.entry(space, key)
            self._code[function] = _summarized(parts)
        return self._code[function]

    def agrees_with(self, reads: dict[str, str]) -> bool:
        return all(self.values.get(path, ABSENT) == value for path, value in reads.items())

    @contextlib.contextmanager
    def recording_reads(self) -> Iterator[dict[str, str]]:
        """Collect the attributes that are read. Only these can shape a program.

        So blocks that differ in a layer's index, or in where their checkpoint came from, share one.
        """
        reads: dict[str, str] = {}
        classes = {type(instance) for instance in self._instances}

        def note(instance: Any, name: str, reader: Any) -> None:
            path = self._paths.get(id(instance))
            if path is None or name in MODULE_BOOKKEEPING or name in _PATCHES:
                return
            if name != "__dict__":
                reads[f"{path}:{name}"] = self.values.get(f"{path}:{name}", ABSENT)
            elif reader.f_code.co_name not in ("__getattr__", "__setattr__", "__getattribute__"):
                reads.update({at: v for at, v in self.values.items() if at.startswith(f"{path}:")})

        def recording(original: Any) -> Any:
            def __getattribute__(instance: Any, name: str) -> Any:
                note(instance, name, sys._getframe(1))
                return original(instance, name)

            return __getattribute__

        own = {cls: vars(cls).get("__getattribute__") for cls in classes}
        recorders = {cls: recording(cls.__getattribute__) for cls in classes}
        patched = []
        try:
            for cls, recorder in recorders.items():
                try:
                    cls.__getattribute__ = recorder
                    patched.append(cls)
                except TypeError:  # a native class, whose attributes all count as read
                    for instance in self._instances:
                        if type(instance) is cls:
                            note(instance, "__dict__", sys._getframe())
            yield reads
        finally:
            for cls in patched:
                if own[cls] is None:
                    del cls.__getattribute__
                else:
                    cls.__getattribute__ = own[cls]


def _summarized(parts: list[str]) -> str:
    return digest(parts) + OPAQUE * any(OPAQUE in part for part in parts)


def has_own_forward(module: nn.Module) -> bool:
    """Removing a hook leaves the class's own method behind as an attribute, which counts."""
    forward = vars(module).get("forward")
    is_ours = getattr(type(forward), "is_transparent", False)
    return forward is None or is_ours or forward == MethodType(type(module).forward, module)
