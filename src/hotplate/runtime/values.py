"""The tensors in what a model is given and in what it returns."""

import contextlib
from collections.abc import Callable, Iterator
from operator import is_
from typing import Any

import torch

from hotplate.programs.arguments import refill
from hotplate.torch_private import tensors_in, tree_flatten, tree_map_only, tree_unflatten, version


def on_device(device: torch.device, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Containers are rebuilt only if they must be, since a callee may add to the caller's."""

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
    """As `on_device`, but what the callee does to the copies is then done to the originals."""
    records_gradients = torch.is_grad_enabled()
    # Inference tensors would not count writes.
    with torch.inference_mode(False), torch.set_grad_enabled(records_gradients):
        moved = on_device(device, args, kwargs)
    copies = [
        (original, copy, _condition(copy))
        for original, copy in _counterparts(
            [*args, *kwargs.values()], [*moved[0], *moved[1].values()]
        )
    ]
    originals = {id(copy): original for original, copy, _ in copies}
    yield moved
    for original, copy, (count, members) in copies:
        new_count, new_members = _condition(copy)
        if count == new_count and all(map(is_, members, new_members)):
            continue
        if isinstance(copy, torch.Tensor):
            original.copy_(copy)
        elif isinstance(copy, dict):
            refill(original, {key: originals.get(id(each), each) for key, each in copy.items()})
        else:
            refill(original, [originals.get(id(each), each) for each in copy])


def _counterparts(originals: Any, copies: Any) -> Iterator[tuple[Any, Any]]:
    """Each tensor or container that was copied, at any depth, with its copy."""
    for original, copy in zip(originals, copies, strict=True):
        if copy is original:
            continue
        yield original, copy
        if isinstance(copy, dict):
            yield from _counterparts(original.values(), copy.values())
        elif isinstance(copy, list | tuple):
            yield from _counterparts(original, copy)


def _condition(value: Any) -> tuple[int, list[Any]]:
    if isinstance(value, torch.Tensor):
        return version(value), []
    if isinstance(value, dict):
        return len(value), [*value, *value.values()]
    return (len(value), list(value)) if isinstance(value, list) else (0, [])


def map_outputs(kind: type, function: Callable[[Any], Any], result: Any) -> Any:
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
    """Callers expect the layout that they get without us, and may `view` it."""
    return map_outputs(torch.Tensor, lambda t: t.contiguous() if t.ndim == 4 else t, result)
