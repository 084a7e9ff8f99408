"""Makes a flat buffer the storage of the user's own tensors, so that the host holds them once."""

import weakref
from collections.abc import Sequence

import torch

from hotplate.torch_private import can_set_data
from hotplate.weights.aliases import aliased, in_inference_mode, memory_of, on_storage
from hotplate.weights.flat_buffer import FlatBuffer
from hotplate.weights.flatten import flatten, leaves_of, like, rebuild
from hotplate.weights.tracked import TrackedWeights

# Two models may share a tensor. It lives in the first one's buffer, and the other copies it.
_homes: weakref.WeakValueDictionary[int, FlatBuffer] = weakref.WeakValueDictionary()


def aliased_payloads(group: TrackedWeights) -> set[int]:
    """The ids of the plain tensors that must stay where they are, so that aliases keep working."""
    return aliased([leaf for payload in group.payloads for leaf in leaves_of(payload)])


def relocate(
    group: TrackedWeights, data: Sequence[torch.Tensor], old: FlatBuffer | None, new: FlatBuffer
) -> int:
    """Point the group's payloads at `new`, which holds a copy of `data`, their plain tensors.

    Return how many tensors were left out for the sake of their aliases.
    """
    left, moves = aliased_payloads(group), {}
    for tensor, copy in zip(data, new.tensors, strict=True):
        if _homes.get(tensor.data_ptr()) in (None, old):
            # With a storage object of its own, whose users are then only the user's.
            moves[memory_of(tensor)] = copy.untyped_storage()[:], copy
            _homes[copy.data_ptr()] = new

    def moved(leaf: torch.Tensor) -> torch.Tensor:
        with in_inference_mode(leaf.is_inference()):
            return on_storage(*moves[memory_of(leaf)]) if leaf.numel() else leaf.detach().cpu()

    replacements: dict[int, torch.Tensor] = {}
    for position, payload in enumerate(group.payloads):
        leaves: list[torch.Tensor] = []
        wrapper = flatten(payload, leaves)
        movable = [
            t for t in leaves if id(t) not in left and (memory_of(t) in moves or not t.numel())
        ]
        # A subclass records its device, and some backends refuse data from another.
        if payload.is_cpu or (not wrapper and movable and can_set_data(payload, moved(payload))):
            for leaf in movable:
                leaf.data = moved(leaf)
        elif len(movable) == len(leaves) and position not in group.monitor.reachable:
            with torch.inference_mode(False):
                fresh = like(payload, rebuild(wrapper, map(moved, leaves)))
            table, name = group.slots[position]
            table[name] = replacements.setdefault(id(payload), fresh)
    return len(left)
