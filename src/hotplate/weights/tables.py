"""A module's table of parameters or buffers, which notes who reads it and can show device copies.

The table itself always holds the user's tensors. So `state_dict`, `load_state_dict` and `.weight`
in any other thread never meet a copy, which may have a LoRA merged in, and is about to be dropped.
"""

from collections.abc import Iterator, Sequence
from threading import get_ident
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from hotplate.torch_private import WEIGHTS, stack_frame, version
from hotplate.weights.readers import TRUSTED, Reader, reader_of

_LIBRARY = Reader.LIBRARY


class Lender(Protocol):
    weights: list[Tensor]
    is_wary: bool  # False: library code gets `weights` as they are
    thread: int

    def shown(self, position: int, reader: Reader) -> Tensor: ...


class WeightTable(dict[str, Any]):
    __slots__ = ("_loans", "exposures", "fetches")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._loans: dict[str, tuple[int, Lender, int]] = {}
        self.fetches = 0  # of the user's tensors, by anyone
        self.exposures: dict[str, int] = {}  # how often each went where it may be written unnoticed

    def lend(self, name: str, lender: Lender, position: int) -> None:
        """Show `lender`'s weight to its thread, in place of the tensor that is under `name` now."""
        self._loans[name] = id(dict.get(self, name)), lender, position

    def take_back(self, name: str) -> None:
        self._loans.pop(name, None)

    def expose(self, name: str) -> None:
        self.fetches += 1
        self.exposures[name] = self.exposures.get(name, 0) + 1

    def _shown(self, name: str, reader: Reader) -> Any:
        held = dict.__getitem__(self, name)
        if loan := self._loans.get(name):
            source, lender, position = loan
            if source == id(held) and lender.thread == get_ident():
                if reader in TRUSTED and not lender.is_wary:
                    return lender.weights[position]
                return lender.shown(position, reader)
        if held is not None:
            self.fetches += 1
            if reader not in TRUSTED and (reader is not Reader.LOAD or version(held) < 0):
                self.expose(name)
        return held

    def __getitem__(self, name: str) -> Any:
        return self._shown(name, reader_of(stack_frame(1)))

    def get(self, name: str, default: Any = None, /) -> Any:
        return self._shown(name, reader_of(stack_frame(1))) if name in self else default

    def values(self) -> list[Any]:  # type: ignore[override]
        reader = reader_of(stack_frame(1)) if self else _LIBRARY
        return [self._shown(name, reader) for name in dict.keys(self)]

    def items(self) -> list[tuple[str, Any]]:  # type: ignore[override]
        reader = reader_of(stack_frame(1)) if self else _LIBRARY
        return [(name, self._shown(name, reader)) for name in dict.keys(self)]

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
    """A place where a module keeps a weight: its table of parameters or of buffers, and a name."""

    table: WeightTable
    name: str


def held_in(slots: Sequence[Slot]) -> list[Any]:
    """The user's tensors, even where they are lent. None for one that is gone."""
    return [dict.get(table, name) for table, name in slots]


def slots_of(module: nn.Module) -> Iterator[Slot]:
    """Those of `module` itself that hold a tensor."""
    for kind in WEIGHTS:
        table = vars(module)[kind]
        yield from (Slot(table, name) for name, tensor in dict.items(table) if tensor is not None)


def install_tables(module: nn.Module) -> nn.Module:
    attributes = vars(module)
    for kind in WEIGHTS:
        if not isinstance(attributes[kind], WeightTable):
            attributes[kind] = WeightTable(attributes[kind])
    return module


def note_write(module: nn.Module) -> None:
    """Call when hotplate itself writes into `module`'s weights: inference tensors keep no count."""
    for table, name in slots_of(install_tables(module)):
        table.expose(name)
