"""The Python side of a module, which tracing freezes: its code and its attributes."""

import contextlib
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn

from hotplate.digests import digest
from hotplate.hf_private import DIFFUSERS_HOOK, HF_HOOK, OLD_FORWARD
from hotplate.programs.failures import Uncompilable
from hotplate.programs.scan import ABSENT, OPAQUE, PASSIVE, Scan, is_opaque
from hotplate.programs.scan.libraries import NOT_THERE
from hotplate.programs.shadow import effective_layer, named_modules
from hotplate.torch_private import CALL_SLOT, CHILDREN, FORWARD_HOOKS, MODULE_BOOKKEEPING
from hotplate.weights.readers import UNCOUNTED

# Ours, or plumbing that runs outside the block's own forward.
WRAPPERS = frozenset({"forward", OLD_FORWARD, HF_HOOK, DIFFUSERS_HOOK})
_SKIPPED = MODULE_BOOKKEEPING | WRAPPERS | {"__getstate__", "_hotplate"}
# Each gives an alias of a tensor, and a write through that raises no version counter.
_ALIASING = UNCOUNTED | {"storage", "from_dlpack", "asarray"}
_SIZES = {"shape", "size", "numel", "nelement", "len"}

Swept = dict[str, str]  # a module's name -> one of its attributes


class State:
    """A reading of `block`. It holds until `watch.changed()`.

    The attributes that are `swept` reach programs as tensors, so their values are no part of it.
    Without `keep_alive` it holds `block` itself only weakly, so that `block` may own it.
    """

    def __init__(
        self, block: nn.Module, keep_alive: bool = True, swept: Swept | None = None
    ) -> None:
        swept = swept or vars(block).get("swept", {})
        self.scan = scan = Scan()
        self.values, self.watch = scan.values, scan.watch
        self.hooks: list[Any] = []  # on the modules inside
        self.replaced: list[str] = []  # modules inside with a `forward` of their own
        modules = named_modules(block)
        scan.paths |= {id(module): f"/{name}" for name, module in modules.items()}
        for name, module in modules.items():
            self._watch_structure(name, module)
            scan.describe_instance(module, f"/{name}", 0, _SKIPPED, swept.get(name))
        # Any model reaches these, in ways that no scan of its code can follow.
        scan.follow_library(nn.functional)
        scan.follow_library(torch.Tensor)
        scan.finish()
        self.code = digest(scan.parts, scan.assumed)  # part of a program's key
        # A name through which foreign code may keep or write a tensor unseen, or "".
        self.aliasing = min(_ALIASING & (scan.foreign_names | scan.borrowed), default="")
        self._assumed = {path: self.values[path] for path in scan.assumed}
        self._obstacle = next(filter(None, map(_opaque_use, self._assumed.values())), "")
        for module in modules.values() if scan.has_foreign_code else ():
            self.watch.collection(vars(module))  # it may ask for any name
        scan.instances = [each for each in scan.instances if keep_alive or each is not block]
        self.watch.classes_of(scan.instances)
        if not keep_alive:
            self.watch.attribute(weakref.proxy(block), "__class__")
        self.watch.start()

    def _watch_structure(self, name: str, module: nn.Module) -> None:
        """Note and watch a module's children, hooks and `forward`."""
        attributes = vars(module)
        self.scan.parts.append(list(attributes[CHILDREN]))
        self.watch.table(attributes[CHILDREN])
        for child in module.children():
            if effective_layer(child) is not child:
                self.watch.entry(vars(child), CALL_SLOT)
        for kind in FORWARD_HOOKS:
            self.watch.table(attributes[kind])
            self.hooks += attributes[kind].values() if name else ()
        if name and not has_own_forward(module):
            self.replaced.append(name)

    def obstacle(self) -> str:
        """Say why the code must run eagerly, whatever attributes it reads. Empty if it need not."""
        if "is_grad_enabled" in self.scan.foreign_names and torch.is_grad_enabled():
            return "its code asks whether gradients are recorded; call it under torch.no_grad()"
        return self._obstacle

    def opaque_attribute(self) -> str:
        """Say why a graph must not freeze the code, where no trace tells what it reads."""
        for path, value in self.values.items():
            name = path.rpartition(":")[2]
            if (OPAQUE in value and self.scan.is_named(name)) or (
                PASSIVE in value and self.scan.is_named_by_foreign_code(name)
            ):
                return _opaque_read(path)
        return ""

    def reads_attribute_of(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Whether someone has put an attribute on a tensor, which a fake tensor would lack."""
        names = self.scan.foreign_names
        return bool(names) and not all(names.isdisjoint(vars(tensor)) for tensor in tensors)

    def has_foreign_use_of_sizes(self) -> bool:
        """Whether foreign code may take a size out of a trace's sight, as by formatting it."""
        return not _SIZES.isdisjoint(self.scan.foreign_names)

    def refuse_opaque(self, reads: dict[str, str]) -> None:
        """Raise if the code, or any of the attributes in `reads`, cannot be guarded."""
        if obstacle := self.obstacle():
            raise Uncompilable(obstacle)
        for path, value in reads.items():
            if is_opaque(value):
                raise Uncompilable(_opaque_read(path))

    def agrees_with(self, reads: dict[str, str]) -> bool:
        """Whether these attributes have the values here that they had in a trace."""
        return all(self.values.get(path, ABSENT) == value for path, value in reads.items())

    @contextlib.contextmanager
    def recording_reads(self) -> Iterator[dict[str, str]]:
        """Collect the attributes that are read. Only these can shape a program.

        So blocks that differ in a layer's index, or in where their checkpoint came from, share one.
        """
        # A write of the value that is there already shows in no watch, so it counts as a read.
        stored = {p: v for p, v in self.values.items() if p.rpartition(":")[2] in self.scan.stored}
        reads = self._assumed | stored

        def note(instance: Any, name: str, reader: Any) -> None:
            path = self.scan.paths.get(id(instance))
            if path is None or name in _SKIPPED:
                return
            if name != "__dict__":
                reads[at] = value = self.values.get(at := f"{path}:{name}", ABSENT)
                if is_opaque(value):  # before the code can have any effect on it
                    raise Uncompilable(_opaque_read(at))
            elif reader.f_code.co_name not in ("__getattr__", "__setattr__", "__getattribute__"):
                reads.update({at: v for at, v in self.values.items() if at.startswith(f"{path}:")})

        def recorder_for(cls: type) -> Any:
            original: Any = cls.__getattribute__

            def __getattribute__(instance: Any, name: str) -> Any:
                note(instance, name, sys._getframe(1))
                return original(instance, name)

            vars(__getattribute__)["replaces"] = vars(cls).get("__getattribute__", NOT_THERE)
            return __getattribute__

        classes = {type(instance) for instance in self.scan.instances} - {object}
        recorders = {cls: recorder_for(cls) for cls in classes}
        with contextlib.ExitStack() as stack:
            for cls, recorder in recorders.items():
                type.__setattr__(cls, "__getattribute__", recorder)
                stack.callback(_put_back, cls, recorder.replaces)
            yield reads


def _put_back(cls: type, own: Any) -> None:
    if own is NOT_THERE:
        type.__delattr__(cls, "__getattribute__")
    else:
        type.__setattr__(cls, "__getattribute__", own)


def _opaque_read(path: str) -> str:
    return f"it reads {path.strip('/:').replace(':', '.')}, whose changes cannot be seen"


def _opaque_use(description: str) -> str:
    for mark in (OPAQUE, PASSIVE):
        if mark in description:
            what = description.partition(mark)[2].partition(",")[0].rstrip(")")
            what = what if what.startswith(("uses ", "sets ", "imports ")) else f"uses {what}"
            return f"its code {what}, which a program cannot follow"
    return ""


def has_own_forward(module: nn.Module) -> bool:
    """Whether `module` runs its class's `forward`, even as the attribute that a hook has left."""
    forward = vars(module).get("forward")
    is_ours = getattr(type(forward), "is_transparent", False)
    return forward is None or is_ours or forward == MethodType(type(module).forward, module)
