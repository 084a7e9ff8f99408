"""A module's table of parameters or buffers, in which one thread sees the device's copies.

The table itself always holds the user's tensors. So `state_dict`, `load_state_dict` and `.weight`
in any other thread never meet a copy, which may have a LoRA merged in, and is about to be dropped.
"""

from threading import get_ident
from typing import Any

from torch import Tensor, nn

from hotplate.torch_private import WEIGHTS

_held = dict.get


class WeightTable(dict[str, Any]):
    """Overrides nothing until a weight is lent, so that reading it costs what a dict does."""

    __slots__ = ("_lent", "_thread")

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._lent: dict[str, tuple[Any, Tensor]] = {}
        self._thread = 0

    def lend(self, name: str, copy: Tensor) -> None:
        """Show `copy` to this thread in place of the tensor that is under `name` now."""
        self._thread, self._lent[name] = get_ident(), (_held(self, name), copy)
        self.__class__ = _Lending

    def take_back(self, name: str) -> None:
        if lent := self._lent.pop(name, None):
            source, copy = lent
            if _held(self, name) is copy:  # the module has stored what it read
                self[name] = source
        if not self._lent:
            self.__class__ = WeightTable

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(dict.items(self))


class _Lending(WeightTable):
    __slots__ = ()

    def __getitem__(self, name: str) -> Any:
        held, lent = dict.__getitem__(self, name), self._lent.get(name)
        return lent[1] if lent and lent[0] is held and self._thread == get_ident() else held

    def get(self, name: str, default: Any = None, /) -> Any:
        return _Lending.__getitem__(self, name) if name in self else default

    def values(self) -> list[Any]:  # type: ignore[override]
        return [_Lending.__getitem__(self, name) for name in self]

    def items(self) -> list[tuple[str, Any]]:  # type: ignore[override]
        return [(name, _Lending.__getitem__(self, name)) for name in self]


def install_tables(module: nn.Module) -> None:
    attributes = vars(module)
    for kind in WEIGHTS:
        if not isinstance(attributes[kind], WeightTable):
            attributes[kind] = WeightTable(attributes[kind])
