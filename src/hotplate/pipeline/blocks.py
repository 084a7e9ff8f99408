"""A block's `forward`: its program where there is one, and its own code otherwise."""

import contextlib
from typing import TYPE_CHECKING, Any

from torch import nn

from hotplate.pipeline import conventions
from hotplate.programs.arguments import Uncompilable
from hotplate.programs.block import Runner

if TYPE_CHECKING:
    from hotplate.pipeline.component import Component


class Block:
    def __init__(self, component: "Component", name: str, module: nn.Module) -> None:
        self.component, self.name = component, name
        self.reason: str | None = None  # None before its first call, and "" when compiled
        self.wrapper: Any = None  # the `forward` through which the latest call arrived
        self.runner = Runner(module, component.device, component.channels_last)
        self._frames = conventions.FrameCache(module)

    def arguments(self, args: Any, kwargs: Any) -> contextlib.AbstractContextManager[Any]:
        if self._frames.applies:
            return self._frames.narrowed(args, kwargs)
        return contextlib.nullcontext((args, kwargs))

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        current, self.wrapper = self.component.current, vars(module).get("forward")
        reason = self.component.eager_reason
        if current is not None and not reason:
            try:
                self.runner.may_pack = self.component.executor.in_place
                state = self.runner.state(conventions.is_inert)
                with self.arguments(args, kwargs) as (own_args, own_kwargs):
                    switches = conventions.switches()
                    result = self.runner.run(state, own_args, own_kwargs, switches, current.obtain)
                self.reason = ""
                return result
            except Uncompilable as error:
                reason = str(error)
        result = type(module).forward(module, *args, **kwargs)
        # Only now is it clear that the block was at fault, and not what it was given.
        self.reason = reason
        self.component.warn_of_eager(self)
        return result
