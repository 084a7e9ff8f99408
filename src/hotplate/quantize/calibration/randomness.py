"""Gives calibration its own random numbers, so that the user's generators do not advance."""

import functools
from typing import Any

import torch

from hotplate.torch_private import (
    TorchDispatchMode,
    argument_names,
    is_mutating,
    tensors_in,
    tree_map_only,
)


class OwnRandomness(TorchDispatchMode):
    """Gives this thread's random operations a generator of their own, on the host.

    Seeding torch's default generator and restoring it would disturb every other thread.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)
        self.has_drawn = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (seeded := _with_generator(func)) is None:
            return func(*args, **kwargs)
        self.has_drawn = True
        tensors = tensors_in((args, kwargs))
        device = kwargs.get("device") or (tensors[0].device if tensors else "cpu")
        named = dict(zip(argument_names(func), args, strict=False)) | kwargs
        on_host = tree_map_only(torch.Tensor, torch.Tensor.cpu, named)
        on_host |= {"device": "cpu"} if "device" in named else {}
        result = seeded(**on_host | {"generator": self._generator})
        if is_mutating(func):
            return kwargs.get("out", args[0]).copy_(result)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), result)


@functools.cache
def _with_generator(func: Any) -> Any:
    """The overload of a random operation that takes the same arguments and a generator."""
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return None
    packet, wanted = func.overloadpacket, {*argument_names(func), "generator"}
    overloads = (func, *(getattr(packet, name) for name in packet.overloads()))
    return next((each for each in overloads if set(argument_names(each)) == wanted), None)
