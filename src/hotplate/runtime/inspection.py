"""Finding what runs in a model's forward besides its library's code, and what that rules out."""

import re
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hotplate import garbage
from hotplate.programs.scan import Scan, bytecode, libraries
from hotplate.programs.shadow import named_modules
from hotplate.programs.state import WRAPPERS, State, Swept, has_own_forward
from hotplate.torch_private import CALL_SLOT, CONV_FORWARD, FORWARD_HOOKS, is_observed

_ADAPTER_CONTROL = re.compile("lora|adapters$|(set|add|load)_adapter", re.IGNORECASE)
# These reach all layers of a model, from `self` too.
_WALKS = {"apply", "children", "modules", "parameters", "state_dict", "get_submodule"}
_WALKS |= {f"named_{name}" for name in _WALKS}
# The paths of patches that layers call with their weights.
_TAKES_WEIGHTS = re.compile(rf"torch\.(?!.*attention|rand)|.*[.:]{CONV_FORWARD}")
_MAY_COPY = {"reshape", "reshape_as", "flatten", "ravel", "contiguous", "rearrange"}
_HARMLESS = {*dir(torch.Tensor), "in_features", "out_features", "training", "__call__"}


class Inspection:
    """One reading of a model's hooks and code. It holds for as long as `state` does."""

    @garbage.paused()  # it makes many objects and no garbage
    def __init__(self, root: nn.Module, swept: Swept, ignores: Callable[[Any], bool]) -> None:
        self.state = State(root, keep_alive=False, swept=swept)
        modules = list(named_modules(root).values())
        hooks = [h for m in modules for kind in FORWARD_HOOKS for h in vars(m)[kind].values()]
        hooks = [hook for hook in hooks if not ignores(hook)]
        wrapped = (vars(module) for module in modules if not has_own_forward(module))
        hooks += [attributes.get(name) for attributes in wrapped for name in WRAPPERS]
        # Nothing here is frozen, so these need no watch. They often log into lists that grow.
        scan = Scan()
        scan.paths |= dict.fromkeys(map(id, modules), "")
        scan.describe(hooks, "hooks")
        scan.finish()
        own = self.state.scan
        self._has_hooks, self._has_foreign_hooks = bool(hooks), scan.has_foreign_code
        self._forward_is_foreign = libraries.release_of(type(root).forward) is None
        self.enables_gradients = any(
            name in each.foreign_names or each.is_named_by_a_library(f"@{name}")
            for each in (scan, own)
            for name in ("enable_grad", "set_grad_enabled")
        )
        # The layout decides whether those copy, and so where a write into their result goes.
        self.depends_on_layout = any(
            bytecode.IN_PLACE in each.borrowed and not _MAY_COPY.isdisjoint(each.foreign_names)
            for each in ([scan, own] if any(map(_is_watched_unhooked, modules)) else [own])
        )
        self._is_opaque = own.has_foreign_code and bool(self.state.opaque_attribute())
        self._reaches_adapters: bool | None = None
        self._leaks_weights = own.has_foreign_code and (
            bool(self.state.aliasing) or any(map(_TAKES_WEIGHTS.match, own.values))
        )

    @property
    def is_stock(self) -> bool:
        """Whether a forward runs only a library's code and no hook, so a repeat has no effect."""
        return not (self._has_hooks or self.state.scan.has_foreign_code or is_observed())

    @property
    def is_unpredictable(self) -> bool:
        """Whether a forward may do anything at all, whatever earlier ones did."""
        is_opaque = self._is_opaque or self.state.obstacle()
        return bool(self._has_foreign_hooks or is_opaque or is_observed())

    @property
    def sees_arguments(self) -> bool:
        """Whether foreign code may read or change a call's arguments before the model does."""
        return self._has_foreign_hooks or self._forward_is_foreign or is_observed()

    @property
    def leaks_weights(self) -> bool:
        """Whether a library's layer may pass a weight to code that keeps it or writes it unseen."""
        return self._leaks_weights or is_observed()

    def obstacle_to_merging(self, layers: list[Any]) -> str:
        """Say why LoRAs must stay in peft's `layers`, where any code finds them as it expects."""
        scan = self.state.scan
        if self._has_foreign_hooks or is_observed():
            return "a hook or a wrapper may change them during a forward"
        if self._forward_is_foreign and scan.is_named_by_a_library("scale_lora_layers"):
            return "the model's forward is replaced, and may give them another scale"
        classes = {base for cls in set(map(type, layers)) for base in cls.__mro__}
        bases = {base for cls in {type(each.base_layer) for each in layers} for base in cls.__mro__}
        patches = (
            libraries.library_code(c).patches for c in classes | bases if libraries.release_of(c)
        )
        # `leaks_weights` minds those of torch's functions that layers call.
        if any(not name.startswith("torch.") for each in patches for name in each):
            return "the code of their layers has been patched"
        if self._reaches_adapters is None:
            attributes = {name for cls in classes for name in vars(cls)} | set(dir(layers[0]))
            self._reaches_adapters = bool(
                scan.borrowed & attributes - _HARMLESS
                or scan.foreign_names & _WALKS
                or any(map(_ADAPTER_CONTROL.search, (*scan.foreign_names, *scan.assumed)))
            )
        if self._reaches_adapters or self._leaks_weights or self.is_unpredictable:
            return "custom code in the model may reach into their layers"
        return ""


def _is_watched_unhooked(module: nn.Module) -> bool:
    """Whether other code sees `module`'s maps where no weight hook can restore their layout."""
    is_hooked = any(vars(module)[kind] for kind in FORWARD_HOOKS)
    return not has_own_forward(module) or (is_hooked and CALL_SLOT not in vars(module))


class Inspector:
    """Keeps a model's reading, and checks it at most once between calls of `expire`.

    Hooks for which `ignores` is true do not count as hooks.
    """

    def __init__(self, root: nn.Module, ignores: Callable[[Any], bool]) -> None:
        self._root, self._ignores = weakref.ref(root), ignores
        self._swept: Swept = {}
        self._inspection: Inspection | None = None
        self._is_checked = False

    def reset(self, swept: Swept) -> None:
        self._swept, self._inspection = swept, None

    def expire(self) -> None:
        self._is_checked = False

    def latest(self) -> Inspection:
        """Return the reading as it is, perhaps out of date."""
        return self._inspection or self.current()

    def current(self) -> Inspection:
        """Return the reading, made afresh if the model has changed."""
        inspection = self._inspection
        if inspection is None or (not self._is_checked and inspection.state.watch.changed()):
            root = self._root()
            assert root is not None
            inspection = self._inspection = Inspection(root, self._swept, self._ignores)
        self._is_checked = True
        return inspection
