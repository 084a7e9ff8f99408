"""Comparing programs with a block's own code and with one another, on real inputs and weights."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import fx

from hotplate.programs import timing
from hotplate.programs.agreement import disagreement, distance, tolerance_for
from hotplate.programs.arguments import Uncompilable
from hotplate.programs.failures import is_out_of_memory, reason_for

if TYPE_CHECKING:
    from hotplate.programs.graphs import Capturer

Native = Callable[[list[torch.Tensor]], list[torch.Tensor]]
Run = Callable[[], list[torch.Tensor]]
_FASTER = 0.99
# A tolerance is worth about this many roundings.
_ROUNDINGS = 5


class Inconclusive(Uncompilable):
    """An accident of this call, which says nothing about the programs."""


class Evidence(NamedTuple):
    """One real call of a block. Both functions return every tensor that it gives back."""

    tensors: list[torch.Tensor]
    eager: Callable[[list[torch.Tensor]], list[torch.Tensor]]
    run: Callable[[Native, dict[str, Any]], list[torch.Tensor]]  # a program, and its interface


def tolerance_of(graph: fx.Graph) -> float:
    """That of the coarsest format in which the graph computes."""
    results = (node.meta.get("val") for node in graph.nodes if node.op == "call_function")
    return tolerance_for(result.dtype for result in results if isinstance(result, torch.Tensor))


class Reference:
    """What the block's own code gives. It waits on the host, and so takes no device memory."""

    def __init__(self, evidence: Evidence, tolerance: float) -> None:
        self._evidence, self._tolerance = evidence, tolerance
        self._expected = self._eager(evidence.tensors)
        if any(each.is_floating_point() and each.isnan().any() for each in self._expected):
            raise Inconclusive("its own code gives NaN, so its program cannot be checked yet")

    def fault(self, results: Sequence[torch.Tensor]) -> str:
        """How `results` differ by more than rounding explains. Empty if they agree."""
        compared = results, self._expected, self._evidence.tensors, self._tolerance
        # Some trained blocks magnify rounding, which only running them again can show.
        found = disagreement(*compared) and disagreement(*compared, self._noise)
        return f"its program disagrees with its own code {found}" if found else ""

    def _eager(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        try:
            return [result.cpu() for result in self._evidence.eager(tensors)]
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise Inconclusive(reason_for(error, "checking its program")) from error

    @functools.cached_property
    def _noise(self) -> list[float]:
        """Twice what each result moves by, when every input moves by a rounding."""
        generator, step = torch.Generator().manual_seed(0), self._tolerance / _ROUNDINGS
        given = self._evidence.tensors
        shaken = [_shaken(tensor, step, generator) for tensor in given]
        noise = []
        for moved, expected in zip(self._eager(shaken), self._expected, strict=True):
            # A residual stream hands the movement on, which is no sign of magnifying it.
            handed_on = (
                distance(moved.float() - new.cpu(), expected.float() - old.cpu())
                for new, old in zip(shaken, given, strict=True)
                if new is not old and new.shape == expected.shape and expected.is_floating_point()
            )
            least = min([distance(moved, expected), *handed_on])
            noise.append(2 * least if math.isfinite(least) else 0.0)
        return noise


def _shaken(tensor: torch.Tensor, step: float, generator: torch.Generator) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    # Towards zero, so that a mask's lowest value does not overflow.
    factors = 1 - 2 * step * torch.rand(tensor.shape, generator=generator, device="cpu")
    return torch.empty_like(tensor).copy_((tensor.cpu().float() * factors).to(tensor.dtype))


def race(
    plain: Run, rivals: Sequence[Run], device: torch.device, capturer: "Capturer | None"
) -> list[str]:
    """Why each rival has lost, or "" for the winner. A later one must beat the best before it."""
    best, *times = timing.seconds(timing.as_replays([plain, *rivals], capturer), device)
    winner = None
    for index, time in enumerate(times):
        if time < _FASTER * best:
            winner, best = index, time
    return [
        ""
        if index == winner
        else f"it was not faster: {time * 1e3:.3g} ms against {best * 1e3:.3g}"
        for index, time in enumerate(times)
    ]
