"""Fingerprints of libraries' code, the same in every process, and where it has been patched."""

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from hotplate.digests import digest
from hotplate.programs.scan.bytecode import summary
from hotplate.programs.watch import Watch

_CALL_DEPTH = 4
# Their globals are known to hold no settings beyond those that a program's key lists.
_LIBRARIES = {"torch", "torchao", "triton", "numpy", "einops", "kernels", "hotplate"}
_LIBRARIES |= {"diffusers", "transformers", "peft", "accelerate", "huggingface_hub"}
_LIBRARIES |= {"xformers", "flash_attn", "sageattention"}
_PYTHON = sys.stdlib_module_names | {"typing_extensions", "pybind11_builtins"}
_NAMED_BY_MODULE = (type, BuiltinFunctionType)
_PRIMITIVES = (type(None), bool, int, float, str)
# Special members that hold no code, or that no forward pass runs.
_IDLE = """
    module qualname doc dict weakref slots annotations annotate_func annotations_cache firstlineno
    static_attributes abstractmethods parameters orig_bases slotnames match_args dataclass_fields
    dataclass_params init_subclass subclasshook class_getitem repr dir del
    getstate setstate reduce reduce_ex getnewargs copy deepcopy
"""
_IDLE_MEMBERS = {f"__{name}__" for name in _IDLE.split()}
CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
NOT_THERE = object()


def package_of(value: Any) -> str:
    """Return the top-level package that defines `value`, or its class if it is an instance."""
    # `functools.wraps` copies `__module__`, but not where a function's globals are.
    if type(value) is FunctionType:
        name = value.__globals__.get("__name__")
    elif isinstance(value, _NAMED_BY_MODULE):
        name = value.__module__ or "builtins"
    elif isinstance(value, ModuleType):
        name = value.__name__
    else:
        name = type(value).__module__
    return str(name).partition(".")[0]


def release_of(value: Any) -> str | None:
    """Return the release of the library that defines `value`, or None if it is foreign code."""
    package = package_of(value)
    if package in _LIBRARIES:
        version = getattr(sys.modules.get(package), "__version__", None)
        return f"{package} {version}" if version else None
    return "python" if package in _PYTHON else None


def is_library(module: str) -> bool:
    """Whether the module of this name belongs to a library or to Python, imported or not."""
    package = module.partition(".")[0]
    return package in _LIBRARIES or package in _PYTHON


def unwrapped(value: Any) -> Any:
    """Return the function inside a library's decorators."""
    if type(value) is FunctionType and "__wrapped__" not in value.__dict__:  # most are, so be quick
        return value
    while release_of(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        value = value.__wrapped__
    return value


def name_of(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    value = value if hasattr(value, "__name__") else type(value)
    name = getattr(value, "__qualname__", value.__name__)
    return f"{getattr(value, '__module__', None) or 'builtins'}.{name}".removeprefix("builtins.")


def members(cls: type) -> Iterator[tuple[str, Any]]:
    """Yield what `cls` itself defines, with descriptors opened up."""
    for name, value in list(vars(cls).items()):
        if name == "__getattribute__":  # another thread's trace may be recording reads
            value = getattr(value, "replaces", value)
        if name in _IDLE_MEMBERS or name.startswith("_abc_") or value is NOT_THERE:
            continue
        if type(value) is property:
            yield from ((name, each) for each in (value.fget, value.fset) if each)
        elif type(value) is functools.cached_property:
            yield name, value.func
        else:
            yield name, value.__func__ if type(value) in (classmethod, staticmethod) else value


@dataclass(frozen=True)
class LibraryCode:
    """A reading of one class, function or module of a library. It holds until `watch` changes."""

    digest: str
    watch: Watch
    patches: dict[str, Any]  # what was put in place of the library's own code, by name
    data: dict[str, Any]  # a class's members that are neither code nor primitive
    names: frozenset[str]  # all that the code may look up


_known: dict[Any, LibraryCode] = {}


def library_code(root: type | FunctionType | ModuleType) -> LibraryCode:
    """Read a part of a library. Its release stands for its code, so this looks for patches."""
    if root not in _known or _known[root].watch.changed():
        scan, name = _LibraryScan(), name_of(root)
        if isinstance(root, type):
            scan.members(root)
        elif isinstance(root, ModuleType):
            scan.namespace(root)
        else:
            scan.function(root, 0)
        fingerprint = digest(name, release_of(root), scan.parts)
        names = frozenset(scan.names)
        found = LibraryCode(fingerprint, scan.watch.start(), scan.patches, scan.data, names)
        if "<locals>" in name:  # made at run time, so there may be any number
            return found
        _known[root] = found
    return _known[root]


class _LibraryScan:
    """Collects the fields of a `LibraryCode`, following calls within the same library."""

    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.patches: dict[str, Any] = {}
        self.data: dict[str, Any] = {}
        self.names: set[str] = set()
        self.watch = Watch()
        self._seen: set[FunctionType] = set()

    def members(self, cls: type) -> None:
        if release_of(cls) == "python":
            return
        self.watch.table(vars(cls))
        # Every model has these, and their code holds nothing else that could be patched.
        is_basic = cls.__module__ in ("torch", "torch._C", "torch.nn.modules.module")
        for name, value in members(cls):
            if name in CONSTRUCTORS:
                continue
            inner = unwrapped(value)
            if isinstance(value, _PRIMITIVES) and not is_basic:
                self.parts.append((name, value))
            elif isinstance(value, functools.partialmethod | functools.partial | MethodType) or (
                release_of(inner) is None and (callable(value) or hasattr(value, "__get__"))
            ):
                self.patches[f"{cls.__qualname__}.{name}"] = value
            elif not callable(value):
                self.data[name] = value
            elif is_basic:
                # Libraries add to these as they run, and a key must not depend on what has run.
                is_for_a_backend = name_of(value).startswith("torch.utils.backend_registration.")
                if getattr(value, "__name__", name) != name and not is_for_a_backend:
                    self.parts.append((name, name_of(value)))
            elif not isinstance(inner, FunctionType):
                self.parts.append((name, name_of(value)))
            else:
                if name in ("forward", "__call__"):  # IPython's autoreload replaces code in place
                    self.watch.attribute(inner, "__code__")
                self.function(value if isinstance(value, FunctionType) else inner, 0)

    def namespace(self, module: ModuleType) -> None:
        self.watch.table(vars(module))
        for name, value in vars(module).items():
            if callable(value) and _is_replacement(module, value):
                self.patches[f"{module.__name__}.{name}"] = value
            elif callable(value) and getattr(value, "__name__", name) != name:
                self.parts.append((name, name_of(value)))  # as after `F.silu = F.gelu`

    def function(self, function: FunctionType, depth: int) -> None:
        if function in self._seen:
            return
        self._seen.add(function)
        if (release := release_of(function)) is None:
            self.patches[f"{name_of(function)}#{len(self.patches)}"] = function
            return
        fingerprint, names = summary(function.__code__)
        self.parts.append(fingerprint)
        self.names.update(names)
        for cell in function.__closure__ or ():  # a decorator's wrapper holds what it wraps
            with contextlib.suppress(ValueError):  # the variable is not set yet
                if isinstance(cell.cell_contents, FunctionType):
                    self.function(cell.cell_contents, depth)
                elif isinstance(cell.cell_contents, MethodType):  # as with `@torch.enable_grad()`
                    self.names.add(f"@{type(cell.cell_contents.__self__).__name__}")
        if release != "python":
            for module, space, name in _references(function, names):
                self._reference(function, module, space, name, depth)

    def _reference(
        self, user: FunctionType, module: ModuleType | None, space: Any, name: str, depth: int
    ) -> None:
        """Note a global or a module's attribute that `user` reads, and follow it if it is code."""
        value = space[name]
        is_constant = module is None and name.isupper() and not name.startswith("_")
        if is_constant and isinstance(value, int | float):
            self.watch.entry(space, name)
            self.parts.append((name, value))
        if not callable(value):
            return
        self.watch.entry(space, name)
        inner = unwrapped(value)
        is_foreign = release_of(inner) is None
        if _is_replacement(module, value) or (
            is_foreign and not _imports(space["__name__"], package_of(inner))
        ):
            self.patches[f"{space['__name__']}.{name}"] = value
        elif not is_foreign:
            self.parts.append(getattr(inner, "__name__", ""))
            is_sibling = package_of(inner) == package_of(user) != "torch"
            if is_sibling and isinstance(inner, FunctionType) and depth < _CALL_DEPTH:
                self.function(inner, depth + 1)


def _references(
    function: FunctionType, names: tuple[str, ...]
) -> Iterator[tuple[ModuleType | None, Mapping[str, Any], str]]:
    """Yield the globals that `function` may read, and the attributes of modules among them."""
    spaces: list[tuple[ModuleType | None, Any]] = [(None, function.__globals__)]
    for module, space in spaces:
        for name in filter(space.__contains__, names):
            yield module, space, name
            value = space[name]
            is_library = isinstance(value, ModuleType) and package_of(value) in _LIBRARIES
            if is_library and all(value is not seen for seen, _ in spaces):
                spaces.append((value, vars(value)))


@functools.cache
def _imports(module: str, package: str) -> bool:
    """Whether `package` is a dependency of `module`, and not a patch that someone put there."""
    try:
        source = inspect.getsource(sys.modules[module])
    except (KeyError, OSError, TypeError):
        return False
    return bool(re.search(rf"^\s*(from|import) {re.escape(package)}\b", source, re.MULTILINE))


def _is_replacement(module: ModuleType | None, value: Any) -> bool:
    """Whether `value` is a patch, as `F.scaled_dot_product_attention = sageattn` or a partial."""
    if isinstance(value, functools.partial):
        return True
    if module is None or package_of(module) != "torch":
        return False
    inner = unwrapped(value)
    return package_of(inner) != "torch" and release_of(inner) != "python"
