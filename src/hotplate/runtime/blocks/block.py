"""A block's `forward`: its program where there is one, and its own code otherwise."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import nn

from hotplate.programs import cpu_graph
from hotplate.programs.block import BlockRunner
from hotplate.programs.call import BlockCall
from hotplate.programs.failures import Uncompilable
from hotplate.programs.graphs import Graphs
from hotplate.programs.program import PENDING
from hotplate.programs.shadow import weight_tables
from hotplate.programs.state import State
from hotplate.programs.watch import Watch
from hotplate.runtime.blocks import conditioning, views
from hotplate.runtime.library import ModelLibrary
from hotplate.runtime.notices import Notices
from hotplate.weights.derived import DerivedWeights

# A program that a fake run has found to be needed: its runner, and its call with that call's key.
FakeCall = tuple[BlockRunner, Any, BlockCall]


@dataclass(frozen=True)
class BlockSettings:
    """What all blocks of a model have in common."""

    device: torch.device
    channels_last: bool
    library: ModelLibrary
    graphs: Graphs | None
    notices: Notices
    warns: bool  # of a block that runs eagerly
    background: object  # other builds, or none, would never make its pending answers expire


class BlockContext(Protocol):
    """What a block needs from the running forward."""

    eager_reason: str

    def launch(
        self, name: str, runner: BlockRunner, args: Any, kwargs: Any, state: State | None = None
    ) -> Any: ...

    def derived(self, name: str) -> DerivedWeights | None: ...


class Block:
    """A module that runs as one program."""

    is_between_blocks = False

    def __init__(self, name: str, module: nn.Module, settings: BlockSettings) -> None:
        self.name, self.module, self._settings = name, module, settings
        self.reason: str | None = None  # why it ran eagerly; "" if compiled, None before a call
        self.wrapper: Any = None  # the `forward` through which the latest call arrived
        self.runner = self._runner_for(module)
        self._window = settings.library.argument_window(module)
        self._is_simple = type(self) is Block and self._window is None

    def under(self, settings: BlockSettings) -> Self:
        """Return this block, or if `settings` are others a new one that reports the same."""
        if settings == self._settings:
            return self
        block = type(self)(self.name, self.module, settings)
        block.reason, block.wrapper = self.reason, self.wrapper
        return block

    def __call__(self, context: BlockContext, args: Any, kwargs: Any) -> Any:
        if reason := context.eager_reason:
            return self.run_eagerly(args, kwargs, reason)
        self.wrapper = vars(self.module).get("forward")
        try:
            if self._is_simple:
                result = context.launch(self.name, self.runner, args, kwargs)
            else:
                result = self._run_programs(context, args, kwargs)
        except Uncompilable as error:
            reason = str(error)
        else:
            self.reason = ""
            return result
        if derived := context.derived(self.name):
            derived.yield_to_weights()
        return self.run_eagerly(args, kwargs, reason)

    def run_eagerly(self, args: Any, kwargs: Any, reason: str) -> Any:
        """Run the module's own code, and note `reason` for the report."""
        module = self.module
        self.wrapper = vars(module).get("forward")
        result = type(module).forward(module, *args, **kwargs)
        # Only now is it clear that the block was at fault, and not what it was given.
        self.reason = reason
        if reason not in ("", PENDING) and self._settings.warns and not self.is_between_blocks:
            self._settings.notices.eager(self.name, reason)
        return result

    def fake_calls(self, shadow: nn.Module, args: Any, kwargs: Any) -> Iterator[FakeCall]:
        """Yield the programs that this call of the module's shadow would need."""
        with self._own_arguments(args, kwargs) as own:
            yield self._describe(self.runner, shadow, *own)

    def _run_programs(self, context: BlockContext, args: Any, kwargs: Any) -> Any:
        with self._own_arguments(args, kwargs) as own:
            return context.launch(self.name, self.runner, *own)

    def _own_arguments(self, args: Any, kwargs: Any) -> contextlib.AbstractContextManager[Any]:
        return (
            self._window(args, kwargs) if self._window else contextlib.nullcontext((args, kwargs))
        )

    def _runner_for(self, module: nn.Module) -> BlockRunner:
        return BlockRunner(module, self._settings.device, self._settings.channels_last)

    def _describe(self, runner: BlockRunner, shadow: nn.Module, args: Any, kwargs: Any) -> FakeCall:
        switches = self._settings.library.switches()
        key, _, _ = runner.describe(weight_tables(shadow), args, kwargs, switches)
        return runner, key, runner.call(key)


class WrappedBlock(Block):
    """A block whose programs are traced from modules of ours, which hold a view of the user's."""

    _wrappers: tuple[Callable[[nn.Module], nn.Module], ...]
    _watch: Watch | None = None

    def _runners(self) -> list[BlockRunner]:
        """Return a runner for each of `_wrappers`, made afresh if the module has changed."""
        if self._watch is None or self._watch.changed():
            self._watch = views.watch_for_views(self.module)
            self._wrapped = [self._runner_for(wrap(self.module)) for wrap in self._wrappers]
            self.runner = self._wrapped[0]
        return self._wrapped


class ScaledBlock(WrappedBlock):
    """A block with an IP-Adapter, whose scales are an input of its program."""

    _wrappers = (conditioning.Scaled,)
    _state: State | None = None
    _scales: conditioning.Scales | None = None

    def follow_scales(self) -> None:
        """Copy the scales to their tensor, and tell the graphs that read it."""
        if scales := self._scales:
            nesting, graphs = scales.nesting, self._settings.graphs
            if scales.follow() and graphs is not None:
                graphs.expect_other_weights()
                if scales.nesting != nesting:
                    graphs.clear()

    def fake_calls(self, shadow: nn.Module, args: Any, kwargs: Any) -> Iterator[FakeCall]:
        scales = conditioning.Scales(shadow, self._settings.device).argument()
        (runner,) = self._runners()
        yield self._describe(runner, conditioning.Scaled(shadow), (args, kwargs, scales), {})

    def _run_programs(self, context: BlockContext, args: Any, kwargs: Any) -> Any:
        (runner,) = self._runners()
        with cpu_graph.paused():
            state = runner.state(self._settings.library.is_inert)
            if state is not self._state or self._scales is None:
                # Never a second one: a graph outlives a change that is undone before its next turn.
                device = self._settings.device
                self._scales = self._scales or conditioning.Scales(self.module, device)
                self._scales.find_in(self.module)
                self._state = state
            self.follow_scales()
        return context.launch(self.name, runner, (args, kwargs, self._scales.argument()), {}, state)
