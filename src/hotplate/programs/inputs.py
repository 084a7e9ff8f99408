"""Turns a block's weights and a call's tensors into the list that a program takes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hotplate.programs.call import BlockCall
from hotplate.programs.guards import evaluated
from hotplate.programs.interface import Interface
from hotplate.programs.rewrites.cpu.onednn import packed
from hotplate.programs.rewrites.upsampling import folded
from hotplate.weights.layout import Prepacking, conform, stacked

# A weight that is derived may be left as a function, or each CPU graph would keep a copy of it.
LazyWeights = Sequence[torch.Tensor | Callable[[], torch.Tensor]]


class InputPlan:
    """How one program takes the inputs of calls with the same sizes. It is worked out once."""

    def __init__(self, interface: Interface, call: BlockCall) -> None:
        self._strides = call.strides()
        self._foldings, self._stacks = interface.foldings, interface.stacks
        # By the weight's position: the arguments with which oneDNN packs it.
        self._packings: dict[int, list[Any]] = {
            position: [*geometry, list(evaluated(image_shape, call.sizes))]
            for position, *geometry, image_shape in interface.packings
        }

    def weights(self, leaves: list[torch.Tensor], prepacking: Prepacking) -> LazyWeights:
        """Return the block's plain weights, packed, folded and stacked as the program wants."""
        if not (self._packings or self._foldings or self._stacks):
            return leaves
        weights: dict[int, Any] = dict(enumerate(leaves))
        to_fold = dict.fromkeys(self._foldings, folded)
        for position, geometry in (
            self._packings.items() if prepacking is not Prepacking.NOTHING else ()
        ):
            if prepacking is Prepacking.ALL or position not in to_fold:
                fold = to_fold.pop(position, None)
                weights[position] = functools.partial(packed, leaves[position], geometry, fold)
        for position in to_fold:
            fold = functools.partial(folded, leaves[position])
            weights[position] = fold() if prepacking is Prepacking.ALL else fold
        for first, *others in self._stacks:
            weights[first] = stacked([leaves[first], *map(weights.pop, others)])
        return list(weights.values())

    def inputs(self, weights: LazyWeights, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return a new list of all that the program takes."""
        ready = [weight() if callable(weight) else weight for weight in weights]
        # A program trusts strides and alignment blindly, and would give wrong numbers.
        return [*ready, *map(conform, tensors, self._strides)]
