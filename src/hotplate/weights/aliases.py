"""Whether anyone but hotplate can reach a tensor, going by the references to it and its storage.

This only works if our own references are known. So we keep the user's tensors in `Held` lists, and
use their bytes through `shadow`. A reference that is missed counts as the user's, and costs time.
"""

import itertools
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from hotplate.torch_private import base_of, is_borrowed, storage_users, tensor_users
from hotplate.weights.mapped import is_in_a_bundle


class _Token:
    """Is referred to as often as one tensor is in a `Held`, so Python does the counting."""

    __slots__ = ("__weakref__",)


_tokens: weakref.WeakValueDictionary[int, _Token] = weakref.WeakValueDictionary()
_shadows: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()


class Held(list[Any]):
    """A list whose references to tensors are known to be ours. Never change it."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        super().__init__(items)
        tensors = (item for item in self if issubclass(type(item), torch.Tensor))
        self._tokens = [_tokens.setdefault(id(tensor), _Token()) for tensor in tensors]

    def other_references(self, position: int) -> int:
        return sys.getrefcount(self[position]) - sys.getrefcount(_tokens[id(self[position])])


def on_storage(storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    empty = torch.empty(0, dtype=like.dtype, device=like.device)
    tensor = empty.set_(storage, like.storage_offset(), like.shape, like.stride())
    return tensor.conj().data if like.is_conj() else tensor


def shadow(tensor: torch.Tensor) -> torch.Tensor:
    """The same bytes behind a second storage, which keeps the first alive and counts as one user.

    It has a version counter of its own, even if `tensor` was made in inference mode.
    """
    if tensor.is_meta:
        return tensor.detach()
    storage = tensor.untyped_storage()
    second = _shadows.get(id(storage))
    if second is None or (second.data_ptr(), len(second)) != (storage.data_ptr(), len(storage)):
        second = _shadows[id(storage)] = storage[:]
    # Leaving inference mode turns gradients on, but nothing here asks for them.
    with torch.inference_mode(False):
        return on_storage(second, tensor)


def _storage_counts(tensor: torch.Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage_users(storage) - (id(storage) in _shadows), sys.getrefcount(storage)


def _base_references(view: torch.Tensor) -> int:
    return sys.getrefcount(base_of(view))


# Measured, since they differ between versions of torch and of Python.
with torch.inference_mode(False):
    _LONE_USERS, _LONE_REFERENCES = _storage_counts(torch.empty(1, device="cpu"))
    _UNNAMED_BASE = _base_references(torch.empty(2, device="cpu")[:1])


def aliased(tensors: Iterable[torch.Tensor]) -> set[int]:
    """The ids of those plain tensors whose bytes can be reached by other means than themselves."""
    groups: dict[int, dict[int, torch.Tensor]] = defaultdict(dict)
    for tensor in tensors:
        if tensor.numel() and not tensor.is_meta:
            groups[id(tensor.untyped_storage())][id(tensor)] = tensor
    return {key for group in groups.values() if _has_alias([*group.values()]) for key in group}


def _has_alias(sharers: Sequence[torch.Tensor]) -> bool:
    first = sharers[0]
    users, references = _storage_counts(first)
    ours = len(sharers) + _unnamed_bases(sharers)
    return (
        users >= _LONE_USERS + ours
        or references > _LONE_REFERENCES
        or any(tensor_users(tensor) > 1 for tensor in sharers)  # such as a running operation
        or (first.is_cpu and first.is_shared())
        or (len(sharers) > 1 and _overlap(sharers))
        or ((first.is_cpu or first.is_cuda) and _has_another_owner(first.untyped_storage()))
    )


def _has_another_owner(storage: torch.UntypedStorage) -> bool:
    """Such as the array that was given to `torch.from_numpy`."""
    return is_borrowed(storage) and not is_in_a_bundle(storage.data_ptr())


def _unnamed_bases(sharers: Sequence[torch.Tensor]) -> int:
    """A view, such as safetensors returns, keeps the tensor that it was taken from."""
    views = (t for t in sharers if base_of(t) is not None and _base_references(t) <= _UNNAMED_BASE)
    bases = Counter(id(base_of(view).untyped_storage()) for view in views)
    return min(1, bases[id(sharers[0].untyped_storage())])


def extent(tensor: torch.Tensor) -> int:
    """How many elements lie from the first to the last, gaps included."""
    return 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))


def _overlap(sharers: Sequence[torch.Tensor]) -> bool:
    """Tensors of one form are tied, and move together. One and its transpose could not."""
    forms = {(t.data_ptr(), t.dtype, t.shape, t.stride()): t for t in sharers}.values()
    spans = sorted((t.data_ptr(), t.data_ptr() + extent(t) * t.itemsize) for t in forms)
    return any(end > start for (_, end), (start, _) in itertools.pairwise(spans))
