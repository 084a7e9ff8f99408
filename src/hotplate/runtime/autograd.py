"""Running a model while gradients are recorded: eagerly, with all its weights on the device.

Autograd keeps the weights that it has seen, so they can neither stream nor go into programs.
"""

from collections.abc import Iterable
from typing import Any

import torch

from hotplate.runtime.activations.planner import AutogradPlanner
from hotplate.runtime.context import ContextSlot, PlainContext
from hotplate.runtime.invocation import Invocation
from hotplate.runtime.partition import REST
from hotplate.runtime.retry import Retries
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


class AutogradContext(PlainContext):
    """One attempt at a forward on device copies that autograd connects to the user's weights."""

    def __init__(
        self,
        slot: ContextSlot,
        invocation: Invocation,
        prepared: PreparedModel,
        resources: Resources,
        retries: Retries,
        lora_groups: list[WeightGroup],
    ) -> None:
        super().__init__(slot, invocation, prepared.blocks, resources.eager_reason or _REASON)
        may_repeat = resources.backend.counts_activations and not retries.oom_count
        is_last = not (may_repeat and retries.is_repeatable())
        self._resources, self.planner = resources, AutogradPlanner(resources, evicts_all=is_last)
        own = [*prepared.groups.values()]
        if invocation.name:
            own = [prepared.groups[REST], *prepared.order.of(invocation)]
        self._groups = [*own, *lora_groups]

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
