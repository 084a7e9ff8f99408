"""Judging rewritten programs against the plain one, on a block's real inputs and weights."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import fx

from hotplate.programs import timing
from hotplate.programs.failures import is_out_of_memory, reason_for
from hotplate.weights.layout import same_order

Run = Callable[[], list[torch.Tensor]]
# How far two right programs may differ, as a share of what the block changes. Each rounds its
# intermediates at other points, and float32 convolutions may run in TF32.
_TOLERANCES = {
    torch.float32: 0.002,
    torch.float16: 0.01,
    torch.bfloat16: 0.04,
    torch.int8: 0.06,
    torch.float8_e4m3fn: 0.15,
}
_FASTER = 0.99
_CHUNK = 1 << 22


class Inconclusive(Exception):
    """An accident of this call, which says nothing about the programs."""


class Outcome(NamedTuple):
    winner: int | None  # None for the plain program
    reasons: dict[int, str]  # why each of the others lost


def tolerance_of(graph: fx.Graph) -> float:
    """That of the coarsest format in which the graph computes."""
    results = (node.meta.get("val") for node in graph.nodes if node.op == "call_function")
    dtypes = {result.dtype for result in results if isinstance(result, torch.Tensor)}
    return max(_TOLERANCES.get(dtype, 0.0) for dtype in dtypes | {torch.float32})


def hold_trial(
    plain: Run,
    rivals: Sequence[Run],
    inputs: Sequence[torch.Tensor],
    tolerance: float,
    device: torch.device,
) -> Outcome:
    """A later rival must beat the best before it. Only the plain program's errors are raised."""
    # Results wait on the host, so that a trial needs no more device memory than its programs.
    expected, given = _results(plain), [tensor.cpu() for tensor in inputs]
    allowed = [_allowed_error(result.values, given, tolerance) for result in expected]
    if any(result.values.isnan().any() for result in expected):
        raise Inconclusive
    reasons = {}
    for index, rival in enumerate(rivals):
        shortages = _shortages(device)
        try:
            if fault := _fault(_results(rival), expected, allowed):
                reasons[index] = fault
        except RuntimeError as error:
            if is_out_of_memory(error) or _shortages(device) > shortages:
                raise Inconclusive from error
            reasons[index] = reason_for(error, "running")
    sound = [index for index in range(len(rivals)) if index not in reasons]
    if not sound:
        return Outcome(None, reasons)
    try:
        best, *times = timing.seconds([plain, *(rivals[index] for index in sound)], device)
    except RuntimeError as error:
        raise Inconclusive from error
    winner = None
    for index, time in zip(sound, times, strict=True):
        if time < _FASTER * best:
            winner, best = index, time
    for index, time in zip(sound, times, strict=True):
        if index != winner:
            reasons[index] = f"it was not faster: {time * 1e3:.3g} ms against {best * 1e3:.3g}"
    return Outcome(winner, reasons)


def _shortages(device: torch.device) -> int:
    """On torch 2.11 a program's error does not say that memory ran out."""
    return torch.cuda.memory_stats(device).get("num_ooms", 0) if device.type == "cuda" else 0


class _Result(NamedTuple):
    values: torch.Tensor
    stride: tuple[int, ...]


def _results(run: Run) -> list[_Result]:
    return [_Result(output.cpu(), output.stride()) for output in run()]


def _allowed_error(
    expected: torch.Tensor, inputs: Sequence[torch.Tensor], tolerance: float
) -> float:
    """A residual stream dwarfs what one block adds to it, and would hide that this is wrong."""
    if not expected.is_floating_point():
        return 0.0
    size = _distance(expected, None)
    alike = (x for x in inputs if x.shape == expected.shape and x.is_floating_point())
    change = min([size, *(_distance(expected, x) for x in alike)])
    return tolerance * change + torch.finfo(expected.dtype).eps * size


def _fault(results: list[_Result], expected: list[_Result], allowed: list[float]) -> str | None:
    for (result, stride), (wanted, wanted_stride), limit in zip(
        results, expected, allowed, strict=True
    ):
        is_alike = (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        if not is_alike or not same_order(result.shape, stride, wanted_stride):
            return "its result is laid out differently from the plain program's"
        error = _distance(result, wanted)
        if not error <= limit or not torch.equal(result.isinf(), wanted.isinf()):
            return (
                f"it disagrees with the plain program: by {error:.3g}, where {limit:.3g} is allowed"
            )
    return None


def _distance(first: torch.Tensor, second: torch.Tensor | None) -> float:
    """The norm of the difference, with infinities, as in a mask, left out."""

    def chunks(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
        return (
            (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten().split(_CHUNK)
        )

    def finite(chunk: torch.Tensor) -> torch.Tensor:
        return chunk.double().nan_to_num(torch.nan, 0, 0)

    differences = map(finite, chunks(first))
    if second is not None:
        differences = map(torch.sub, differences, map(finite, chunks(second)))
    return sum(float(difference.square().sum()) for difference in differences) ** 0.5
