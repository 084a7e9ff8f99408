"""Tells from reference counts whether anyone but hotplate can reach a tensor's memory.

This only works if our own references are known. So we keep the user's tensors in `Held` lists, and
use their bytes through `private_views`. A missed reference counts as the user's, and costs time.
"""

import contextlib
import itertools
import sys
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from hotplate.torch_private import base_of, is_borrowed, storage_users, tensor_users
from hotplate.weights.mapped import is_in_a_bundle


class _Token:
    """Counts how often one tensor is in a `Held` list, by its own reference count."""

    __slots__ = ("__weakref__",)


_tokens: weakref.WeakValueDictionary[int, _Token] = weakref.WeakValueDictionary()
_second_storages: weakref.WeakValueDictionary[int, torch.UntypedStorage]
_second_storages = weakref.WeakValueDictionary()


class Held(list[Any]):
    """A list whose references to tensors are known to be ours. Never change it."""

    def __init__(self, items: Iterable[Any]) -> None:
        super().__init__(items)
        # Most items of a long list are no tensors, so this filter runs no Python for each.
        are_tensors = map(issubclass, map(type, self), itertools.repeat(torch.Tensor))
        ids = map(id, itertools.compress(self, are_tensors))
        self._tokens = [_tokens.get(i) or _tokens.setdefault(i, _Token()) for i in ids]

    def other_references(self, position: int) -> int:
        """Count the references to one tensor from outside every `Held`."""
        return sys.getrefcount(self[position]) - sys.getrefcount(_tokens[id(self[position])])


def memory_of(tensor: torch.Tensor) -> Hashable:
    """Return a key that is equal for tied tensors: one object, or two views of the same bytes."""
    if hasattr(tensor, "__tensor_flatten__") or not (address := tensor.data_ptr()):
        return id(tensor)
    return tensor.device, address, tensor.dtype, tensor.shape, tensor.stride()


def in_inference_mode(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """`torch.inference_mode`, which is slow to enter, unless it is set that way already."""
    is_set = torch.is_inference_mode_enabled() == enabled
    return contextlib.nullcontext() if is_set else torch.inference_mode(enabled)


def on_storage(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    """Return a tensor on `storage` with the dtype, offset, shape and strides of `like`."""
    empty = torch.empty(0, dtype=like.dtype, device=like.device)
    tensor = empty.set_(storage, like.storage_offset(), like.shape, like.stride())
    return tensor.conj().data if like.is_conj() else tensor


def private_views(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Return views of the same bytes that `aliased` does not take for the user's aliases.

    Each is on a second storage, which keeps the first alive. It has a version counter of its own,
    even if its tensor was made in inference mode.
    """
    # Leaving inference mode turns gradients on, but nothing here asks for them.
    with in_inference_mode(False):
        return [t.detach() if t.is_meta else on_storage(_second_storage(t), t) for t in tensors]


def _second_storage(tensor: torch.Tensor) -> torch.UntypedStorage:
    storage = tensor.untyped_storage()
    second = _second_storages.get(id(storage))
    if second is None or (second.data_ptr(), len(second)) != (storage.data_ptr(), len(storage)):
        second = _second_storages[id(storage)] = storage[:]
    return second


def _storage_counts(tensor: torch.Tensor) -> tuple[int, int]:
    """Return how many tensors use a storage, and how many Python references it has."""
    storage = tensor.untyped_storage()
    return storage_users(storage) - (id(storage) in _second_storages), sys.getrefcount(storage)


def _base_references(view: torch.Tensor) -> int:
    return sys.getrefcount(base_of(view))


# Measured, since they differ between versions of torch and of Python.
with torch.inference_mode(False):
    _LONE_USERS, _LONE_REFERENCES = _storage_counts(torch.empty(1, device="cpu"))
    _UNNAMED_BASE = _base_references(torch.empty(2, device="cpu")[:1])


def aliased(tensors: Iterable[torch.Tensor]) -> set[int]:
    """Return the ids of the plain tensors whose bytes can be reached through something else."""
    groups: dict[int, dict[int, torch.Tensor]] = defaultdict(dict)
    for tensor in tensors:
        if tensor.numel() and not tensor.is_meta:
            groups[id(tensor.untyped_storage())][id(tensor)] = tensor
    return {key for group in groups.values() if _has_alias([*group.values()]) for key in group}


def _has_alias(sharers: Sequence[torch.Tensor]) -> bool:
    """Whether the storage of `sharers` has any user but them."""
    first = sharers[0]
    users, references = _storage_counts(first)
    ours = len(sharers) + _has_unnamed_base(sharers)
    return (
        users >= _LONE_USERS + ours
        or references > _LONE_REFERENCES
        or any(tensor_users(tensor) > 1 for tensor in sharers)  # such as a running operation
        or (first.is_cpu and first.is_shared())
        or (len(sharers) > 1 and _overlap(sharers))
        or ((first.is_cpu or first.is_cuda) and _has_another_owner(first.untyped_storage()))
    )


def _has_another_owner(storage: torch.UntypedStorage) -> bool:
    """Whether the memory belongs to an object, such as the array given to `torch.from_numpy`."""
    return is_borrowed(storage) and not is_in_a_bundle(storage.data_ptr())


def _has_unnamed_base(sharers: Sequence[torch.Tensor]) -> bool:
    """Whether a view, as from safetensors, keeps a base on their storage that nobody else has."""
    for tensor in sharers:
        is_unnamed = base_of(tensor) is not None and _base_references(tensor) <= _UNNAMED_BASE
        if is_unnamed and base_of(tensor).untyped_storage() is tensor.untyped_storage():
            return True
    return False


def extent(tensor: torch.Tensor) -> int:
    """How many elements lie from the first to the last, gaps included."""
    return 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))


def _overlap(sharers: Sequence[torch.Tensor]) -> bool:
    """Whether two of them share bytes without being tied, as a tensor and its transpose do."""
    forms = {(t.data_ptr(), t.dtype, t.shape, t.stride()): t for t in sharers}.values()
    spans = sorted((t.data_ptr(), t.data_ptr() + extent(t) * t.itemsize) for t in forms)
    return any(end > start for (_, end), (start, _) in itertools.pairwise(spans))
