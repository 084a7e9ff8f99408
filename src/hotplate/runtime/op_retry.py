"""Repeating only the operation that failed, in a forward that must not be repeated as a whole.

A second forward would fire hooks and advance counters again. Watching each operation slows eager
code, so a forward that is known to succeed goes without.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hotplate.runtime.activations.planner import ActivationPlanner
from hotplate.runtime.fallbacks import Fallback, fallbacks_for
from hotplate.runtime.values import RewindPoint, on_device
from hotplate.torch_private import tensors_in

_DRAWS = ("rand", "dropout", "normal", "bernoulli", "multinomial", "gumbel", "rrelu")


class OperationRetry(TorchFunctionMode):
    """Cures a failed operation, by making room or by doing what a fallback would, and repeats it.

    With no `planner` it lets memory run out. `needed` collects the fallbacks that later
    forwards should take.
    """

    is_transparent = True  # it changes no result, so blocks may run as programs

    def __init__(
        self, device: torch.device, planner: ActivationPlanner | None, possible: frozenset[Fallback]
    ) -> None:
        super().__init__()
        self._device, self._planner, self._possible = device, planner, possible
        self._is_busy = False
        self.needed: set[Fallback] = set()

    def stop_making_room(self) -> None:
        """Call before a graph may be captured, during which no weight may move."""
        self._planner = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.run(func, args, kwargs or {}, getattr(func, "__name__", ""))

    def run(
        self, operation: Callable[..., Any], args: Any, kwargs: Any, name: str | None = None
    ) -> Any:
        """Run torch's operation `name`, or a step of ours that is safe to run again."""
        if self._is_busy:  # a part of a step, which is repeated as a whole
            return operation(*args, **kwargs)
        planner, oom_count, is_short = self._planner, 0, False
        # Only an OOM strikes after a draw, and a CUDA capture forbids reading a generator.
        draws = planner and name and _may_draw(name)
        start = RewindPoint(args, kwargs, self._device) if draws else None
        fallback: Fallback | None = None
        try:
            self._is_busy = True
            for attempt in itertools.count():
                try:
                    if planner and is_short:
                        planner.make_more_room()
                    if start and attempt:
                        start.rewind()
                    given = self._cured(fallback, args, kwargs) if fallback else (args, kwargs)
                    result = operation(*given[0], **given[1])
                    break
                except RuntimeError as error:
                    if is_short := bool(planner and planner.note_failure(error, oom_count)):
                        oom_count += 1
                    elif fallback or not (fallback := self._cure_for(error, name, args, kwargs)):
                        raise
        finally:
            self._is_busy = False
        if fallback:
            self.needed.add(fallback)
        return result

    def _cure_for(
        self, error: RuntimeError, name: str | None, args: Any, kwargs: Any
    ) -> Fallback | None:
        fallback = None
        if name in ("view", "view_as") and Fallback.LAYOUT in fallbacks_for(error):
            fallback = Fallback.LAYOUT
        elif name is not None and self._reads_from_the_host(name, args, kwargs):
            fallback = Fallback.WHOLE
        return fallback if fallback in self._possible else None

    def _reads_from_the_host(self, name: str, args: Any, kwargs: Any) -> bool:
        devices = [tensor.device for tensor in tensors_in((args, kwargs))]
        is_write = name.startswith(("__i", "__set")) or (name[-1:] == "_" != name[-2:-1])
        loses_a_write = "out" in kwargs or (is_write and devices[:1] != [self._device])
        return set(devices) == {self._device, torch.device("cpu")} and not loses_a_write

    def _cured(self, fallback: Fallback, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Return the operands as they would have been under `fallback`."""
        if fallback is Fallback.WHOLE:
            return on_device(self._device, args, kwargs)
        args[0].data = args[0].contiguous()  # in place, so that writes to the view reach it
        return args, kwargs


@functools.cache
def _may_draw(name: str) -> bool:
    """Whether an operation may fail after it has drawn random numbers."""
    return any(word in name for word in _DRAWS)
