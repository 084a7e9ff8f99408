"""The layers between blocks that are more than one library call."""

from typing import Any

import torch
from torch import nn

from hotplate.programs.arguments import Uncompilable
from hotplate.runtime.blocks import shells
from hotplate.runtime.blocks.blocks import Block, Rehearsed, Viewed, described
from hotplate.runtime.partition import STACK

_GIVEN_A_SIZE = "the image's sides do not halve evenly, and each size would need a build"
_TOO_SMALL = "a feature map is too small to repay a program of its own"
_GIVEN_A_CONTAINER = "its blocks are given a list or a dict, which they may write into"
# Nothing is wrong with a layer that runs eagerly for one of these, so a graph may hold it.
HARMLESS = {_GIVEN_A_SIZE, _TOO_SMALL, _GIVEN_A_CONTAINER}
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
    """A program would hand the blocks a copy."""
    if any(isinstance(value, list | dict) for value in (*args, *kwargs.values())):
        raise Uncompilable(_GIVEN_A_CONTAINER)


def _usual(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """The call at a size that does get a program, so that no later size has to build one."""

    def unsized(value: Any) -> Any:
        return None if isinstance(value, torch.Size) else value

    if _is_small(args):
        args = args[0].new_empty(*args[0].shape[:2], _SMALLEST_SIDE, _SMALLEST_SIDE), *args[1:]
    return tuple(map(unsized, args)), {name: unsized(value) for name, value in kwargs.items()}


class Joint(Block):
    """Such as an upsampler."""

    is_joint = True

    def _compiled(self, args: Any, kwargs: Any) -> Any:
        _refuse_rare_sizes(args, kwargs)
        return super()._compiled(args, kwargs)

    def rehearse(self, twin: nn.Module, args: Any, kwargs: Any) -> Rehearsed:
        return super().rehearse(twin, *_usual(args, kwargs))


class Shell(Viewed):
    """A module around a stack of blocks, with a program before them and one after."""

    is_joint = True
    _wrappers = (shells.Before, shells.After)

    def _compiled(self, args: Any, kwargs: Any) -> Any:
        _refuse_rare_sizes(args, kwargs)
        _refuse_containers(args, kwargs)
        before, after = self._runners()
        (hidden, *rest), named = self._launch(before, (args, kwargs), {})
        for block in getattr(self.module, STACK):
            hidden = block(hidden, *rest, **named)
        try:
            return self._launch(after, (args, kwargs, hidden), {})
        except Uncompilable as error:  # too late for the module's own code: the blocks have run
            self.component.notices.note("joints", f"runs the end of {self.name} eagerly: {error}")
            return after.block(args, kwargs, hidden)

    def rehearse(self, twin: nn.Module, args: Any, kwargs: Any) -> Rehearsed:
        before, after = self._runners()
        # Without them, since a later call may come without.
        kwargs = {name: None if isinstance(v, list | dict) else v for name, v in kwargs.items()}
        args, kwargs = _usual(args, kwargs)
        first = shells.Before(twin)
        yield described(before, first, (args, kwargs), {})
        (hidden, *_), _ = first(args, kwargs)
        yield described(after, shells.After(twin), (args, kwargs, hidden), {})
