"""Merging LoRAs into the device copy of a weight group. The user's own weights never change."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from hotplate.lora.low_rank import LowRankWeight, dequantized
from hotplate.weights.flatten import like
from hotplate.weights.group import WeightGroup

# Tensor cores work on multiples of this, and a rank of 1 would get a program of its own.
_RANK_MULTIPLE = 16

Factors = Mapping[WeightGroup, Sequence[torch.Tensor]]  # each group's tensors, on the device


class LoraTerm(NamedTuple):
    """One adapter's update to one layer. The integers are positions in the group `factors`."""

    factors: WeightGroup
    scale: float
    down: int
    up: int
    bias: int | None
    magnitude: int | None  # DoRA's


class LayerMerge(NamedTuple):
    """The updates to one layer. The integers are positions in the layer's weight group."""

    weight: int
    bias: int | None
    terms: tuple[LoraTerm, ...]
    is_quantized: bool

    @property
    def padded_rank(self) -> int:
        rank = sum(len(term.factors.sources[term.down]) for term in self.terms)
        return max(1, -(-rank // _RANK_MULTIPLE)) * _RANK_MULTIPLE


class _Update(NamedTuple):
    """The layer becomes `gain * weight + up @ down`, and `bias` is added to its own."""

    gain: torch.Tensor | None
    up: torch.Tensor
    down: torch.Tensor
    bias: torch.Tensor | None


@dataclass(frozen=True)
class LoraMerge:
    """The updates to one weight group, as its `Adaptation`. Equal ones give equal weights.

    Float weights are updated in place. A quantized one gets a low-rank branch beside it.
    """

    layers: tuple[LayerMerge, ...]
    factors: tuple[tuple[WeightGroup, int], ...]  # each with its revision

    @functools.cached_property
    def slots(self) -> set[int | None]:
        """The positions of the weights that `apply` changes."""
        biases = (x.bias for x in self.layers if any(term.bias is not None for term in x.terms))
        return {*biases, *(layer.weight for layer in self.layers)}

    def stand_ins(self, weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return `weights` with the types and shapes that `apply` gives them, without values."""
        result = list(weights)
        for layer in (layer for layer in self.layers if layer.is_quantized):
            weight, rank = weights[layer.weight], layer.padded_rank
            rows, columns = len(weight), weight.shape[1:].numel()
            result[layer.weight] = LowRankWeight.of(
                weight,
                torch.empty(rows, dtype=torch.float32, device="meta"),
                torch.empty(rank, columns, dtype=weight.dtype, device="meta"),
                torch.empty(rows, rank, dtype=weight.dtype, device="meta"),
            )
        return result

    def branch_bytes(self, weights: Sequence[torch.Tensor]) -> int:
        """Return how much device memory the low-rank branches add to `weights`."""
        branched = (w for w in self.stand_ins(weights) if isinstance(w, LowRankWeight))
        return sum(w.gain.nbytes + w.down.nbytes + w.up.nbytes for w in branched)

    def apply(self, weights: list[torch.Tensor], values: Factors, are_sources: bool) -> None:
        """Change `weights` in place. Where they `are_sources`, replace them with changed copies."""

        def writable(position: int) -> torch.Tensor:
            if are_sources:
                weights[position] = like(weights[position], weights[position].clone())
            return weights[position]

        for layer in self.layers:
            weight = weights[layer.weight]
            update = _combined(weight, layer.terms, values)
            if layer.is_quantized:
                weights[layer.weight] = like(
                    weight, _with_branch(weight, update, layer.padded_rank)
                )
            else:
                _merge(writable(layer.weight), update)
            if update.bias is not None and layer.bias is not None:
                writable(layer.bias).add_(update.bias)

    def layer_of(self, position: int) -> set[int]:
        """Return the positions of the weight and bias of the adapted layer at `position`."""
        return {i for x in self._at(position) for i in (x.weight, x.bias) if i is not None}

    def reapply(self, weights: list[torch.Tensor], position: int) -> None:
        """Merge into only the layer at `position`, whose weights are fresh copies."""
        device = weights[position].device
        values = {group: [each.to(device) for each in group.sources] for group, _ in self.factors}
        with torch.no_grad():
            LoraMerge(self._at(position), self.factors).apply(weights, values, are_sources=False)

    def _at(self, position: int) -> tuple[LayerMerge, ...]:
        return tuple(layer for layer in self.layers if position in (layer.weight, layer.bias))


def _combined(weight: torch.Tensor, terms: Sequence[LoraTerm], values: Factors) -> _Update:
    """Concatenate all terms into one low-rank update, so that the weight is rounded only once."""
    gain = bias = None
    ups: list[torch.Tensor] = []
    downs: list[torch.Tensor] = []
    for term in terms:
        factors = values[term.factors]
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
        return _Update(None, empty(len(weight), 0), empty(0, *weight.shape[1:]), None)
    up, down = (ups[0], downs[0]) if len(terms) == 1 else (torch.cat(ups, 1), torch.cat(downs))
    return _Update(gain, up, down, bias)


def _merge(weight: torch.Tensor, update: _Update) -> None:
    if weight.ndim == 2 and update.gain is None:
        weight.addmm_(update.up.to(weight.dtype), update.down.to(weight.dtype))
        return
    matrix = weight.flatten(1).to(torch.promote_types(weight.dtype, torch.float32), copy=True)
    if update.gain is not None:
        matrix *= update.gain[:, None]
    matrix.addmm_(update.up.to(matrix.dtype), update.down.flatten(1).to(matrix.dtype))
    weight.copy_(matrix.view(weight.shape))


def _with_branch(weight: torch.Tensor, update: _Update, rank: int) -> LowRankWeight:
    ones = torch.ones(len(weight), dtype=torch.float32, device=weight.device)
    down = update.down.new_zeros((rank, weight.shape[1:].numel()), dtype=weight.dtype)
    down[: len(update.down)] = update.down.movedim(1, -1).flatten(1)
    up = F.pad(update.up.to(weight.dtype), (0, rank - len(update.down)))
    return LowRankWeight.of(weight, ones if update.gain is None else update.gain.float(), down, up)
