"""Programs for the layers between blocks, where those are more than one library call."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from hotplate.programs.failures import Uncompilable
from hotplate.programs.program import PENDING
from hotplate.runtime.blocks.block import Block, BlockContext, FakeCall, WrappedBlock
from hotplate.runtime.blocks.halves import StackEpilogue, StackPrologue
from hotplate.runtime.partition import STACK

_GIVEN_A_SIZE = "the image's sides do not halve evenly, and each size would need a build"
_TOO_SMALL = "a feature map is too small to repay a program of its own"
_GIVEN_A_CONTAINER = "its blocks are given a list or a dict, which they may write into"
# Nothing is wrong with a layer that runs eagerly for one of these, so a graph may hold it.
HARMLESS_REASONS = {_GIVEN_A_SIZE, _TOO_SMALL, _GIVEN_A_CONTAINER}
# Below this, halving can leave a side of 1, which torch treats as a case of its own.
_SMALLEST_SIDE = 4


def _is_small(args: Any) -> bool:
    return (
        bool(args) and getattr(args[0], "ndim", 0) == 4 and min(args[0].shape[2:]) < _SMALLEST_SIDE
    )


def _refuse_rare_sizes(args: Any, kwargs: Any) -> None:
    if any(isinstance(value, torch.Size) for value in (*args, *kwargs.values())):
        raise Uncompilable(_GIVEN_A_SIZE)
    if _is_small(args):
        raise Uncompilable(_TOO_SMALL)


def _refuse_containers(args: Any, kwargs: Any) -> None:
    """Refuse lists and dicts, of which a program would hand the blocks a copy."""
    if any(isinstance(value, list | dict) for value in (*args, *kwargs.values())):
        raise Uncompilable(_GIVEN_A_CONTAINER)


def _usual(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Return the call at a size that gets a program, so that no later size has to build one."""

    def unsized(value: Any) -> Any:
        return None if isinstance(value, torch.Size) else value

    if _is_small(args):
        args = args[0].new_empty(*args[0].shape[:2], _SMALLEST_SIDE, _SMALLEST_SIDE), *args[1:]
    return tuple(map(unsized, args)), {name: unsized(value) for name, value in kwargs.items()}


class BetweenBlocks(Block):
    """A layer such as an upsampler, which runs eagerly at sizes that would need their own build."""

    is_between_blocks = True

    def fake_calls(self, shadow: nn.Module, args: Any, kwargs: Any) -> Iterator[FakeCall]:
        return super().fake_calls(shadow, *_usual(args, kwargs))

    def _run_programs(self, context: BlockContext, args: Any, kwargs: Any) -> Any:
        _refuse_rare_sizes(args, kwargs)
        return super()._run_programs(context, args, kwargs)


class StackHolder(WrappedBlock):
    """A module around a stack of blocks, with programs for its prologue and its epilogue."""

    is_between_blocks = True
    _wrappers = (StackPrologue, StackEpilogue)
    _has_ordered_epilogue = False

    def fake_calls(self, shadow: nn.Module, args: Any, kwargs: Any) -> Iterator[FakeCall]:
        prologue, epilogue = self._runners()
        # Without lists and dicts, since a later call may come without.
        kwargs = {name: None if isinstance(v, list | dict) else v for name, v in kwargs.items()}
        args, kwargs = _usual(args, kwargs)
        first = StackPrologue(shadow)
        yield self._describe(prologue, first, (args, kwargs), {})
        (hidden, *_), _ = first(args, kwargs)
        yield self._describe(epilogue, StackEpilogue(shadow), (args, kwargs, hidden), {})

    def _run_programs(self, context: BlockContext, args: Any, kwargs: Any) -> Any:
        _refuse_rare_sizes(args, kwargs)
        _refuse_containers(args, kwargs)
        prologue, epilogue = self._runners()
        try:
            (hidden, *rest), named = context.launch(self.name, prologue, (args, kwargs), {})
        except Uncompilable as error:
            if str(error) == PENDING:
                self._order_epilogue(context, args, kwargs)
            raise
        for block in getattr(self.module, STACK):
            hidden = block(hidden, *rest, **named)
        try:
            return context.launch(self.name, epilogue, (args, kwargs, hidden), {})
        except Uncompilable as error:  # too late for the module's own code: the blocks have run
            if str(error) != PENDING:
                note = f"runs the end of {self.name} eagerly: {error}"
                self._settings.notices.note("epilogue", note)
            return epilogue.block(args, kwargs, hidden)

    def _order_epilogue(self, context: BlockContext, args: Any, kwargs: Any) -> None:
        """Ask for its program too, which no call would reach until the prologue's is built."""
        prologue, epilogue = self._runners()
        state = prologue.state(self._settings.library.is_inert)
        if self._has_ordered_epilogue or state.scan.has_foreign_code:  # which must not run twice
            return
        self._has_ordered_epilogue = True
        with contextlib.suppress(Uncompilable):
            (hidden, *_), _ = prologue.block(args, kwargs)
            context.launch(self.name, epilogue, (args, kwargs, hidden), {})
