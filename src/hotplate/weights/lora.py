"""What LoRAs make of a unit's device weights. The sources are never touched."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from hotplate.weights.branch import BranchedWeight, dequantized

if TYPE_CHECKING:
    from hotplate.weights.group import WeightGroup

# Tensor cores work on multiples of this, and a rank of 1 would get a program of its own.
_RANK_STEP = 16

Fetched = Mapping["WeightGroup", Sequence[torch.Tensor]]


class Term(NamedTuple):
    """One adapter's share in one layer. The numbers are positions among the slots of `factors`."""

    factors: "WeightGroup"
    scale: float
    down: int
    up: int
    bias: int | None
    magnitude: int | None  # DoRA's


class Target(NamedTuple):
    """A layer, by the positions of its weight and bias among its unit's slots."""

    weight: int
    bias: int | None
    terms: tuple[Term, ...]
    is_quantized: bool

    @property
    def padded_rank(self) -> int:
        rank = sum(len(term.factors.sources[term.down]) for term in self.terms)
        return max(1, -(-rank // _RANK_STEP)) * _RANK_STEP


class _Sum(NamedTuple):
    """The layer becomes `gain * weight + up @ down`, and `bias` is added to its own."""

    gain: torch.Tensor | None
    up: torch.Tensor
    down: torch.Tensor
    bias: torch.Tensor | None


@dataclass(frozen=True)
class Adaptation:
    """Equal adaptations give equal weights."""

    targets: tuple[Target, ...]
    factors: tuple[tuple["WeightGroup", int], ...]  # each with its revision

    @functools.cached_property
    def slots(self) -> set[int | None]:
        biases = (t.bias for t in self.targets if any(term.bias is not None for term in t.terms))
        return {*biases, *(target.weight for target in self.targets)}

    def stand_ins(self, weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """`weights` in the forms that `apply` gives them, without the values."""
        result = list(weights)
        for target in (target for target in self.targets if target.is_quantized):
            weight, rank = weights[target.weight], target.padded_rank
            rows, columns = len(weight), weight.shape[1:].numel()
            result[target.weight] = BranchedWeight.of(
                weight,
                torch.empty(rows, dtype=torch.float32, device="meta"),
                torch.empty(rank, columns, dtype=weight.dtype, device="meta"),
                torch.empty(rows, rank, dtype=weight.dtype, device="meta"),
            )
        return result

    def branch_bytes(self, weights: Sequence[torch.Tensor]) -> int:
        branched = (w for w in self.stand_ins(weights) if isinstance(w, BranchedWeight))
        return sum(w.gain.nbytes + w.down.nbytes + w.up.nbytes for w in branched)

    def apply(self, weights: list[torch.Tensor], fetched: Fetched, are_sources: bool) -> None:
        """Change `weights` in place. Where they `are_sources`, replace them with changed copies."""

        def writable(position: int) -> torch.Tensor:
            if are_sources:
                weights[position] = like(weights[position], weights[position].clone())
            return weights[position]

        for target in self.targets:
            weight = weights[target.weight]
            total = _sum(weight, target.terms, fetched)
            if target.is_quantized:
                weights[target.weight] = like(weight, _branched(weight, total, target.padded_rank))
            else:
                _merge(writable(target.weight), total)
            if total.bias is not None and target.bias is not None:
                writable(target.bias).add_(total.bias)


def like(weight: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """`data` as a parameter, if `weight` is one."""
    return nn.Parameter(data, weight.requires_grad) if isinstance(weight, nn.Parameter) else data


def _sum(weight: torch.Tensor, terms: Sequence[Term], fetched: Fetched) -> _Sum:
    """All terms as one product, so that a weight is rounded once."""
    gain = bias = None
    ups: list[torch.Tensor] = []
    downs: list[torch.Tensor] = []
    for term in terms:
        factors = fetched[term.factors]
        ups.append(factors[term.up].flatten(1) * term.scale)
        downs.append(factors[term.down])
        if term.magnitude is not None:
            # As in peft, the norm is of this adapter alone, and it scales the earlier ones too.
            alone = dequantized(weight).flatten(1).clone()
            alone.addmm_(ups[-1].float(), downs[-1].flatten(1).float())
            own = factors[term.magnitude].flatten() / torch.linalg.vector_norm(alone, dim=1)
            gain = own if gain is None else gain * own
            ups = [up * own[:, None] for up in ups]
            bias = None if bias is None else bias * own
        if term.bias is not None:
            added = factors[term.bias] * term.scale * (1 if term.magnitude is None else own)
            bias = added if bias is None else bias + added
    if not terms:
        empty = functools.partial(torch.empty, dtype=weight.dtype, device=weight.device)
        return _Sum(None, empty(len(weight), 0), empty(0, *weight.shape[1:]), None)
    up, down = (ups[0], downs[0]) if len(terms) == 1 else (torch.cat(ups, 1), torch.cat(downs))
    return _Sum(gain, up, down, bias)


def _merge(weight: torch.Tensor, total: _Sum) -> None:
    if weight.ndim == 2 and total.gain is None:
        weight.addmm_(total.up.to(weight.dtype), total.down.to(weight.dtype))
        return
    matrix = weight.flatten(1).to(torch.promote_types(weight.dtype, torch.float32), copy=True)
    if total.gain is not None:
        matrix *= total.gain[:, None]
    matrix.addmm_(total.up.to(matrix.dtype), total.down.flatten(1).to(matrix.dtype))
    weight.copy_(matrix.view(weight.shape))


def _branched(weight: torch.Tensor, total: _Sum, rank: int) -> BranchedWeight:
    ones = torch.ones(len(weight), dtype=torch.float32, device=weight.device)
    down = total.down.new_zeros((rank, weight.shape[1:].numel()), dtype=weight.dtype)
    down[: len(total.down)] = total.down.movedim(1, -1).flatten(1)
    up = F.pad(total.up.to(weight.dtype), (0, rank - len(total.down)))
    return BranchedWeight.of(weight, ones if total.gain is None else total.gain.float(), down, up)
