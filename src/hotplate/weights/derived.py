"""Derived weights: other forms of a weight that a program takes, such as oneDNN's or Winograd's."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from hotplate.torch_private import version
from hotplate.weights.flat_buffer import forget_pages_of
from hotplate.weights.layout import Prepacking

_DERIVED = "_hotplate_derived"


class Derivation(NamedTuple):
    """One form in which a program can take a weight. Equal ones give equal tensors.

    A program lists a weight's forms, fastest first. The last must do wherever no other fits.
    """

    make: Callable[..., torch.Tensor]  # a module's function, called as `make(weight, *arguments)`
    arguments: tuple[Any, ...]  # hashable
    nbytes: int  # of the result, as far as it can be told beforehand
    is_optional: bool = False  # the weight itself gives the same bits, only more slowly
    pays_each_call: bool = False  # even if made anew in every call, it beats the forms after it

    def of(self, weight: torch.Tensor) -> torch.Tensor:
        return self.make(weight, *self.arguments)


def derived(
    weight: torch.Tensor, forms: Sequence[Derivation], prepacking: Prepacking
) -> torch.Tensor:
    """Return the best of `forms` that there is room for. It lives as long as `weight`."""
    room = weight.nbytes if prepacking is Prepacking.SAME_SIZE else 0
    for form in forms:
        if prepacking is Prepacking.ALL or form.nbytes <= room:
            return _kept(weight, form)
        if form.pays_each_call:
            break
    return weight if form.is_optional else form.of(weight)


def _kept(weight: torch.Tensor, form: Derivation) -> torch.Tensor:
    cache = vars(weight)
    # A hook may edit it in mid-forward. oneDNN chooses a layout by the number of threads too.
    state = weight.data_ptr(), version(weight), form, torch.get_num_threads()
    if _DERIVED not in cache or cache[_DERIVED][0] != state:
        forget_derived([weight])  # before its successor is allocated
        data = weight.detach()  # kept, so that its address is not used again
        cache[_DERIVED] = state, data, form.of(data)
        forget_pages_of(weight)
    return cache[_DERIVED][2]


def forget_derived(weights: Iterable[torch.Tensor]) -> None:
    """Free the derived forms of `weights`."""
    for weight in weights:
        vars(weight).pop(_DERIVED, None)
