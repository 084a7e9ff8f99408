"""Arrangements of ours that some models' own code cannot live with, and that they then lose."""

import enum
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hotplate.runtime.values import on_device
from hotplate.torch_private import tensors_in


class Concession(enum.Enum):
    """Each is known by a phrase in torch's error, and has a note for the report."""

    LAYOUT = (
        "view size is not compatible",
        "keeps its convolutions' layout, since its code works on views of their output",
    )
    WHOLE = (
        "to be on the same device",
        "moves as a whole, since its code reads weights outside the block that has them",
    )

    def __init__(self, symptom: str, note: str) -> None:
        self.symptom, self.note = symptom, note


def concessions_for(error: RuntimeError) -> set[Concession]:
    return {each for each in Concession if each.symptom in str(error)}


class Repairs(TorchFunctionMode):
    """Repeats the one operation that an arrangement breaks, where a whole pass must not be.

    A second pass would fire hooks and advance counters again. This slows every eager operation, so
    the concessions that it finds `needed` are made for the passes after.
    """

    is_transparent = True  # it changes no result, so blocks may run as programs

    def __init__(self, possible: set[Concession], device: torch.device) -> None:
        super().__init__()
        self._possible, self._device = possible, device
        self.needed: set[Concession] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            name = getattr(func, "__name__", "")
            if name in ("view", "view_as") and Concession.LAYOUT in concessions_for(error):
                concession = Concession.LAYOUT
            elif self._reads_from_the_host(name, args, kwargs):
                concession = Concession.WHOLE
            else:
                raise
            if concession not in self._possible:
                raise
        if concession is Concession.LAYOUT:
            args[0].data = args[0].contiguous()  # in place, so that writes to the view reach it
        else:
            args, kwargs = on_device(self._device, args, kwargs)
        result = func(*args, **kwargs)
        self.needed.add(concession)
        return result

    def _reads_from_the_host(self, name: str, args: Any, kwargs: Any) -> bool:
        devices = [tensor.device for tensor in tensors_in((args, kwargs))]
        is_write = name.startswith(("__i", "__set")) or (name[-1:] == "_" != name[-2:-1])
        loses_a_write = "out" in kwargs or (is_write and devices[:1] != [self._device])
        return set(devices) == {self._device, torch.device("cpu")} and not loses_a_write
