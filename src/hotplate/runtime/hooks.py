"""The hooks that lead a model's calls into its runner.

| Hook         | Replaces                                | Inside a forward                  |
|--------------|-----------------------------------------|-----------------------------------|
| `EntryHook`  | the model's call, `encode` and `decode` | runs the method                   |
| `WeightHook` | the call of a module that has weights   | binds its weight group, or skips  |
| `BlockHook`  | a block's `forward`                     | runs its program                  |
| `BypassHook` | the call of a merged LoRA layer         | runs the base layer alone         |

A call is replaced in the slot that `Module.compile` uses, outside the user's hooks, and `forward`
lies inside them. Outside a forward any of the four starts one, so a part of a model can be called
on its own. They find groups and blocks by name, since a wrapper may hold on to an old hook.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from hotplate.runtime import patches
from hotplate.runtime.context import ContextSlot, ForwardContext, PlainContext
from hotplate.runtime.invocation import Invocation
from hotplate.runtime.library import ModelLibrary
from hotplate.runtime.patches import Patch, call_method
from hotplate.torch_private import CALL_SLOT, FORWARD_HOOKS, call_with_hooks

RUNNER = "_hotplate"  # the attribute of a model that holds its runner


class Hook(Patch):
    """A patch on one method of the module that its model calls `name`."""

    def __init__(self, slot: ContextSlot, name: str, module: nn.Module, method: str) -> None:
        run = call_with_hooks if method == "__call__" else functools.partial(call_method, method)
        super().__init__(module, method, run)
        self.slot, self.name = slot, name

    def invocation(self, model: nn.Module, args: Any, kwargs: Any) -> Invocation:
        return Invocation(model, self.module, self.name, self.method, self, args, kwargs)


class EntryHook(Hook):
    """Starts a forward when the model is called."""

    def __init__(self, slot: ContextSlot, model: nn.Module, method: str) -> None:
        super().__init__(slot, "", model, method)

    def invocation(self, model: nn.Module, args: Any, kwargs: Any) -> Invocation:
        # The user's hooks come first, and lead to the entry hook on `forward`.
        run = functools.partial(call_with_hooks, model) if self.method == "__call__" else self
        return Invocation(model, model, "", self.method, run, args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        context = self.slot.current()
        if context is None:
            return self.slot.enter(self, args, kwargs)
        model = self.module
        if self.method == "__call__":
            if isinstance(context, ForwardContext):
                context.show_to_hooks(model, (args, kwargs))
            return call_with_hooks(model, *args, **kwargs)
        result = getattr(type(model), self.method)(model, *args, **kwargs)
        if self.method == "forward" and isinstance(context, ForwardContext):
            context.show_to_hooks(model, result)
        return result


class WeightHook(Hook):
    """Has a module's weights on the device while it and the user's hooks on it run."""

    def __init__(self, slot: ContextSlot, name: str, module: nn.Module) -> None:
        super().__init__(slot, name, module, "__call__")
        self._run_in_forward: Callable[..., Any] = call_with_hooks

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        context = self.slot.current()
        if context is None:
            return self.slot.enter(self, args, kwargs)
        name, module = self.name, self.module
        if isinstance(context, PlainContext):
            return call_with_hooks(module, *args, **kwargs)
        skips = context.skips if context.skips and name in context.skips.modules else None
        if skips and skips.is_skipping:
            return skips.placeholder(name)
        group = context.group_of.get(name)
        if group is not None and (group.is_bound or _may_be_skipped(context, module)):
            group = None
        try:
            if group is not None:
                context.acquire(group)
            if context.show_to_hooks(module, (args, kwargs)) and "forward" not in vars(module):
                # The only place between the module's result and the user's hooks.
                patches.install(module, BlockHook(self.slot, name, module))
            result = self._run_in_forward(module, *args, **kwargs)
        finally:
            if group is not None:
                context.release(group)
        if skips:
            skips.record(name, result)
        return result


def _may_be_skipped(context: ForwardContext, module: nn.Module) -> bool:
    """Whether the library's step cache decides if `module` runs. Its block hook binds it then."""
    if not context.has_step_cache or not context.library.wraps_forward(module):
        return False
    return not any(vars(module)[kind] for kind in FORWARD_HOOKS)


class BypassHook(WeightHook):
    """Leads around a LoRA layer. In a forward, the base layer's device weights include the LoRA."""

    def __init__(self, slot: ContextSlot, name: str, layer: nn.Module) -> None:
        super().__init__(slot, name, layer)
        base = self.stands_for = layer.get_submodule("base_layer")  # `programs` sees only this
        self._run_in_forward = lambda _, /, *args, **kwargs: base(*args, **kwargs)


class BlockHook(Hook):
    """Runs a block's program in place of its `forward`."""

    def __init__(self, slot: ContextSlot, name: str, module: nn.Module) -> None:
        super().__init__(slot, name, module, "forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        context = self.slot.current()
        if context is None:
            return self.slot.enter(self, args, kwargs)
        module, block = self.module, context.blocks.get(self.name)
        if block is not None and block.module is not module:
            block = None
        if isinstance(context, PlainContext):
            if block is None:
                return self.run(module, *args, **kwargs)
            return block.run_eagerly(args, kwargs, context.eager_reason)
        # The weight hook has bound it, unless `forward` was called directly or by a step cache.
        group = context.group_of.get(self.name)
        if group is not None and group.is_bound:
            group = None
        try:
            if group is not None:
                context.acquire(group)
            if block is None:
                result = self.run(module, *args, **kwargs)
            else:
                result = block(context, args, kwargs)
            context.show_to_hooks(module, result)
            return result
        finally:
            if group is not None:
                context.release(group)


def run_unhooked(hook: Hook, args: Any, kwargs: Any) -> Any:
    """Take the place of `ContextSlot.enter` once the model is gone. A part of it may live on."""
    return hook.run(hook.module, *args, **kwargs)


def install(hook: Hook, library: ModelLibrary) -> None:
    """Set `hook` on its module, or at the inner end of the library's wrappers around `forward`."""
    if not patches.install(hook.module, hook) and hook.method == "forward":
        library.patch_wrapped_forward(hook.module, hook)


def owner_of(module: nn.Module) -> ContextSlot | None:
    """Return the slot of the accelerated model that `module` is, or is a part of."""
    attributes = vars(module)
    ours = attributes.get(RUNNER) or attributes.get(CALL_SLOT)
    return getattr(ours, "slot", None) if isinstance(ours, patches.Attachment) else None


def owns(slot: ContextSlot, module: nn.Module) -> bool:
    """Whether `module` is `slot`'s to hook. A part that was accelerated on its own is not."""
    return owner_of(module) in (None, slot, slot.lender)
