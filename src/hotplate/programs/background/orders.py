"""What the caller and the helper process send each other."""

import contextlib
import dataclasses
import importlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from hotplate.programs.background import portable
from hotplate.programs.builder import trace_request
from hotplate.programs.call import WeightSignature
from hotplate.programs.guards import Guards
from hotplate.programs.program import NoProgram, Request
from hotplate.programs.state import State
from hotplate.programs.trace import Traced, TraceFailed
from hotplate.torch_private import numerics, using_numerics

# Sets the switches of a model's library. Unpickling it teaches a scan that library's registries.
Switcher = Callable[[tuple[Any, ...]], contextlib.AbstractContextManager[None]]


class Destination(NamedTuple):
    """Where the helper's programs go, and what they are for."""

    cache: Path
    device: torch.device


class Reply(NamedTuple):
    """The end of an order. Without a `failure`, its program is on disk unless the copy differed."""

    number: int
    failure: NoProgram | None = None
    built: int = 0  # since the previous reply, as are the seconds
    seconds: float = 0.0


class CopyDiffers(TraceFailed):
    """The helper's copy of a block is not the caller's, as where a library has been patched."""

    REASON = "its code differs in another process"

    def __init__(self, request: Request) -> None:
        super().__init__(self.REASON, Guards.exactly(request.call.sizes))


class _Reading(State):
    """The part of a state that keys and guards need, which holds on to no module."""

    def __init__(self, state: State) -> None:
        self.code, self.values = state.code, dict(state.values)


def detached(request: Request) -> Request:
    """Return a request that has the same answers, and keeps neither a model nor its classes."""
    call = dataclasses.replace(request.call, weights=WeightSignature((), (), ()))
    copy = Request(nn.Module(), _Reading(request.state), call)
    vars(copy).update(key=request.key, family=request.family)
    return copy


@dataclass(frozen=True)
class Order:
    """A `detached` request, with its block to trace or with the caller's own trace of it."""

    request: Request
    traced: Traced | None = None
    block: bytes = b""
    weights: WeightSignature | None = None
    switcher: Switcher | None = None

    @staticmethod
    def to_trace(request: Request, switcher: Switcher) -> "Order":
        block = portable.dumps(request.block, request.state)
        return Order(detached(request), None, block, request.call.weights, switcher)

    def dumps(self) -> bytes:
        return pickle.dumps(self)

    def trace(self) -> Traced:
        """Return what to compile. Raise `CopyDiffers` unless it holds for the caller's block."""
        if self.traced:
            for module in self.traced.job.modules:  # they define its shared kernels
                importlib.import_module(module)
            return self.traced
        with contextlib.ExitStack() as switches:
            try:
                copy = self._copy(switches)
            except Exception as error:  # unpickling and switching may fail in any way
                raise CopyDiffers(self.request) from error
            if copy.key != self.request.key:
                raise CopyDiffers(self.request)
            try:
                traced = trace_request(copy, False)
            except TraceFailed as error:
                self._require_agreement(error.guards)
                raise
        self._require_agreement(traced.guards)
        return traced

    def _copy(self, switches: contextlib.ExitStack) -> Request:
        """Enter the call's switches, and return the request of this process's copy of the block."""
        assert self.weights is not None and self.switcher is not None
        call = dataclasses.replace(self.request.call, weights=self.weights)
        count = len(numerics(call.device.type))
        switches.enter_context(using_numerics(call.device.type, call.switches[:count]))
        switches.enter_context(self.switcher(call.switches[count:]))
        call = dataclasses.replace(
            call, switches=numerics(call.device.type) + call.switches[count:]
        )
        block = portable.loads(self.block)
        return Request(block, State(block), call)

    def _require_agreement(self, guards: Guards) -> None:
        if not self.request.state.agrees_with(guards.reads):
            raise CopyDiffers(self.request)
