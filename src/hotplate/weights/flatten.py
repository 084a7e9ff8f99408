"""Takes tensor subclasses, such as torchao's, apart into plain tensors, and rebuilds them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn


@dataclass(frozen=True)
class Wrapper:
    """What it takes to rebuild a subclass from its data. None in `parts` is a plain tensor."""

    cls: type
    parts: tuple[tuple[str, "Wrapper | None"], ...]
    context: Any
    shape: torch.Size
    stride: tuple[int, ...]


def flatten(
    tensor: Any, leaves: list[torch.Tensor], opened: list[torch.Tensor] | None = None
) -> Wrapper | None:
    """Append the plain tensors that hold `tensor`'s data to `leaves`.

    Those that its class lists as `open_parts`, whose sizes vary, go to `opened` if that is given.
    """
    if not hasattr(tensor, "__tensor_flatten__"):
        leaves.append(tensor)
        return None
    names, context = tensor.__tensor_flatten__()
    parts = tuple(
        (name, flatten(getattr(tensor, name), _home(type(tensor), name, leaves, opened)))
        for name in names
    )
    return Wrapper(type(tensor), parts, context, tensor.shape, tensor.stride())


def _home(cls: type, part: str, leaves: Any, opened: Any) -> Any:
    return opened if opened is not None and part in getattr(cls, "open_parts", ()) else leaves


def rebuild(
    wrapper: Wrapper | None,
    leaves: Iterator[torch.Tensor],
    opened: Iterator[torch.Tensor] | None = None,
) -> torch.Tensor:
    """Undo `flatten`, with tensors taken from `leaves` and `opened`."""
    if wrapper is None:
        return next(leaves)
    parts = {
        name: rebuild(part, _home(wrapper.cls, name, leaves, opened))
        for name, part in wrapper.parts
    }
    cls: Any = wrapper.cls
    return cls.__tensor_unflatten__(parts, wrapper.context, wrapper.shape, wrapper.stride)


def leaves_of(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the plain tensors that hold `tensor`'s data."""
    leaves: list[torch.Tensor] = []
    flatten(tensor, leaves)
    return leaves


def parts_of(tensor: Any) -> Iterator[torch.Tensor]:
    """Yield every tensor inside a subclass, be it plain or a subclass itself."""
    for name in tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ():
        yield getattr(tensor, name)
        yield from parts_of(getattr(tensor, name))


def with_leaves(
    tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """Rebuild `tensor` with `change` applied to each of its plain tensors."""
    leaves: list[torch.Tensor] = []
    return rebuild(flatten(tensor, leaves), map(change, leaves))


def like(weight: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """Return `data` as a parameter, if `weight` is one."""
    return nn.Parameter(data, weight.requires_grad) if isinstance(weight, nn.Parameter) else data
