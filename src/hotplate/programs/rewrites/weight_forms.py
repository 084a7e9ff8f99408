"""Lists the forms in which a program can take each weight that it does not take as it is."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from hotplate.programs.call import BlockCall
from hotplate.programs.guards import evaluated
from hotplate.programs.interface import Interface
from hotplate.programs.rewrites.upsampling import folded
from hotplate.torch_private import onednn
from hotplate.weights.derived import Derivation


def weight_forms(interface: Interface, call: BlockCall) -> dict[int, Sequence[Derivation]]:
    """Return the forms for calls of these sizes, fastest first, by the weight's position."""

    def nbytes(position: int) -> int:
        dtype, shape, _ = call.weights.forms[position]
        taps = math.prod(shape) * 16 // 9 if position in interface.foldings else math.prod(shape)
        return taps * dtype.itemsize

    forms = {position: Derivation(folded, (), nbytes(position)) for position in interface.foldings}
    for position, padding, stride, dilation, groups, image_shape in interface.packings:
        # A layout that was chosen for another image may be converted in every call.
        image = tuple(evaluated(image_shape, call.sizes))
        geometry = tuple(padding), tuple(stride), tuple(dilation), groups, image
        folds = position in interface.foldings
        forms[position] = Derivation(_packed, (folds, *geometry), nbytes(position), not folds)
    return {position: [form] for position, form in forms.items()}


def _packed(weight: torch.Tensor, folds: bool, *geometry: Any) -> torch.Tensor:
    return onednn.pack_convolution(folded(weight) if folds else weight, *geometry)
