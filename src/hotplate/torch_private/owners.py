"""Whether a storage's memory is borrowed from an object that someone else can still reach.

torch does not tell: a storage from `from_numpy` looks like one from `torch.load`. But its native
`DataPtr` has a deleter, whose context holds that object. Where these lie is measured on samples.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

# A `StorageImpl` starts with a vtable, counts and three words of `DataPtr`. A context has a pointer
# and a `std::function`, which takes at least four words.
_Words = ctypes.c_size_t * 5


def _words(address: int) -> list[int]:
    return list(_Words.from_address(address))


def _layout() -> tuple[int, int]:
    """The positions of the deleter and its context. A slice's context is the whole storage."""
    whole = torch.UntypedStorage(1, device="cpu")
    part = whole[:]
    words = _words(part._cdata)
    data, context = words.index(part.data_ptr()), words.index(whole._cdata)
    return data + 2 if context == data + 1 else data + 1, context


_DELETER, _CONTEXT = _layout()


def _deleter(storage: torch.UntypedStorage) -> int:
    return _words(storage._cdata)[_DELETER]


def _context(storage: torch.UntypedStorage) -> list[int]:
    return _words(_words(storage._cdata)[_CONTEXT])


class _Wrapping:
    """One of torch's ways to wrap an object's memory, known by the function in its context."""

    def __init__(self, wrap: Callable[[Any], torch.Tensor]) -> None:
        arrays = [np.empty(1, np.float32) for _ in range(2)]
        storages = [wrap(array).untyped_storage() for array in arrays]
        first, second = map(_context, storages)
        self.deleter = _deleter(storages[0])
        self._owner = first.index(id(arrays[0])) if id(arrays[0]) in first else None
        self._marks = {i: word for i, word in enumerate(first) if word == second[i]}

    def owner_of(self, storage: torch.UntypedStorage) -> Any:
        """None if `storage` was made in another way."""
        if self._owner is None or _deleter(storage) != self.deleter:
            return None
        context = _context(storage)
        if any(self._marks.values()) and all(context[i] == self._marks[i] for i in self._marks):
            return ctypes.cast(context[self._owner], ctypes.py_object).value
        return None


_WRAPPINGS = [
    _Wrapping(torch.from_numpy),
    _Wrapping(torch.from_dlpack),
    _Wrapping(lambda array: torch.frombuffer(array, dtype=torch.float32)),
]
_DELETERS = {each.deleter for each in _WRAPPINGS}


def is_borrowed(storage: torch.UntypedStorage) -> bool:
    """False where only `storage` has the owner, as after safetensors has read a file."""
    if storage.resizable() or _deleter(storage) not in _DELETERS:
        return False
    unshared = bytearray()
    for wrapping in _WRAPPINGS:
        owner = wrapping.owner_of(storage)
        if type(owner) is bytearray or (type(owner) is np.ndarray and owner.flags.owndata):
            return sys.getrefcount(owner) > sys.getrefcount(unshared) + 1
    return True
