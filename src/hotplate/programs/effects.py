"""Tells whether a forward did more than return its result, so that running it again would show."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from hotplate.torch_private import tree_leaves, version


class RandomStates:
    """The states of the default generators, on the host and on `device`, and of `others`."""

    def __init__(self, device: torch.device, others: Iterable[torch.Generator] = ()) -> None:
        self._accessors: list[tuple[Any, Any]] = [
            (each.get_state, each.set_state) for each in (torch.default_generator, *others)
        ]
        if device.type in ("cuda", "xpu", "mps"):
            backend = torch.get_device_module(device)
            set_state = functools.partial(backend.set_rng_state, device=device)
            self._accessors.append((functools.partial(backend.get_rng_state, device), set_state))
        self._states = self._read()

    def _read(self) -> list[torch.Tensor]:
        return [get_state() for get_state, _ in self._accessors]

    def have_changed(self) -> bool:
        return not all(map(torch.equal, self._read(), self._states))

    def restore(self) -> None:
        for (_, set_state), state in zip(self._accessors, self._states, strict=True):
            set_state(state)


class Effects:
    """Notices writes and random draws. Make one before a forward, from all its tensors."""

    def __init__(self, values: Any, device: torch.device) -> None:
        leaves = tree_leaves(values)
        self._versions = [(leaf, version(leaf)) for leaf in leaves if torch.is_tensor(leaf)]
        generators = [leaf for leaf in leaves if isinstance(leaf, torch.Generator)]
        self.random_states = RandomStates(device, generators)

    def has_written(self) -> bool:
        return any(version(tensor) != before for tensor, before in self._versions)

    def found(self) -> str:
        """Name an effect that has happened since, if there is one."""
        if self.has_written():
            return "its code writes into an input, or into a tensor that it keeps"
        return "it draws random numbers" if self.random_states.have_changed() else ""
