"""A block's `forward`: its program where there is one, and its own code otherwise."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from hotplate.pipeline import conventions, shells
from hotplate.pipeline.structure import STACK
from hotplate.programs.arguments import Uncompilable
from hotplate.programs.block import Runner
from hotplate.programs.call import Call
from hotplate.programs.replica import weight_tables
from hotplate.programs.watch import Watch
from hotplate.torch_private import CHILDREN

if TYPE_CHECKING:
    from hotplate.pipeline.component import Component

# Nothing is wrong with such a layer, so a graph may hold it.
GIVEN_A_SIZE = "the image's sides do not halve evenly, and each size would need a build"

Rehearsed = Iterator[tuple[Runner, Any, Call]]


class Block:
    is_joint = False

    def __init__(self, component: "Component", name: str, module: nn.Module) -> None:
        self.component, self.name, self.module = component, name, module
        self.reason: str | None = None  # None before its first call, and "" when compiled
        self.wrapper: Any = None  # the `forward` through which the latest call arrived
        self.runner = self._runner(module)
        self._frames = conventions.FrameCache(module)

    def _runner(self, module: nn.Module) -> Runner:
        return Runner(module, self.component.device, self.component.channels_last)

    def _arguments(self, args: Any, kwargs: Any) -> contextlib.AbstractContextManager[Any]:
        if self._frames.applies:
            return self._frames.narrowed(args, kwargs)
        return contextlib.nullcontext((args, kwargs))

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.wrapper = vars(module).get("forward")
        reason = self.component.eager_reason
        if self.component.current is not None and not reason:
            try:
                result = self._compiled(args, kwargs)
                self.reason = ""
                return result
            except Uncompilable as error:
                reason = str(error)
        result = type(module).forward(module, *args, **kwargs)
        # Only now is it clear that the block was at fault, and not what it was given.
        self.reason = reason
        if not self.is_joint:
            self.component.warn_of_eager(self)
        return result

    def _compiled(self, args: Any, kwargs: Any) -> Any:
        with self._arguments(args, kwargs) as own:
            return self._launch(self.runner, *own)

    def _launch(self, runner: Runner, args: Any, kwargs: Any) -> Any:
        current = self.component.current
        assert current is not None
        runner.may_pack = self.component.executor.in_place
        state = runner.state(conventions.is_inert)
        return runner.run(state, args, kwargs, conventions.switches(), current.obtain)

    def rehearse(self, twin: nn.Module, args: Any, kwargs: Any) -> Rehearsed:
        """The programs that this call of the module's twin would need."""
        with self._arguments(args, kwargs) as own:
            yield _described(self.runner, twin, *own)


def _described(runner: Runner, twin: nn.Module, args: Any, kwargs: Any) -> tuple[Runner, Any, Call]:
    key, _, _ = runner.describe(weight_tables(twin), args, kwargs, conventions.switches())
    return runner, key, runner.call(key)


class Joint(Block):
    """A layer between blocks that is more than one library call, such as an upsampler."""

    is_joint = True

    def _arguments(self, args: Any, kwargs: Any) -> contextlib.AbstractContextManager[Any]:
        if any(isinstance(value, torch.Size) for value in (*args, *kwargs.values())):
            raise Uncompilable(GIVEN_A_SIZE)
        return super()._arguments(args, kwargs)


class Shell(Block):
    """A module around a stack of blocks, with a program before them and one after."""

    is_joint = True

    def __init__(self, component: "Component", name: str, module: nn.Module) -> None:
        super().__init__(component, name, module)
        self._watch: Watch | None = None

    def _halves(self) -> tuple[Runner, Runner]:
        if self._watch is None or self._watch.changed():
            attributes, self._watch = vars(self.module), Watch()
            for table in (
                attributes,
                attributes[CHILDREN],
                vars(getattr(self.module, STACK))[CHILDREN],
            ):
                self._watch.table(table)
            self._watch.start()
            self.runner, self._after = (
                self._runner(half(self.module)) for half in (shells.Before, shells.After)
            )
        return self.runner, self._after

    def _compiled(self, args: Any, kwargs: Any) -> Any:
        before, after = self._halves()
        (hidden, *rest), named = self._launch(before, (args, kwargs), {})
        for block in getattr(self.module, STACK):
            hidden = block(hidden, *rest, **named)
        try:
            return self._launch(after, (args, kwargs, hidden), {})
        except Uncompilable as error:  # too late for the module's own code: the blocks have run
            self.component.note("joints", f"runs the end of {self.name} eagerly: {error}")
            return after.block(args, kwargs, hidden)

    def rehearse(self, twin: nn.Module, args: Any, kwargs: Any) -> Rehearsed:
        before, after = self._halves()
        first = shells.Before(twin)
        yield _described(before, first, (args, kwargs), {})
        (hidden, *_), _ = first(args, kwargs)
        yield _described(after, shells.After(twin), (args, kwargs, hidden), {})
