"""Fingerprints of Python code, the same in every process that runs the same code."""

import functools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from hotplate.digests import digest
from hotplate.programs.watch import Watch

_CALL_DEPTH = 2
# Their globals are known to hold no settings beyond those that a program's key lists.
_LIBRARIES = {"torch", "torchao", "triton", "numpy", "einops", "kernels", "hotplate"}
_LIBRARIES |= {"diffusers", "transformers", "peft", "accelerate", "huggingface_hub"}
_LIBRARIES |= {"xformers", "flash_attn", "sageattention"}
# What these return differs from call to call, and a trace would freeze it.
_IMPURE = ("random", "numpy.random", "secrets", "time", "datetime", "os")
_PRIMITIVES = (type(None), bool, int, float, str)


@functools.lru_cache(maxsize=4096)
def _summary(code: CodeType) -> tuple[str, tuple[str, ...]]:
    """The digest of `code`, and every name that it or a function inside it looks up."""
    names, constants = list(code.co_names), []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner, inner_names = _summary(constant)
            constants.append(inner)
            names += inner_names
        elif isinstance(constant, frozenset):  # its order differs between processes
            constants.append(repr(sorted(map(repr, constant))))
        else:
            constants.append(repr(constant))
    return digest(code.co_code, code.co_names, constants), tuple(dict.fromkeys(names))


def bytecode(function: FunctionType) -> str:
    return _summary(function.__code__)[0]


def references(function: FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
    """The globals that `function` may read, and the attributes of the modules among them."""
    names = _summary(function.__code__)[1]
    spaces, seen = [function.__globals__], set()
    while spaces:
        space = spaces.pop()
        for name in names:
            if name in space:
                yield space, name
                if isinstance(space[name], ModuleType) and id(space[name]) not in seen:
                    seen.add(id(space[name]))
                    spaces.append(vars(space[name]))


def package_of(value: Any) -> str:
    # `functools.wraps` copies `__module__`, but not where a function's globals are.
    space = value if isinstance(value, Mapping) else getattr(value, "__globals__", None)
    name = (
        space.get("__name__") if isinstance(space, Mapping) else getattr(value, "__module__", None)
    )
    return str(name).partition(".")[0]


def release_of(value: Any) -> str | None:
    """The release of the library that defines `value`, or None for any other code."""
    package = package_of(value)
    if package in sys.stdlib_module_names or package == "None":
        return "python"
    if package not in _LIBRARIES:
        return None
    return f"{package} {getattr(sys.modules.get(package), '__version__', '')}"


def is_impure(value: Any) -> bool:
    owner = getattr(value, "__self__", value)
    if not isinstance(owner, ModuleType) and not isinstance(owner, FunctionType | type):
        owner = type(owner)
    name = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
    return f"{name}.".startswith(tuple(f"{impure}." for impure in _IMPURE))


def methods(cls: type) -> Iterator[tuple[str, Any]]:
    """What `cls` itself defines, with descriptors opened up."""
    for name, value in list(vars(cls).items()):
        if not name.startswith("__") or name in ("__call__", "__getattr__"):
            yield name, getattr(value, "fget", None) or getattr(value, "__func__", value)


@dataclass(frozen=True)
class LibraryCode:
    digest: str
    watch: Watch
    patches: dict[str, Any]  # what was put in place of the library's own code, by name


_known: dict[Any, LibraryCode] = {}


def library_code(root: type | FunctionType | ModuleType) -> LibraryCode:
    """A library's release stands for most of its code. This finds where it has been patched."""
    if root not in _known or _known[root].watch.changed():
        scan = _Scan()
        if isinstance(root, type):
            scan.members(root)
        elif isinstance(root, ModuleType):
            scan.namespace(vars(root))
        else:
            scan.function(root, 0)
        name = (
            root.__name__
            if isinstance(root, ModuleType)
            else f"{root.__module__}.{root.__qualname__}"
        )
        found = LibraryCode(digest(name, release_of(root), scan.parts), scan.watch, scan.patches)
        scan.watch.start()
        if "<locals>" in name:  # made at run time, so there may be any number
            return found
        _known[root] = found
    return _known[root]


class _Scan:
    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.patches: dict[str, Any] = {}
        self.watch = Watch()
        self._seen: set[FunctionType] = set()

    def members(self, cls: type) -> None:
        if cls is nn.Module or release_of(cls) == "python":
            return
        self.watch.table(vars(cls))
        for name, value in methods(cls):
            if isinstance(value, _PRIMITIVES):
                self.parts.append((name, value))
            elif isinstance(value, FunctionType) and release_of(value) is not None:
                self.function(value, 0)
            elif isinstance(value, FunctionType | functools.partialmethod | functools.partial):
                self.patches[f"{cls.__qualname__}.{name}"] = value

    def namespace(self, space: dict[str, Any]) -> None:
        self.watch.table(space)
        for name, value in space.items():
            if callable(value) and _is_replacement(space, value, own_global=False):
                self.patches[f"{space['__name__']}.{name}"] = value

    def function(self, function: FunctionType, depth: int) -> None:
        if function in self._seen:
            return
        self._seen.add(function)
        self.parts.append(bytecode(function))
        if isinstance(wrapped := getattr(function, "__wrapped__", None), FunctionType):
            self.function(wrapped, depth)
        for space, name in references(function):
            value = space[name]
            if not callable(value) or isinstance(value, type):
                continue
            self.watch.entry(space, name)
            own_global = space is function.__globals__
            # A library's own calls to its dependencies are no patches.
            is_released = release_of(value) or hasattr(
                sys.modules.get(package_of(value)), "__version__"
            )
            if not is_released or _is_replacement(space, value, own_global):
                self.patches[f"{space.get('__name__')}.{name}"] = value
            elif own_global and isinstance(value, FunctionType) and depth < _CALL_DEPTH:
                is_sibling = package_of(value) == package_of(function) != "torch"
                if is_sibling:
                    self.function(value, depth + 1)


def _is_replacement(space: dict[str, Any], value: Any, own_global: bool) -> bool:
    """Such as `F.scaled_dot_product_attention = sageattn`, or a partial of the original."""
    if isinstance(value, functools.partial):
        return True
    if own_global or package_of(space) != "torch":
        return False
    return package_of(value) not in ("torch", "None") and release_of(value) != "python"
