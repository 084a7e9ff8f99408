"""Describes data for a scan: literals, containers, and instances with their attributes."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from types import MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from hotplate.digests import digest
from hotplate.programs.scan import code, libraries
from hotplate.programs.scan.findings import OPAQUE, PASSIVE, Findings
from hotplate.programs.scan.purity import CONTAINERS, NAMESPACES, SCALARS, has_visible_state
from hotplate.torch_private import CHILDREN, FORWARD_HOOKS, MODULE_BOOKKEEPING, WEIGHTS

_LITERALS = {type(None), bool, int, float, complex, bytes, range, slice, type(...), torch.Size}
_LITERALS |= {type(NotImplemented), torch.dtype, torch.device, torch.memory_format, torch.layout}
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


class Scan(Findings):
    """Describe any number of values, then call `finish`, then read the findings."""

    def __init__(self) -> None:
        super().__init__()
        self.instances: list[Any] = []  # those whose attributes have paths
        self._items = 0  # lists that hold one another would be walked without end

    def follow_library(self, root: Any) -> None:
        """Take in a part of a library that no value leads to."""
        code.follow_library(self, root)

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
            return code.describe_class(self, value, is_called=True)
        if id(value) in self.paths:
            return f"<{self.paths[id(value)]}>"
        if isinstance(value, torch.Tensor | PurePath):
            return PASSIVE + kind.__name__
        is_too_much = depth > _MAX_DEPTH or len(self.assumed) > _MAX_ASSUMED
        if is_too_much or isinstance(value, ModuleType):
            return OPAQUE + libraries.name_of(value)
        if hasattr(kind, "is_transparent"):
            return "ours"
        if isinstance(value, np.number | np.bool_ | np.dtype):
            return repr(value)
        if hasattr(kind, "__members__") and libraries.release_of(
            kind
        ):  # an enum, perhaps a native one
            return repr(value)
        if callable(value) and (description := code.describe_callable(self, value, path, depth)):
            return description
        if not has_visible_state(kind):
            return OPAQUE + kind.__name__
        if isinstance(value, CONTAINERS + SCALARS + NAMESPACES):
            return self._container(value, path, depth)
        if isinstance(value, nn.Module):  # from outside the block, so only as a plain function
            tables = [vars(value)[kind] for kind in (CHILDREN, *WEIGHTS, *FORWARD_HOOKS)]
            for table in tables:
                self.watch.table(table)
            if any(tables):
                return OPAQUE + kind.__name__
        self.describe_instance(value, path, depth, MODULE_BOOKKEEPING)
        return f"<{path}>"

    def _container(self, value: Any, path: str, depth: int) -> str:
        """Describe its items, and a subclass's attributes too: diffusers' configs use both."""
        kind, parts = type(value), []
        if isinstance(value, SCALARS):
            parts = [next(base for base in SCALARS if isinstance(value, base)).__repr__(value)]
        elif isinstance(value, CONTAINERS):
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
        if kind not in CONTAINERS and self.visit(value, f"{path}*"):
            parts.append(code.follow_class(self, kind))
            for name, attribute in self.attributes_of(value).items():
                parts.append(f"{name}={self.describe(attribute, f'{path}*{name}', depth)}")
            del self.paths[id(value)]  # its description is a guard only where it is read
        return f"{kind.__name__}({', '.join(parts)})"

    def describe_instance(
        self, value: Any, path: str, depth: int, skip: frozenset[str], swept: str | None = None
    ) -> None:
        """Describe each attribute on its own. The one that is `swept` is an input of programs."""
        self.visit(value, path)
        self.instances.append(value)
        self.parts.append((path, code.follow_class(self, type(value))))
        for name, attribute in self.attributes_of(value, swept).items():
            at = f"{path}:{name}"
            if name in skip or name.startswith("_hotplate"):
                continue
            if name == swept:
                self.values[at] = "an input"
            elif type(attribute) in _LITERALS:
                self.values[at] = repr(attribute)
            elif isinstance(attribute, MethodType) or libraries.release_of(attribute) is None:
                self.values[at] = OPAQUE + "unnamed"
                describe = functools.partial(self._set, at, attribute, depth)
                self.defer(functools.partial(self.is_named, name), describe)
            elif not hasattr(type(attribute), "is_transparent"):
                self._set(at, attribute, depth)
        for index, (table, key) in enumerate(e for finder in _finders for e in finder(value)):
            self.watch.entry(table, key)
            if callable(entry := table.get(key)):
                self.assume(f"{path}@{index}", entry, depth)

    def _set(self, path: str, value: Any, depth: int) -> None:
        self.values[path] = self.describe(value, path, depth)
