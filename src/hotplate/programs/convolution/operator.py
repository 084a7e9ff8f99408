"""`hotplate::convolve`: a 3x3 convolution with the work before and after it, in one operator."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from hotplate.programs import operators
from hotplate.programs.convolution import algorithms, direct, winograd
from hotplate.programs.convolution.kernels import INPUT_KERNELS, OUTPUT_KERNELS
from hotplate.programs.convolution.strips import Geometry
from hotplate.programs.convolution.winograd import Prologue
from hotplate.programs.shared_kernel import SharedKernel
from hotplate.weights.derived import unkept


def convolve(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    outputs: int,
    padding: int,
    doubles: bool,
    scale: torch.Tensor | None = None,
    shift: torch.Tensor | None = None,
    activates: bool = False,
    embedding: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    shortcut: torch.Tensor | None = None,
    shortcut_bias: torch.Tensor | None = None,
    chooses_form: bool = True,
) -> torch.Tensor:
    """Return conv(double(silu(x * scale + shift))) + bias + embedding + residual, channels last.

    Args:
        x: Images, or videos. A video's frames are not padded, and only its bias is fused.
        weight: The layer's own, or one of its `algorithms.forms`.
        scale, shift, embedding: A value for each image and channel. None if it `doubles`.
        shortcut, shortcut_bias: Those of a 1x1 convolution, through which `residual` goes first.
        chooses_form: The caller keeps no form of this weight, so one is made for this call.
    """
    if chooses_form:
        shapes = tuple(weight.shape), x.dtype, tuple(x.shape)
        weight = unkept(weight, algorithms.forms(*shapes, padding, doubles))
    pixels, prologue = x.movedim(1, -1).contiguous(), Prologue(scale, shift, activates)
    added = None if shortcut is not None else residual
    if tile := algorithms.tile_of(weight, outputs, x.shape[1]):
        shape = _result_shape(x, weight.shape[2], outputs, padding, doubles)
        bias = x.new_zeros(outputs) if bias is None else bias
        bias = bias if embedding is None else bias + embedding.flatten(1)
        result = winograd.convolve(pixels, prologue, weight, tile, padding, bias, added, shape)
    else:
        result = direct.convolve(_applied(prologue, pixels), weight, bias, padding, doubles)
        for term in (embedding, added):
            if term is not None:
                result += term
    if shortcut is not None:
        direct.add_pointwise(result, residual, shortcut, shortcut_bias)
    return result


def _applied(prologue: Prologue, pixels: torch.Tensor) -> torch.Tensor:
    scale, shift, activates = prologue
    if scale is not None and shift is not None:
        pixels = torch.addcmul(shift, pixels, scale)
    return (F.silu(pixels, inplace=scale is not None) if activates else pixels).movedim(-1, 1)


def _result_shape(
    x: torch.Tensor, kernel_frames: int, outputs: int, padding: int, doubles: bool
) -> tuple[int, ...]:
    batch, _, *frames, height, width = x.shape
    sides = Geometry(batch, height, width, padding, doubles).output_sides
    return batch, *[each - kernel_frames + 1 for each in frames], *sides, outputs


def _fake(x: torch.Tensor, weight: torch.Tensor, bias: Any, *rest: Any) -> torch.Tensor:
    return x.new_empty(_result_shape(x, weight.shape[2], *rest[:3])).movedim(-1, 1)


def _kernels(given: dict[str, Any]) -> Iterator[SharedKernel]:
    x, weight = (given[name].meta["val"] for name in ("x", "weight"))
    for tile in algorithms.usable_tiles(weight.shape, x.dtype, given["doubles"]):
        yield from (INPUT_KERNELS[tile], OUTPUT_KERNELS[tile])


CONVOLVE = operators.define(
    "convolve(Tensor x, Tensor weight, Tensor? bias, int outputs, int padding, bool doubles, "
    "Tensor? scale=None, Tensor? shift=None, bool activates=False, Tensor? embedding=None, "
    "Tensor? residual=None, Tensor? shortcut=None, Tensor? shortcut_bias=None, "
    "bool chooses_form=True) -> Tensor",
    convolve,
    _fake,
    _kernels,
)
