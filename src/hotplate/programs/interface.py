"""How to call a program, and how it was made. This is the only code that knows its JSON."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hotplate.programs.arguments import Structure

# Each is a run of weights' positions. They are passed as one matrix, in the place of the first.
Stacks = Sequence[Sequence[int]]
# Why each rewrite that applies to a block is not in its program, by the rewrite's name.
Losses = Mapping[str, str]
ALL_REWRITES = "all rewrites"  # stands for their names, where none could be tried


class Packing(NamedTuple):
    """A convolution's weight that may be passed in oneDNN's own layout."""

    position: int
    padding: list[int]
    stride: list[int]
    dilation: list[int]
    groups: int
    image_shape: list[str]  # expressions in the call's sizes, since oneDNN's layout depends on them


class Convolution(NamedTuple):
    """A 3x3 convolution's weight, which is passed in the form of one of its algorithms."""

    position: int
    image_shape: list[str]  # expressions in the call's sizes
    padding: int
    doubles: bool


class Matrix(NamedTuple):
    """A weight of `hotplate::linear`, with the arguments that decide its prepared forms."""

    position: int
    input_shape: list[str]  # expressions in the call's sizes
    strassen: bool


class BuiltCandidate(NamedTuple):
    """A rewritten program that awaits autotuning, in a subfolder of the plain program's entry."""

    folder: str
    rewrites: Sequence[str]
    stacks: Stacks


class Rewrites(NamedTuple):
    """What became of the rewrites that apply to a block, for the report."""

    kept: tuple[str, ...]
    lost: dict[str, str]


@dataclass(frozen=True)
class Interface:
    """All that is stored about a program besides its code and its guards.

    A program takes the block's weights, in order, and then the tensors among its arguments.
    """

    # The structure of (result, changed arguments). It numbers the given tensors, then the outputs.
    outputs: Structure
    tolerance: float  # how far a right program may be from the block's own code

    # The weights that are not passed as they are.
    convolutions: Sequence[Convolution] = ()
    packings: Sequence[Packing] = ()
    matrices: Sequence[Matrix] = ()
    widenings: Sequence[int] = ()  # 16-bit weights that are passed in float32
    stacks: Stacks = ()

    kernels: Sequence[str] = ()  # the shared kernels that its operators call

    # Autotuning.
    rewrites: Sequence[str] = ()  # those that the program has
    lost: Losses = field(default_factory=dict)
    candidates: Sequence[BuiltCandidate] = ()
    retune_at: float | None = None  # when a candidate that crashed may be tried again

    # The build.
    toolchain: str | None = None  # the compilers' fingerprint
    failure: str = ""  # why there is no code, in an entry that only records that

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Interface":
        """Read what `to_json` of this very build of hotplate wrote."""
        return dataclasses.replace(
            Interface(**data),
            kernels=tuple(data["kernels"]),
            convolutions=[Convolution(*each) for each in data["convolutions"]],
            packings=[Packing(*each) for each in data["packings"]],
            matrices=[Matrix(*each) for each in data["matrices"]],
            candidates=[BuiltCandidate(*each) for each in data["candidates"]],
        )

    def for_candidate(self, candidate: BuiltCandidate) -> "Interface":
        """Return the interface of one of this program's candidates."""
        return dataclasses.replace(self, rewrites=candidate.rewrites, stacks=candidate.stacks)

    def with_losses(self, lost: Losses) -> "Interface":
        """Return a copy with these reasons too. They replace older ones for the same rewrites."""
        return dataclasses.replace(self, lost={**self.lost, **lost})

    def summary(self) -> Rewrites:
        kept = tuple(self.rewrites)
        return Rewrites(kept, {name: why for name, why in self.lost.items() if name not in kept})


def add_loss(lost: Losses, rewrites: Sequence[str], reason: str) -> dict[str, str]:
    """Return `lost`, with `reason` for those of `rewrites` that have none yet.

    A candidate has the rewrites of all before it, so the first loss says most about each.
    """
    return {**dict.fromkeys(rewrites, reason), **lost}
