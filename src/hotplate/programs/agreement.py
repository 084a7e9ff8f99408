"""Whether two computations gave the same tensors, within what rounding explains."""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch

# How far two right results may differ, as a share of what a block changes. Each rounds its
# intermediates at other points, and float32 convolutions may run in TF32.
_TOLERANCES = {
    torch.float32: 0.002,
    torch.float16: 0.01,
    torch.bfloat16: 0.04,
    torch.int8: 0.06,
    torch.float8_e4m3fn: 0.15,
}
_CHUNK = 1 << 22


def tolerance_for(dtypes: Iterable[torch.dtype]) -> float:
    """The relative error that the coarsest of `dtypes` explains."""
    return max(_TOLERANCES.get(dtype, 0.0) for dtype in (*dtypes, torch.float32))


def disagreement(
    results: Sequence[torch.Tensor],
    expected: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor] = (),
    tolerance: float | None = None,
    noise: Sequence[float] = (),
) -> str | None:
    """Say how `results` differ from `expected`, as "by 0.3, where 0.01 is allowed". None: agreed.

    The error is measured against what was changed in `inputs`, since a residual stream dwarfs what
    one block adds to it. `tolerance` defaults to that of the tensors' own dtypes, and `noise` is a
    further error to allow in each. Any value may stand where `expected` is NaN or infinite, except
    that an infinity must stay one or at least be huge. It waits for the device, and works on the
    host.
    """
    if len(results) != len(expected):
        return f"in giving {len(results)} tensors and not {len(expected)}"
    if tolerance is None:
        tolerance = tolerance_for(tensor.dtype for tensor in (*expected, *inputs))
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        if (result.shape, result.dtype) != (wanted.shape, wanted.dtype):
            return f"in giving {_form(result)} and not {_form(wanted)}"
        error, limit = distance(result, wanted), noise[index] if noise else 0.0
        if error > limit and (wanted.is_floating_point() or wanted.is_complex()):
            size = math.hypot(*(float(c.nan_to_num(0, 0, 0).norm()) for c in _chunks(wanted)))
            change = min([size, *(distance(x, wanted) for x in inputs if _is_alike(x, wanted))])
            # Each of a block's sums into the stream rounds it once.
            limit += tolerance * change + 2 * torch.finfo(wanted.dtype).eps * size
        if math.isinf(error):
            return "in which of its values are finite"
        if error > limit:
            return f"by {error:.3g}, where {limit:.3g} is allowed"
    return None


def distance(result: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference where `expected` is finite. Infinite if `result` is not there."""
    total = 0.0
    for ours, theirs in zip(_chunks(result), _chunks(expected), strict=True):
        difference = ours - theirs
        if not math.isfinite(squares := float(difference.square().sum())):
            # A mask must keep its infinities. A sum that overflowed may be just in range instead.
            is_lost = theirs.isinf() & (ours * theirs.sign() < torch.finfo(torch.float16).max / 2)
            squares = float(difference[theirs.isfinite()].square().sum())
            if is_lost.any() or not math.isfinite(squares):
                return math.inf
        total += squares
    return math.sqrt(total)


def _chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    tensor = tensor.detach().cpu()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return (chunk.double() for chunk in tensor.flatten().split(_CHUNK))


def _is_alike(given: torch.Tensor, expected: torch.Tensor) -> bool:
    """Whether `expected` may be `given` plus a change, as in a residual stream."""
    are_floats = given.is_floating_point() and expected.is_floating_point()
    return are_floats and given.shape == expected.shape


def _form(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
