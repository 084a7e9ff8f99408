"""What a runner keeps between calls, as two records that it replaces and nobody edits.

Helpers are given these in place of the runner.
"""

from dataclasses import dataclass
from pathlib import Path

import torch

from hotplate.options import Options
from hotplate.programs.graphs import Graphs
from hotplate.programs.program_cache import ProgramCache
from hotplate.programs.watch import Watch
from hotplate.residency.backends import Backend
from hotplate.residency.executor import Executor
from hotplate.residency.manager import Manager
from hotplate.runtime.background import BackgroundBuilds
from hotplate.runtime.blocks.block import Block, ScaledBlock
from hotplate.runtime.execution_order import ExecutionOrder
from hotplate.runtime.fallbacks import Fallback, Fallbacks
from hotplate.runtime.fingerprint import Fingerprint
from hotplate.runtime.inspection import Inspector
from hotplate.runtime.library import ModelLibrary, Role
from hotplate.runtime.notices import Notices
from hotplate.runtime.partition import Structure
from hotplate.runtime.stats import Stats
from hotplate.weights.group import WeightGroup
from hotplate.weights.host import HostAllocator


@dataclass(frozen=True)
class Resources:
    """What a model runs with. It is replaced when the options change."""

    # These five are handed on to the next, and so last as long as the model.
    library: ModelLibrary
    inspector: Inspector
    fallbacks: Fallbacks
    notices: Notices
    stats: Stats

    options: Options
    role: Role
    device: torch.device
    backend: Backend
    manager: Manager  # of the device, shared by all models on it
    executor: Executor  # this model's weights on the device
    host: HostAllocator
    programs: ProgramCache | None  # None if nothing is compiled
    background: BackgroundBuilds | None  # None if a call waits for its programs
    graphs: Graphs | None  # None if this model's forward is never captured
    fingerprint: Fingerprint
    estimates_folder: Path | None

    @property
    def eager_reason(self) -> str:
        """Why no block runs as a program. Empty if they may."""
        if self.programs:
            return ""
        return f"{self.device.type} has no compiler" if self.options.compile else "compile=False"


@dataclass(frozen=True)
class PreparedModel:
    """What follows from a model's structure. It is replaced when that changes."""

    structure: Structure
    groups: dict[str, WeightGroup]  # by the group's name
    group_of: dict[str, WeightGroup]  # by a module's name, for modules outside the rest
    blocks: dict[str, Block]
    scaled_blocks: list[ScaledBlock]
    order: ExecutionOrder
    channels_last: bool
    is_convolutional: bool  # whether its blocks convolve channels-last feature maps
    borrows: bool  # whether a part of it belongs to another accelerated model
    possible_fallbacks: frozenset[Fallback]  # those that would change anything
    # It is out of date when one of these three has changed.
    watch: Watch
    fallbacks: frozenset[Fallback]
    quantizer_revision: int
