"""What a scan has found so far, and what it has put off."""

import abc
import functools
from collections.abc import Callable, Collection
from types import MemberDescriptorType
from typing import Any

from torch import nn

from hotplate.programs.watch import Watch

# These start the description of a value whose changes cannot be seen. The second is for a tensor
# or a path, from which a library's code takes nothing that a graph would freeze.
OPAQUE, PASSIVE = "\0", "\1"
ABSENT = "absent"


def is_opaque(description: str) -> bool:
    return OPAQUE in description or PASSIVE in description


class Findings(abc.ABC):
    """The part of a `Scan` that data and code share.

    Every value has a path. An attribute's is `owner:name`.
    """

    def __init__(self) -> None:
        self.values: dict[str, str] = {}  # path -> description
        self.assumed: list[str] = []  # the paths that code reaches other than as attributes
        self.parts: list[Any] = []  # all the code, for a digest
        self.watch = Watch()  # on all that the descriptions were made from
        self.paths: dict[int, str] = {}  # of what has been visited, by its id
        self.has_foreign_code = False
        self.foreign_names: set[str] = set()  # all that foreign code may look up
        self.borrowed: set[str] = set()  # those that it takes from something other than `self`
        self.stored: set[str] = set()  # the attributes that it sets or deletes
        self.library_names: list[Collection[str]] = [{"forward"}]
        self._alive: list[Any] = []  # so that no id in `paths` is used again
        self._deferred: list[tuple[Callable[[], bool], Callable[[], Any]]] = []

    @abc.abstractmethod
    def describe(self, value: Any, path: str, depth: int = 0) -> str:
        """Return a text that differs for values which could make code behave differently."""

    def assume(self, path: str, value: Any, depth: int = 0) -> None:
        """Record a value that is guarded whether or not a trace is seen to read it."""
        self.assume_described(path, self.describe(value, path, depth))

    def assume_described(self, path: str, description: str) -> None:
        self.values[path] = description
        self.assumed.append(path)

    def visit(self, value: Any, path: str) -> bool:
        """Give `value` its path. Return False if it has one already."""
        if id(value) in self.paths:
            return False
        self.paths[id(value)] = path
        self._alive.append(value)
        return True

    def is_named(self, name: str) -> bool:
        """Whether any of the code may look `name` up."""
        return self.is_named_by_foreign_code(name) or self.is_named_by_a_library(name)

    def is_named_by_a_library(self, name: str) -> bool:
        return any(name in each for each in self.library_names)

    def is_named_by_foreign_code(self, name: str) -> bool:
        return name in self.foreign_names or bool(self.foreign_names & {"getattr", "operator"})

    def defer(self, is_ready: Callable[[], bool], scan: Callable[[], Any]) -> None:
        """Put `scan` off until `is_ready`, which is when some code turns out to name its value."""
        self._deferred.append((is_ready, scan))

    def finish(self) -> None:
        """Scan what was deferred and is named by now. A method that no code names is ignored."""
        while True:
            waiting, self._deferred = self._deferred, []
            ready = [is_ready() for is_ready, _ in waiting]
            self._deferred = [each for each, goes in zip(waiting, ready, strict=True) if not goes]
            if not any(ready):
                break
            for (_, scan), goes in zip(waiting, ready, strict=True):
                if goes:
                    scan()
        self._deferred.clear()  # they refer to `self`, and a cycle would keep the model alive

    def attributes_of(self, value: Any, ignored: str | None = None) -> dict[str, Any]:
        """Return and watch `value`'s own attributes and slots. The `ignored` one may change."""
        kind: Any = type(value)
        # Past `__getattr__`, which may have effects.
        attributes = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else None
        if ignored:
            self.watch.table_but(vars(value), [ignored])
        elif attributes is not None:
            self.watch.table(attributes)
            if not isinstance(value, nn.Module):
                self.watch.collection(attributes)
        found = dict(attributes or ())
        for name in _slots(kind):
            try:
                found[name] = object.__getattribute__(value, name)
            except AttributeError:
                if hasattr(kind, "__getattr__"):
                    raise
            self.watch.attribute(value, name)
        return found


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> list[str]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return [n for n, m in members if isinstance(m, MemberDescriptorType) and not n.endswith("__")]
