"""Running a model while gradients are recorded: eagerly, with all its weights on the device.

Autograd keeps the weights that it has seen, so they can neither stream nor go into programs.
"""

import gc
from collections.abc import Iterable
from typing import Any

import torch

from hotplate.errors import BudgetError
from hotplate.programs.failures import is_out_of_memory
from hotplate.runtime.context import ContextSlot, PlainContext
from hotplate.runtime.fallbacks import Fallback
from hotplate.runtime.invocation import Invocation
from hotplate.runtime.partition import REST
from hotplate.runtime.state import PreparedModel, Resources
from hotplate.runtime.values import lent_to
from hotplate.torch_private import tensors_in
from hotplate.weights.group import WeightGroup

_REASON = "gradients are being recorded; call it under torch.no_grad()"


def records_gradients(invocation: Invocation, *groups: Iterable[WeightGroup]) -> bool:
    """Whether autograd would record a call that computes with the weights in `groups`."""
    if not torch.is_grad_enabled():
        return False
    weights = (source for each in groups for group in each for source in group.sources)
    arguments = tensors_in((invocation.args, invocation.kwargs))
    return any(tensor.requires_grad for tensor in (*arguments, *weights))


class AutogradPlanner:
    """Makes room for a forward that keeps all its activations, whose size is unknown.

    Idle models give way only as far as the weights need, or else `evicts_all`.
    """

    def __init__(self, resources: Resources, label: str, evicts_all: bool) -> None:
        self._resources, self._label, self._evicts_all = resources, label, evicts_all
        self.has_started = False

    def plan(self, groups: list[WeightGroup]) -> None:
        manager = self._resources.manager
        if self._evicts_all:
            manager.evict_idle()
        else:
            manager.make_room(sum(group.nbytes for group in groups), but=self._resources.executor)
        # With no attempt to follow this one, there is nothing to rewind for.
        self.has_started = not self._evicts_all

    def note_failure(self, error: RuntimeError, earlier: int) -> bool:
        return self._resources.backend.counts_activations and is_out_of_memory(error)

    def clear_away(self) -> None:
        gc.collect()  # the failed attempt's tensors hang on its frames
        if self._evicts_all:
            raise BudgetError(
                f"{self._resources.device} has too little memory for {self._label} while gradients "
                "are recorded, which keeps all its weights and activations; call it under "
                "torch.no_grad()"
            )


class AutogradContext(PlainContext):
    """One attempt at a forward on device copies that autograd connects to the user's weights."""

    variant_count = 1

    def __init__(
        self,
        slot: ContextSlot,
        invocation: Invocation,
        prepared: PreparedModel,
        resources: Resources,
        lora_groups: list[WeightGroup],
        planner: AutogradPlanner,
    ) -> None:
        super().__init__(slot, invocation, prepared.blocks, resources.eager_reason or _REASON)
        self._resources, self.planner = resources, planner
        own = [*prepared.groups.values()]
        if invocation.name:
            own = [prepared.groups[REST], *prepared.order.of(invocation)]
        self._groups = [*own, *lora_groups]

    def fallbacks_for(self, error: RuntimeError) -> frozenset[Fallback]:
        return frozenset()  # it uses none of the optimizations that they give up

    def _run_model(self, args: Any, kwargs: Any) -> Any:
        device = self._resources.device
        self._resources.executor.adapt({})  # peft's own layers compute the LoRAs
        self.planner.plan(self._groups)
        try:
            for group in self._groups:
                group.refresh()
                group.bind([source.to(device) for source in group.sources])
            with lent_to(device, args, kwargs) as moved:
                return super()._run_model(*moved)
        finally:
            for group in self._groups:
                group.unbind()
