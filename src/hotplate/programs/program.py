"""The records that a block and the program cache exchange: a request, and the answer to it."""

import functools
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from hotplate.digests import digest
from hotplate.programs.call import BlockCall
from hotplate.programs.guards import Guards
from hotplate.programs.interface import Interface
from hotplate.programs.state import State

# Loaded native code. It empties the list that it is given.
Native = Callable[[list[torch.Tensor]], list[torch.Tensor]]

_NUMBER = re.compile(r"(?<![\w./])-?\d+(\.\d+)?(e-?\d+)?")


@dataclass(frozen=True)
class Request:
    """A block that needs a program for a call."""

    block: nn.Module
    state: State
    call: BlockCall

    @functools.cached_property
    def key(self) -> str:
        """Names the programs that may fit. Their guards choose among them."""
        return digest(self.state.code, self.call.signature())

    @functools.cached_property
    def family(self) -> str:
        """Equal for calls that differ only in sizes, or in the numbers among their arguments."""
        structure = without_numbers(repr(self.call.structure))
        return digest(self.state.code, self.call.weights, structure)

    def fits(self, guards: Guards) -> bool:
        return guards.accept(self.state, self.call.sizes)


def without_numbers(text: str) -> str:
    return _NUMBER.sub("", text)


class SampleCall(NamedTuple):
    """One real call of a block, on which programs are checked and timed.

    Both functions return every tensor that the call gives back, and leave its arguments alone.
    """

    tensors: list[torch.Tensor]
    run_eager: Callable[[list[torch.Tensor]], list[torch.Tensor]]  # on these tensors or others
    run_native: Callable[[Native, Interface], list[torch.Tensor]]


@dataclass(frozen=True, eq=False)
class NativeProgram:
    """Loaded code for the calls that pass `guards`."""

    guards: Guards
    interface: Interface
    run: Native
    # Set while the code awaits its first-use check or autotuning, and must not serve a call. It
    # returns the program that takes this one's place, or None if the cache has to be asked again.
    first_use: "Callable[[Request, SampleCall], Program | None] | None" = None


@dataclass(frozen=True, eq=False)
class NoProgram:
    """The calls that pass `guards` run eagerly. It is cached too, so that nothing is retried."""

    guards: Guards
    reason: str  # for the report


PENDING = "its program was not ready, and is built in the background"


@dataclass(frozen=True, eq=False)
class Pending(NoProgram):
    """The calls that get this answer run eagerly, and ask again once it has `expired`."""

    guards: Guards = field(default_factory=lambda: Guards({}, []))
    reason: str = PENDING
    expired: threading.Event = field(default_factory=threading.Event)


Program = NativeProgram | NoProgram


@dataclass
class BuildStats:
    """What the program cache has done for one caller."""

    built: int = 0
    loaded: int = 0
    build_seconds: float = 0.0
    used: set[tuple[str, str]] = field(default_factory=set)  # see `usage_of`

    def add_builds(self, builds: "BuildStats") -> None:
        self.built += builds.built
        self.loaded += builds.loaded
        self.build_seconds += builds.build_seconds
        self.used |= builds.used


def usage_of(key: str, guards: Guards) -> tuple[str, str]:
    """Name a program in `BuildStats.used`.

    It leaves out the sizes, so that a bundle also gets the program's variants for other sizes.
    """
    return key, digest(sorted(guards.reads.items()))
