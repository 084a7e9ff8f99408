"""Handling a forward's arguments and results: moving them, rewinding them, and their layout."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from operator import is_
from typing import Any

import torch

from hotplate.programs.arguments import are_plain, refill
from hotplate.programs.effects import Effects
from hotplate.torch_private import tensors_in, tree_flatten, tree_map_only, tree_unflatten, version


def on_device(device: torch.device, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Move the tensors among the arguments to `device`.

    Containers are rebuilt only if they must be, since a callee may add to the caller's.
    """

    def is_there(value: Any) -> bool:
        return all(tensor.device == device for tensor in tensors_in(value))

    def moved(value: Any) -> Any:
        return (
            value if is_there(value) else tree_map_only(torch.Tensor, lambda t: t.to(device), value)
        )

    if is_there((args, kwargs)):
        return args, kwargs
    return tuple(map(moved, args)), {name: moved(value) for name, value in kwargs.items()}


@contextlib.contextmanager
def lent_to(device: torch.device, args: Any, kwargs: Any) -> Iterator[tuple[Any, Any]]:
    """Move the arguments to `device`, and write changes to the copies back afterwards."""
    records_gradients = torch.is_grad_enabled()
    # Inference tensors would not count writes.
    with torch.inference_mode(False), torch.set_grad_enabled(records_gradients):
        moved = on_device(device, args, kwargs)
    copies = [
        (original, lent, _condition(lent))
        for original, lent in _counterparts(
            [*args, *kwargs.values()], [*moved[0], *moved[1].values()]
        )
    ]
    originals = {id(lent): original for original, lent, _ in copies}
    yield moved
    for original, lent, (count, members) in copies:
        new_count, new_members = _condition(lent)
        if count == new_count and all(map(is_, members, new_members)):
            continue
        if isinstance(lent, torch.Tensor):
            original.copy_(lent)
        elif isinstance(lent, dict):
            refill(original, {key: originals.get(id(each), each) for key, each in lent.items()})
        else:
            refill(original, [originals.get(id(each), each) for each in lent])


def _counterparts(originals: Any, copies: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each tensor or container that was copied, at any depth, with its copy."""
    for original, lent in zip(originals, copies, strict=True):
        if lent is original:
            continue
        yield original, lent
        if isinstance(lent, dict):
            yield from _counterparts(original.values(), lent.values())
        elif isinstance(lent, list | tuple):
            yield from _counterparts(original, lent)


def _condition(value: Any) -> tuple[int, list[Any]]:
    if isinstance(value, torch.Tensor):
        return version(value), []
    if isinstance(value, dict):
        return len(value), [*value, *value.values()]
    return (len(value), list(value)) if isinstance(value, list) else (0, [])


def map_outputs(kind: type, function: Callable[[Any], Any], result: Any) -> Any:
    """Apply `function` to each `kind` in `result`, and rebuild that only if one has changed."""
    leaves, structure = tree_flatten(result)
    for leaf in leaves:
        if hasattr(leaf, "logvar"):  # the distribution that a VAE's encoder returns
            vars(leaf).update(tree_map_only(kind, function, vars(leaf)))
    mapped = [function(leaf) if isinstance(leaf, kind) else leaf for leaf in leaves]
    return result if all(map(is_, mapped, leaves)) else tree_unflatten(mapped, structure)


def restore_layout(value: Any, but: Any) -> None:
    """Make channels-last feature maps contiguous in place, since a skip connection may hold one."""
    others = set(map(id, tensors_in(but)))
    for tensor in tensors_in(value):
        is_turned = tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
        if is_turned and not tensor.is_contiguous() and id(tensor) not in others:
            tensor.data = tensor.contiguous()


def contiguous(result: Any) -> Any:
    """Make the feature maps in `result` contiguous. Callers expect that, and may `view` them."""
    return map_outputs(torch.Tensor, lambda t: t.contiguous() if t.ndim == 4 else t, result)


class RewindPoint:
    """What a call can change through its arguments, and the random generators. Make it before."""

    def __init__(self, args: Any, kwargs: Any, device: torch.device) -> None:
        given = (*args, *kwargs.values())
        self.is_complete = are_plain(given)
        self._containers = [(each, copy.copy(each)) for each in _containers(given)]
        self._effects = Effects(given, device)

    def rewind(self) -> bool:
        """Put everything back, or return False if that cannot be done."""
        if not self.is_complete or self._effects.has_written():
            return False
        for container, contents in self._containers:
            refill(container, contents)
        self._effects.random_states.restore()
        return True


def _containers(values: Any) -> Iterator[Any]:
    for value in values:
        if type(value) in (list, dict):
            yield value
        if isinstance(value, list | tuple | dict):
            yield from _containers(value.values() if isinstance(value, dict) else value)
