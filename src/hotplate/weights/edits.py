"""Noticing that a weight was edited, however that was done."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from hotplate.torch_private import TENSOR_DATA, version

_MARK = "_hotplate_counts_edits"
_SAMPLES = 8


def _data(parameter: nn.Parameter) -> torch.Tensor:
    return parameter.detach() if _MARK in vars(parameter) else TENSOR_DATA.__get__(parameter)


def count_edits(tensor: torch.Tensor) -> None:
    """Make `tensor.data[...] = x` move the version counter, as other in-place writes do.

    `.data` hands out an alias with a counter of its own, and no sample can find one changed row.
    A subclass of Parameter cannot do this, since `nn.Parameter(weight)` refuses subclasses.
    """
    if type(tensor) is nn.Parameter:
        if "data" not in vars(nn.Parameter):
            nn.Parameter.data = property(_data, TENSOR_DATA.__set__)  # type: ignore[assignment]
        setattr(tensor, _MARK, True)


def stamp(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """Changes when a tensor is written through torch, or is given other data."""
    return [(tensor.data_ptr(), version(tensor), tensor.stride()) for tensor in tensors]


class Sample:
    """A few words of each host tensor, for bulk writes that go around torch, as numpy's do."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._windows = [_window(t) for t in tensors if t.is_cpu and t.numel()]
        self.retake()

    def retake(self) -> None:
        self._taken = self._take()

    def _take(self) -> bytes:
        return b"".join([window.tobytes() for window in self._windows])

    def changed(self) -> bool:
        return self._take() != self._taken


def _window(tensor: torch.Tensor) -> np.ndarray:
    extent = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    elements = tensor.detach().as_strided((extent,), (1,)).view(torch.uint8).view(extent, -1)
    return elements.numpy()[:: extent // _SAMPLES | 1]


class Snapshot:
    """Some tensors' data as it is now. Holding it keeps its address from being used again."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.data = [tensor.detach() for tensor in tensors]
        self._stamp, self._sample = stamp(self.data), Sample(self.data)

    def is_of(self, tensors: Sequence[torch.Tensor]) -> bool:
        return stamp(tensors) == self._stamp and not self._sample.changed()
