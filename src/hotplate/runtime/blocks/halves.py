"""What a module does before and after its stack of blocks, as two modules that can be compiled.

A UNet's transformer normalises and projects a feature map, runs its blocks, and projects back.
Both halves run the module's own `forward`, with probes where the blocks would be. Tracing then
drops whatever a half does not return.
"""

import contextvars
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from hotplate.programs import arguments
from hotplate.programs.failures import Uncompilable
from hotplate.programs.rewrites.patterns import is_channels_last
from hotplate.runtime.blocks.views import view_of
from hotplate.runtime.partition import STACK
from hotplate.weights.layout import dense_strides

_on_block: contextvars.ContextVar[Any] = contextvars.ContextVar("on_block")


class _Probe(nn.Module):
    """Stands in for a block, and reports how it is called."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _on_block.get()(args, kwargs)


class _KeepingLayout(TorchFunctionMode):
    """Ignores `.contiguous()` on a channels-last map, which the next block would turn back."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.contiguous and not kwargs and is_channels_last(args[0]):
            return args[0]
        return func(*args, **(kwargs or {}))


class _Half(nn.Module):
    """A view of a module, with probes for its blocks."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.holder = view_of(module)
        setattr(self.holder, STACK, nn.ModuleList(_Probe() for _ in getattr(module, STACK)))

    def _run(self, args: Any, kwargs: Any, hidden: torch.Tensor | None) -> tuple[Any, Any]:
        """Return the first block's arguments, and the module's result if the last gave `hidden`."""
        calls: list[tuple[Any, Any]] = []
        outputs: list[torch.Tensor] = []

        def on_block(args: Any, kwargs: Any) -> torch.Tensor:
            calls.append((args, kwargs))
            if not args:
                raise Uncompilable("it passes its blocks their input by keyword")
            if outputs and not _continues(calls[0], calls[-1], outputs[-1]):
                raise Uncompilable("it does more between its blocks than pass one's output on")
            outputs.append(_in_place_of(args[0], hidden))
            return outputs[-1]

        token = _on_block.set(on_block)
        try:
            with _KeepingLayout():
                result = type(self.holder).forward(self.holder, *args, **kwargs)
        finally:
            _on_block.reset(token)
        if len(calls) != len(getattr(self.holder, STACK)):
            raise Uncompilable("it does not run each of its blocks once")
        return calls[0], result


def _in_place_of(given: torch.Tensor, hidden: torch.Tensor | None) -> torch.Tensor:
    if hidden is None:
        return torch.empty_like(given)
    if hidden.shape != given.shape:
        raise Uncompilable("its blocks change the shape of what they are given")
    # In terms of the image's sides, so that the compiler need not divide to find those.
    return hidden.contiguous().as_strided(given.shape, dense_strides(given.shape))


def _continues(first: Any, call: Any, output: torch.Tensor) -> bool:
    tensors: list[torch.Tensor] = []
    forms = [arguments.flatten((args[1:], kwargs), tensors) for args, kwargs in (first, call)]
    return call[0][0] is output and forms[0] == forms[1]


class StackPrologue(_Half):
    """Returns the arguments of the first block."""

    def forward(self, args: Any, kwargs: Any) -> Any:
        call, result = self._run(args, kwargs, None)
        arguments.flatten(result, [])  # refuse now what the other half could not return
        return call


class StackEpilogue(_Half):
    """Returns the module's result, given the output of the last block."""

    def forward(self, args: Any, kwargs: Any, hidden: torch.Tensor) -> Any:
        return self._run(args, kwargs, hidden)[1]
