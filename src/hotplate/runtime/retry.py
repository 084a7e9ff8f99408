"""Going on after memory has run out, without anything happening twice.

A pass through stock code is run again from a checkpoint. Hooks, step caches and custom code have
effects that cannot be undone, so there only the operation that failed is repeated.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch.overrides import TorchFunctionMode

from hotplate.errors import BudgetError
from hotplate.programs.arguments import are_plain, refill
from hotplate.programs.effects import Effects

_DRAWS = ("rand", "dropout", "normal", "bernoulli", "multinomial", "gumbel", "rrelu")


class Unrepeatable(BudgetError):
    """Memory ran out in a pass that must not be started again, not even in another form."""


class Checkpoint:
    """What a call can change through its arguments, and the random generators. Make it before."""

    def __init__(self, args: Any, kwargs: Any, device: torch.device) -> None:
        given = (*args, *kwargs.values())
        self.is_whole = are_plain(given)
        self._containers = [(each, copy.copy(each)) for each in _containers(given)]
        self._effects = Effects(given, device)

    def restore(self) -> bool:
        """Put everything back, or return False if that cannot be done."""
        if not self.is_whole or self._effects.has_written():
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


class Helper(Protocol):
    """Either method raises if a repeat cannot help."""

    def note_failure(self, error: RuntimeError, earlier: int) -> None: ...

    def make_more_room(self) -> None: ...


class Rescue(TorchFunctionMode):
    """Makes room for an operation that has run out of memory, and repeats only that."""

    is_transparent = True  # it changes no result, so blocks may run as programs

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._helper: Helper | None = None

    def watch(self, helper: Helper, compute: Callable[[], Any]) -> Any:
        with contextlib.ExitStack() as stack:
            stack.callback(self.stop)
            stack.enter_context(self)
            self._helper = helper
            result = compute()
            stack.close()  # an interrupt just as the `with` ends would leave the mode on for good
        return result

    def stop(self) -> None:
        self._helper = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        draws = self._helper and _may_draw(getattr(func, "__name__", ""))
        checkpoint = Checkpoint(args, kwargs, self._device) if draws else None
        return self.insist(func, args, kwargs, checkpoint)

    def insist(
        self, step: Callable[..., Any], args: Any, kwargs: Any, checkpoint: Checkpoint | None = None
    ) -> Any:
        """Treat `step` as one operation. If it fails, it must be safe to call it again."""
        if (helper := self._helper) is None:
            return step(*args, **kwargs)
        try:
            self._helper = None  # for the operations inside
            for earlier in itertools.count():
                try:
                    if earlier:
                        helper.make_more_room()
                    if earlier and checkpoint:
                        checkpoint.restore()
                    return step(*args, **kwargs)
                except RuntimeError as error:
                    helper.note_failure(error, earlier)
        finally:
            self._helper = helper


@functools.cache
def _may_draw(name: str) -> bool:
    """Such a function may fail after it has drawn."""
    return any(word in name for word in _DRAWS)
