"""Turns a block's weights and a call's tensors into the list that a program takes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hotplate.programs.call import BlockCall
from hotplate.programs.interface import Interface
from hotplate.programs.rewrites.weight_forms import weight_forms
from hotplate.weights.derived import DerivedWeights, unkept
from hotplate.weights.layout import conform, stacked

# A weight that is derived may be left as a function, or each CPU graph would keep a copy of it.
LazyWeights = Sequence[torch.Tensor | Callable[[], torch.Tensor]]


class InputPlan:
    """How one program takes the inputs of calls with the same sizes. It is worked out once."""

    def __init__(self, interface: Interface, call: BlockCall) -> None:
        self._strides = call.strides()
        self._forms, self._stacks = weight_forms(interface, call), interface.stacks

    def weights(self, leaves: list[torch.Tensor], derived: DerivedWeights | None) -> LazyWeights:
        """Return the block's plain weights, packed, folded and stacked as the program wants."""
        if not (self._forms or self._stacks):
            return leaves
        weights: dict[int, Any] = dict(enumerate(leaves))
        get = derived.get if derived else unkept
        for position, forms in self._forms.items():
            weights[position] = functools.partial(get, leaves[position], forms)
        for first, *others in self._stacks:
            weights[first] = stacked([leaves[first], *map(weights.pop, others)])
        return list(weights.values())

    def inputs(self, weights: LazyWeights, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return a new list of all that the program takes."""
        ready = [weight() if callable(weight) else weight for weight in weights]
        # A program trusts strides and alignment blindly, and would give wrong numbers.
        return [*ready, *map(conform, tensors, self._strides)]
