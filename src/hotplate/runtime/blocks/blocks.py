"""A block's `forward`: its program where there is one, and its own code otherwise."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch import nn

from hotplate.hf import conventions
from hotplate.programs import cpu_graph
from hotplate.programs.arguments import Uncompilable
from hotplate.programs.block import BlockRunner, Keeps
from hotplate.programs.call import BlockCall
from hotplate.programs.replica import weight_tables
from hotplate.programs.rewrites.cpu.onednn import forget_packed
from hotplate.programs.state import State
from hotplate.programs.watch import Watch
from hotplate.runtime.blocks import conditioning, views

if TYPE_CHECKING:
    from hotplate.runtime.runner import ModelRunner

Rehearsed = Iterator[tuple[BlockRunner, Any, BlockCall]]


class Block:
    is_joint = False

    def __init__(self, component: "ModelRunner", name: str, module: nn.Module) -> None:
        self.component, self.name, self.module = component, name, module
        self.reason: str | None = None  # None before its first call, and "" when compiled
        self.wrapper: Any = None  # the `forward` through which the latest call arrived
        self.runner = self._runner(module)
        self._frames = conventions.FrameCache(module)

    def _runner(self, module: nn.Module) -> BlockRunner:
        return BlockRunner(module, self.component.device, self.component.channels_last)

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
                if self._keeps() is Keeps.SAME_SIZE:  # its own code brings the file's pages back
                    forget_packed(module.parameters())
        result = type(module).forward(module, *args, **kwargs)
        # Only now is it clear that the block was at fault, and not what it was given.
        self.reason = reason
        if reason and self.component.options.compile and not self.is_joint:
            self.component.notices.eager(self.name, reason)
        return result

    def _compiled(self, args: Any, kwargs: Any) -> Any:
        with self._arguments(args, kwargs) as own:
            return self._launch(self.runner, *own)

    def _launch(
        self, runner: BlockRunner, args: Any, kwargs: Any, state: State | None = None
    ) -> Any:
        current = self.component.current
        assert current is not None
        runner.keeps = self._keeps()
        with cpu_graph.paused():
            state = state or runner.state(conventions.is_inert)
            given = (state, args, kwargs, conventions.switches(), current.obtain)
            return current.room.rescue.insist(runner.run, given, {})

    def _keeps(self) -> Keeps:
        executor = self.component.executor
        if executor.in_place:
            return Keeps.ALL
        group = self.component.group_of.get(self.name, executor.rest)
        return Keeps.SAME_SIZE if executor.keeps_mapped(group) else Keeps.NOTHING

    def rehearse(self, twin: nn.Module, args: Any, kwargs: Any) -> Rehearsed:
        """The programs that this call of the module's twin would need."""
        with self._arguments(args, kwargs) as own:
            yield described(self.runner, twin, *own)


def described(
    runner: BlockRunner, twin: nn.Module, args: Any, kwargs: Any
) -> tuple[BlockRunner, Any, BlockCall]:
    key, _, _ = runner.describe(weight_tables(twin), args, kwargs, conventions.switches())
    return runner, key, runner.call(key)


class Viewed(Block):
    """Runs modules of ours that hold a view of the user's."""

    _wrappers: tuple[Callable[[nn.Module], nn.Module], ...]
    _watch: Watch | None = None

    def _runners(self) -> list[BlockRunner]:
        if self._watch is None or self._watch.changed():
            self._watch = views.watch_for_views(self.module)
            self._viewers = [self._runner(wrap(self.module)) for wrap in self._wrappers]
            self.runner = self._viewers[0]
        return self._viewers


class ScaledBlock(Viewed):
    """Has an IP-Adapter."""

    _wrappers = (conditioning.Scaled,)
    _state: State | None = None
    _scales: conditioning.Scales | None = None

    def follow_scales(self) -> None:
        if scales := self._scales:
            nesting, graphs = scales.nesting, self.component.graphs
            if scales.follow():
                graphs.expect_other_weights()
            if scales.nesting != nesting:
                graphs.clear()

    def _compiled(self, args: Any, kwargs: Any) -> Any:
        (runner,) = self._runners()
        with cpu_graph.paused():
            state = runner.state(conventions.is_inert)
            if state is not self._state or self._scales is None:
                # Never a second one: a graph outlives a change that is undone before its next turn.
                self._scales = self._scales or conditioning.Scales(
                    self.module, self.component.device
                )
                self._scales.find_in(self.module)
                self._state = state
            self.follow_scales()
        return self._launch(runner, (args, kwargs, self._scales.argument()), {}, state)

    def rehearse(self, twin: nn.Module, args: Any, kwargs: Any) -> Rehearsed:
        scales = conditioning.Scales(twin, self.component.device).argument()
        yield described(self._runners()[0], conditioning.Scaled(twin), (args, kwargs, scales), {})
