"""A twin of a model for calibration: the same weights and budget, but no hook, LoRA or program."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from hotplate.hf import conventions
from hotplate.hf.quantizing.scratch import scratch_copy
from hotplate.programs.replica import replicate
from hotplate.quantize.measure import Around
from hotplate.residency.manager import UNLIMITED, Activations
from hotplate.runtime.hooks import DeviceMarker
from hotplate.runtime.values import on_device
from hotplate.torch_private import (
    CALL_SLOT,
    CHILDREN,
    MODULE_BOOKKEEPING,
    WEIGHTS,
    call_with_own_hooks,
)
from hotplate.weights.group import WeightGroup

if TYPE_CHECKING:
    from hotplate.runtime.runner import ModelRunner


class Loan:
    """Use it with the device's lock held. Calling `module` runs a pass, and tells `on_call`."""

    def __init__(self, component: "ModelRunner", slots: int = 2) -> None:
        """With two `slots` on a crowded device, one is filled while the other is in use."""
        self._component, self.device, self._slots = component, component.device, slots
        self._around: Around | None = None
        self.on_call: Callable[[Any, Any], None] = lambda args, kwargs: None
        component.executor.adapt({})
        twins: dict[nn.Module, nn.Module] = {}
        self.module = replicate(component.root, twins=twins, keep_hook=conventions.captures_outputs)
        copies: dict[int, Any] = {}
        for original, twin in twins.items():
            attributes = vars(twin)
            attributes.pop("_diffusers_hook", None)
            own = attributes.keys() - MODULE_BOOKKEEPING
            attributes.update({name: scratch_copy(attributes[name], copies) for name in own})
            # Dropout would pass for error, and batch norms would learn from the samples.
            attributes["training"] = False
            attributes[CALL_SLOT] = functools.partial(call_with_own_hooks, twin)
            if (processor := attributes.get("processor")) is not None:
                if processor is vars(original).get("processor"):  # a library's
                    processor = attributes["processor"] = copy.copy(processor)
                conventions.use_native_attention(processor)
            conventions.use_native_attention(twin)  # a processor may be a module itself
            attributes.update({kind: vars(original)[kind] for kind in WEIGHTS})
            children = attributes[CHILDREN]
            children.update(
                {k: conventions.without_adapters(c) for k, c in children.items() if c is not None}
            )
        for name, group in component.groups.items():
            if name:
                twin = twins[component.structure.modules[name]]
                vars(twin)[CALL_SLOT] = functools.partial(self._call_block, twin, group)
        vars(self.module).update({CALL_SLOT: self._call, "_hf_hook": DeviceMarker(self.device)})
        self._order = [group for name, group in component.groups.items() if name]
        self._used: dict[WeightGroup, None] = {}

    def _plan(self, order: list[WeightGroup]) -> None:
        manager, executor = self._component.manager, self._component.executor
        memory = manager.reading()
        # A backward pass cannot be rehearsed, so where memory is short it gets all there is.
        wanted = UNLIMITED if manager.is_crowded(executor, memory) else 0
        manager.prepare(executor, order, Activations(0, wanted, self._slots), memory)

    @contextlib.contextmanager
    def running(self, around: Around | None = None) -> Iterator[None]:
        executor = self._component.executor
        self._around, self._used = around, {}
        self._plan(self._order)
        with executor.running_a_pass(), self._holding(executor.rest):
            yield
        self._order = [
            u for u in dict.fromkeys([*self._used, *self._order]) if u is not executor.rest
        ]

    def turn_back(self) -> None:
        if (plan := self._component.executor.plan) and plan.streamed:
            self._plan(self._order[::-1])

    @contextlib.contextmanager
    def _holding(self, group: WeightGroup) -> Iterator[None]:
        self._used[group] = None
        self._component.executor.acquire(group)
        yield
        self._component.executor.release(group)

    def _call_block(self, twin: nn.Module, group: WeightGroup, /, *args: Any, **kwargs: Any) -> Any:
        holding = functools.partial(self._holding, group)

        def run(*args: Any, **kwargs: Any) -> Any:
            return call_with_own_hooks(twin, *args, **kwargs)

        if self._around:
            return self._around(run, holding, args, kwargs)
        with holding():
            return run(*args, **kwargs)

    def _forward(self, args: Any, kwargs: Any) -> Any:
        kwargs = conventions.without_key_value_cache(self.module, kwargs)
        return call_with_own_hooks(self.module, *args, **kwargs)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        self.on_call(args, kwargs)
        with self.running():
            return self._forward(*on_device(self.device, args, kwargs))

    def result(self, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        return conventions.used_outputs(self._forward(args, kwargs))
