"""Replaces a module's dicts of parameters and buffers with tables that know who reads them.

A table always holds the user's tensors, and redirects the running thread's reads to device copies.
So `state_dict`, `load_state_dict` and other threads never meet a copy, which may have a LoRA merged
in and is about to be dropped.
"""

from collections.abc import Iterator, Sequence
from itertools import starmap
from threading import get_ident
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from hotplate.torch_private import GET_ATTRIBUTE, WEIGHTS, stack_frame, version
from hotplate.weights.readers import TRUSTED, Reader, library_code, reader_of

_LIBRARY = Reader.LIBRARY  # looking an enum's member up is slow


class BoundWeights(Protocol):
    """The device copies that reads are redirected to, by their position in a weight group."""

    weights: list[Tensor]
    source_ids: list[int]  # a slot that holds any other tensor by now is not redirected
    thread: int  # the only one whose reads are redirected
    checks_reads: bool  # False: trusted code gets `weights` as they are

    def read(self, position: int, reader: Reader) -> Tensor:
        """Return the tensor that `reader` may have."""


class Redirect:
    """The switch between one weight group's slots and its device copies.

    The slots point here for good, so binding a group is one assignment, whatever its size.
    """

    __slots__ = ("_is_attached", "target")

    def __init__(self) -> None:
        self.target: BoundWeights | None = None
        self._is_attached = False

    def attach(self, slots: Sequence["Slot"]) -> None:
        """Point `slots` here, unless they do already. They may have been another group's."""
        if not self._is_attached:
            for position, (table, name) in enumerate(slots):
                if earlier := table.redirects.get(name):
                    earlier[0]._is_attached = False
                table.redirects[name] = self, position
            self._is_attached = True


class WeightTable(dict[str, Any]):
    """A module's `_parameters` or `_buffers`. Every step reads each weight through it."""

    __slots__ = ("exposures", "fetches", "redirects")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.redirects: dict[str, tuple[Redirect, int]] = {}
        self.fetches = 0  # of the user's tensors, by anyone
        self.exposures: dict[str, int] = {}  # how often each went where it may be written unnoticed

    def expose(self, name: str) -> None:
        self.fetches += 1
        self.exposures[name] = self.exposures.get(name, 0) + 1

    def _read(self, name: str, reader: Reader) -> Any:
        tensor = dict.__getitem__(self, name)
        if name in self.redirects:
            redirect, position = self.redirects[name]
            bound = redirect.target
            if bound and bound.source_ids[position] == id(tensor) and bound.thread == get_ident():
                if bound.checks_reads or reader not in TRUSTED:
                    return bound.read(position, reader)
                return bound.weights[position]
        if tensor is not None:
            self.fetches += 1
            # `load_state_dict` writes as torch counts, but an inference tensor keeps no count.
            if reader not in TRUSTED and (reader is not Reader.LOAD or version(tensor) < 0):
                self.expose(name)
        return tensor

    def __getitem__(self, name: str) -> Any:
        frame: Any = stack_frame(1)
        # Nearly every read is `self.weight` in a library's `forward`, which needs no stack walk.
        if frame.f_code is GET_ATTRIBUTE and (caller := frame.f_back):  # noqa: SIM102
            if id(caller.f_code) in library_code:
                return self._read(name, _LIBRARY)
        return self._read(name, reader_of(frame))

    def get(self, name: str, default: Any = None, /) -> Any:
        return self._read(name, reader_of(stack_frame(1))) if name in self else default

    def values(self) -> list[Any]:  # type: ignore[override]
        reader = reader_of(stack_frame(1)) if self else _LIBRARY
        return [self._read(name, reader) for name in dict.keys(self)]

    def items(self) -> list[tuple[str, Any]]:  # type: ignore[override]
        reader = reader_of(stack_frame(1)) if self else _LIBRARY
        return [(name, self._read(name, reader)) for name in dict.keys(self)]

    def __iter__(self) -> Iterator[str]:
        # Overriding this makes `dict(table)`, `table.copy()` and `|` use `__getitem__`.
        return dict.__iter__(self)

    def pop(self, name: str, /, *default: Any) -> Any:
        self.expose(name)
        return dict.pop(self, name, *default)

    def __reduce__(self) -> tuple[Any, ...]:
        for name in self:
            self.expose(name)
        return dict, (), None, None, iter(dict.items(self))


class Slot(NamedTuple):
    """Where a module keeps a weight: its table of parameters or of buffers, and a name."""

    table: WeightTable
    name: str


def held_in(slots: Sequence[Slot]) -> list[Any]:
    """Return the user's tensors in `slots`, or None for one that is gone. No fetch is counted."""
    return list(starmap(dict.get, slots))


def slots_of(module: nn.Module) -> Iterator[Slot]:
    """Yield the slots of `module` itself that hold a tensor."""
    for kind in WEIGHTS:
        table = vars(module)[kind]
        yield from (Slot(table, name) for name, tensor in dict.items(table) if tensor is not None)


def install_tables(module: nn.Module) -> nn.Module:
    """Give `module` weight tables in place of its dicts, unless it has them."""
    attributes = vars(module)
    for kind in WEIGHTS:
        if not isinstance(attributes[kind], WeightTable):
            attributes[kind] = WeightTable(attributes[kind])
    return module


def note_write(module: nn.Module) -> None:
    """Record that hotplate itself writes into `module`'s weights, which may keep no version."""
    for table, name in slots_of(install_tables(module)):
        table.expose(name)
