"""The model that calibration runs: the user's weights and budget, but no hook, LoRA or program."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import nn

from hotplate.programs.shadow import shadow_of
from hotplate.quantize.calibration.measure import BlockWrapper, Sample
from hotplate.quantize.calibration.scratch import scratch_copy
from hotplate.quantize.convert import ModelHandle
from hotplate.residency.budget import UNLIMITED, Activations
from hotplate.torch_private import (
    CALL_SLOT,
    CHILDREN,
    MODULE_BOOKKEEPING,
    WEIGHTS,
    call_with_own_hooks,
)
from hotplate.weights.base_layers import without_adapters
from hotplate.weights.group import WeightGroup


class ShadowRules(Protocol):
    """What calibration must be told about the library that a model comes from."""

    shared_types: tuple[type, ...]  # attributes of these types are never copied

    def keeps_hook(self, hook: Any) -> bool:
        """Whether a forward hook is the library's own, and needed for the model's outputs."""

    def adjust(self, shadow: nn.Module, original: nn.Module) -> None:
        """Make one shadow module able to run alone, forwards and backwards."""

    def mark_device(self, root: nn.Module, device: torch.device) -> None:
        """Tell pipelines where the inputs of `root` should go."""

    def arguments(self, root: nn.Module, device: torch.device, args: Any, kwargs: Any) -> Sample:
        """Return the arguments to call `root` with, on `device`."""

    def used_outputs(self, output: Any) -> list[torch.Tensor]:
        """The tensors in a model's output that its caller goes on with."""


class CalibrationModel:
    """A shadow of a model, whose blocks get their weights from the model's executor.

    A pipeline can call `module` in the model's place. Each call's arguments go to `on_call`.
    """

    def __init__(self, model: ModelHandle, library: ShadowRules, slots: int = 2) -> None:
        """With two `slots` on a crowded device, one is filled while the other is in use."""
        self._manager, self._executor, self.device = model.manager, model.executor, model.device
        self._library, self._slots = library, slots
        self._wrapper: BlockWrapper | None = None
        self.on_call: Callable[[Any, Any], None] = lambda args, kwargs: None
        self._executor.adapt({})
        shadows = _shadow_modules(model.root, library)
        blocks = {name: group for name, group in model.groups.items() if name}
        for name, group in blocks.items():
            shadow = shadows[model.modules[name]]
            vars(shadow)[CALL_SLOT] = functools.partial(self._call_block, shadow, group)
        self.module = shadows[model.root]
        vars(self.module)[CALL_SLOT] = self._call
        library.mark_device(self.module, self.device)
        self._order = list(blocks.values())
        self._used: dict[WeightGroup, None] = {}

    @contextlib.contextmanager
    def running(self, wrapper: BlockWrapper | None = None) -> Iterator[None]:
        """Plan and run one forward pass, and learn the order in which it uses the blocks."""
        rest = self._executor.rest
        self._wrapper, self._used = wrapper, {}
        self._plan(self._order)
        with self._executor.running_a_pass(), self._holding(rest):
            yield
        self._order = [g for g in dict.fromkeys([*self._used, *self._order]) if g is not rest]

    def prepare_backward(self) -> None:
        """Prefetch streamed blocks in reverse order from now on."""
        if (plan := self._executor.plan) and plan.streamed:
            self._plan(self._order[::-1])

    def outputs(self, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        """Call the model within `running`, and return the outputs that its caller would use."""
        return self._library.used_outputs(self._forward(args, kwargs))

    def _plan(self, order: list[WeightGroup]) -> None:
        memory = self._manager.backend.memory()
        # No fake run estimates a backward pass, so where memory is short it gets all there is.
        wanted = UNLIMITED if self._manager.is_crowded(self._executor, memory) else 0
        self._manager.prepare(self._executor, order, Activations(0, wanted, self._slots), memory)

    @contextlib.contextmanager
    def _holding(self, group: WeightGroup) -> Iterator[None]:
        self._used[group] = None
        self._executor.acquire(group)
        yield
        self._executor.release(group)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        self.on_call(args, kwargs)
        with self.running():
            return self._forward(args, kwargs)

    def _forward(self, args: Any, kwargs: Any) -> Any:
        args, kwargs = self._library.arguments(self.module, self.device, args, kwargs)
        return call_with_own_hooks(self.module, *args, **kwargs)

    def _call_block(
        self, shadow: nn.Module, group: WeightGroup, /, *args: Any, **kwargs: Any
    ) -> Any:
        run = functools.partial(call_with_own_hooks, shadow)
        holding = functools.partial(self._holding, group)
        if self._wrapper:
            return self._wrapper(run, holding, args, kwargs)
        with holding():
            return run(*args, **kwargs)


def _shadow_modules(root: nn.Module, library: ShadowRules) -> dict[nn.Module, nn.Module]:
    """Map each module to a shadow that shares its weight tables, and has its own other state."""
    shadows: dict[nn.Module, nn.Module] = {}
    shadow_of(root, shadows=shadows, keep_hook=library.keeps_hook)
    copies: dict[int, Any] = {}
    for original, shadow in shadows.items():
        attributes = vars(shadow)
        for name in attributes.keys() - MODULE_BOOKKEEPING:
            attributes[name] = scratch_copy(attributes[name], copies, library.shared_types)
        # Dropout would pass for error, and batch norms would learn from the samples.
        attributes["training"] = False
        attributes[CALL_SLOT] = functools.partial(call_with_own_hooks, shadow)
        library.adjust(shadow, original)
        attributes.update({kind: vars(original)[kind] for kind in WEIGHTS})
        children = attributes[CHILDREN]
        children.update({k: without_adapters(c) for k, c in children.items() if c is not None})
    return shadows
