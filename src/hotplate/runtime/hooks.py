"""The attributes that we set on modules. Classes stay as they are, and copies come out plain."""

import functools
import threading
from typing import TYPE_CHECKING, Any

import torch
from accelerate.hooks import ModelHook
from torch import nn

from hotplate.programs.replica import refuse_pretence
from hotplate.runtime import patches
from hotplate.runtime.fallbacks import Concession
from hotplate.runtime.patches import Patch as Patch
from hotplate.runtime.patches import call_method as call_method
from hotplate.runtime.patches import is_replaceable
from hotplate.runtime.values import restore_layout
from hotplate.torch_private import CALL_SLOT, FORWARD_HOOKS, call_with_hooks

if TYPE_CHECKING:
    from hotplate.runtime.context import Pass
    from hotplate.runtime.runner import ModelRunner

_PRE_HOOKS, _HOOKS = FORWARD_HOOKS


class Gate(Patch):
    """A way into a component's computation. Behind it the weights are on the device."""

    def __init__(self, component: "ModelRunner", name: str, module: nn.Module, method: str) -> None:
        run = call_with_hooks if method == "__call__" else functools.partial(call_method, method)
        super().__init__(module, method, run)
        self.component, self.name = component, name
        self.is_step = not name and method in ("__call__", "forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        component = self.component
        if not component.is_alive:
            return self.run(self.module, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return component.enter(self, args, kwargs)
        refuse_pretence()
        if component.thread != threading.get_ident():
            return component.enter(self, args, kwargs)
        current = component.current
        if current is None:
            return self.proceed(args, kwargs)
        if current.branch and self.method == "__call__" and self.name in current.branch.modules:
            return current.branch.call(self.name, lambda: self._with_weights(current, args, kwargs))
        return self._with_weights(current, args, kwargs)

    def _with_weights(self, current: "Pass", args: Any, kwargs: Any) -> Any:
        component = self.component
        group = component.group_of.get(self.name)
        if group is None or group.is_bound or (current.has_step_cache and self._may_be_skipped()):
            return self.proceed(args, kwargs)
        try:
            current.room.acquire(group)
            return self.proceed(args, kwargs)
        finally:
            current.room.release(group)

    def _may_be_skipped(self) -> bool:
        """If a step cache's hook runs the block, the gate of its `forward` binds the weights."""
        attributes = vars(self.module)
        is_hooked = self.method == "__call__" and "_diffusers_hook" in attributes
        return is_hooked and not any(attributes[kind] for kind in FORWARD_HOOKS)

    def proceed(self, args: Any, kwargs: Any) -> Any:
        module = self.module
        block = self.component.blocks.get(self.name) if self.method == "forward" else None
        run = block if block and block.module is module else self.run
        if self._shows_maps_to_hooks(module):
            return self._in_plain_layout(run, module, args, kwargs)
        return run(module, *args, **kwargs)

    def _shows_maps_to_hooks(self, module: nn.Module) -> bool:
        attributes, component = vars(module), self.component
        if not (attributes[_PRE_HOOKS] or attributes[_HOOKS]) or component.current is None:
            return False
        return Concession.LAYOUT in component.possible_concessions

    def _in_plain_layout(self, run: Any, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """The layout decides whether a hook's `reshape` copies, and so where its writes go."""
        current = self.component.current
        assert current is not None
        callers = (current.args, current.kwargs)
        if self.method == "__call__":
            if "forward" not in vars(module):  # the only way between a result and its hooks
                install(module, Gate(self.component, self.name, module, "forward"))
            restore_layout((args, kwargs), but=callers)
        result = run(module, *args, **kwargs)
        if self.method == "forward":
            restore_layout(result, but=callers)
        return result


class Bypass(Gate):
    """Leads around an adapter's layer. In a pass, the weights behind it hold the adapter."""

    def __init__(self, component: "ModelRunner", name: str, adapter: nn.Module) -> None:
        super().__init__(component, name, adapter, "__call__")
        self.stands_for = adapter.get_submodule("base_layer")

    def proceed(self, args: Any, kwargs: Any) -> Any:
        if self.component.current is None:
            return super().proceed(args, kwargs)
        return self.stands_for(*args, **kwargs)


class DeviceMarker(ModelHook, patches.Attachment):
    """Any pipeline, accelerated or not, asks a module's `_hf_hook` where its inputs should go."""

    def __init__(self, device: torch.device) -> None:
        self.execution_device = device


def owner_of(module: nn.Module) -> "ModelRunner | None":
    gate = vars(module).get(CALL_SLOT)
    return vars(module).get("_hotplate") or (gate.component if isinstance(gate, Gate) else None)


def install(module: nn.Module, patch: Patch) -> None:
    if patches.install(module, patch) or patch.method != "forward":
        return
    if registry := vars(module).get("_diffusers_hook"):
        for link in registry._fn_refs:
            for end in ("forward", "original_forward"):
                if (inner := getattr(link, end)) and is_replaceable(inner, module, "forward"):
                    setattr(link, end, patch)
