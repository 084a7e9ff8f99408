"""Lists the forms in which a program can take each weight that it does not take as it is."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from hotplate.programs.call import BlockCall
from hotplate.programs.convolution import algorithms
from hotplate.programs.guards import evaluated
from hotplate.programs.interface import Interface
from hotplate.programs.matmul import linear
from hotplate.torch_private import onednn
from hotplate.weights.derived import Derivation


def weight_forms(interface: Interface, call: BlockCall) -> dict[int, Sequence[Derivation]]:
    """Return the forms for calls of these sizes, fastest first, by the weight's position."""
    forms: dict[int, Sequence[Derivation]] = {}
    weights = list(call.weights.forms)
    for position in interface.widenings:
        weights[position] = weights[position]._replace(dtype=torch.float32)
    for position, image_shape, padding, doubles in interface.convolutions:
        dtype, shape, _ = weights[position]
        image = tuple(evaluated(image_shape, call.sizes))
        forms[position] = algorithms.forms(shape, dtype, image, padding, doubles)
    for position, *sides, groups, image_shape in interface.packings:
        dtype, shape, _ = weights[position]
        # A layout that was chosen for another image may be converted in every call.
        geometry = *map(tuple, sides), groups, tuple(evaluated(image_shape, call.sizes))
        nbytes = math.prod(shape) * dtype.itemsize
        forms[position] = [Derivation(_packed, geometry, nbytes, is_optional=True)]
    for position, input_shape, strassen in interface.matrices:
        dtype, (outputs, _), _ = weights[position]
        shape = tuple(evaluated(input_shape, call.sizes))
        forms[position] = linear.forms(dtype, outputs, shape, strassen)
    for position in interface.widenings:
        plain = Derivation(torch.Tensor.float, (), 4 * math.prod(weights[position].shape))
        forms[position] = [*map(_from_16_bits, forms.get(position, ()))] or [plain]
    return forms


def _from_16_bits(form: Derivation) -> Derivation:
    return form._replace(make=_of_float32, arguments=(form,), is_optional=False)


def _of_float32(weight: torch.Tensor, form: Derivation) -> torch.Tensor:
    return form.of(weight.float())


def _packed(weight: torch.Tensor, *geometry: Any) -> torch.Tensor:
    return onednn.pack_convolution(weight, *geometry)
