"""The interface of a device: all that the rest of hotplate may know about its kind.

Each attribute or method is one behaviour. None tells which kind of device it is.
"""

import contextlib
import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from hotplate.residency.budget import Memory
from hotplate.residency.copies import DeviceCopy
from hotplate.weights.allowance import Allowances
from hotplate.weights.group import WeightGroup
from hotplate.weights.layout import WeightLayout


class GraphKind(enum.Enum):
    """How a whole forward pass is captured for replay. The value names it in a report."""

    NONE = "a graph"
    DEVICE = "a CUDA graph"  # by `Backend.capture`
    OPS = "a recorded pass"  # as a list of operations, which needs nothing from the backend


class Loader(ABC):
    """Makes the device copies of weight groups."""

    slots = 1  # the most that a ring can use; more than one needs copies that overlap compute
    prefetches = False  # whether starting the copy of a resident group early gains anything
    refills = False  # whether a copy's buffer can take other LoRAs and keep its address
    can_evict = True  # whether dropping a copy frees memory
    keeps_addresses = False  # whether a group comes back as the same tensors, which graphs survive

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def copy(
        self, group: WeightGroup, layout: WeightLayout, buffer: torch.Tensor | None = None
    ) -> DeviceCopy:
        """Copy `group` to memory of its own, or into `buffer`, and merge its LoRAs there."""

    def load(self, group: WeightGroup, layout: WeightLayout) -> DeviceCopy:
        """Make `group` resident, without a copy if the user's tensors will do."""
        if self._can_borrow(group):
            return self.borrow(group, layout)
        return self.copy(group, layout)

    def _can_borrow(self, group: WeightGroup) -> bool:
        return group.devices <= {self.device} and not group.adaptation

    def borrow(self, group: WeightGroup, layout: WeightLayout) -> DeviceCopy:
        """Use the user's tensors, which are on the device already."""
        relaid = sum(group.relaid_bytes(layout))
        group.monitor.watch()  # a program may keep a weight in a layout of its own
        return DeviceCopy(group, relaid, lambda: group.in_place(self.device, layout))

    def _copy_factors(self, group: WeightGroup) -> dict[WeightGroup, DeviceCopy]:
        """Copy the LoRA factors of `group`, which travel with it and are freed once merged."""
        copies = {}
        for factors, _ in group.adaptation.factors if group.adaptation else ():
            fetch = self.borrow if factors.devices == {self.device} else self.copy
            copies[factors] = fetch(factors, WeightLayout())
        return copies

    def allocate_slots(self, count: int, nbytes: int) -> list[torch.Tensor]:
        """Return a ring's buffers. With none, a block is copied when needed and freed after."""
        return []

    def pack(self, group: WeightGroup) -> None:
        """Move `group` into the kind of flat buffer that it will be loaded from."""
        group.ensure_flat_buffer()

    def holds_sources(self, group: WeightGroup) -> bool:
        """Tell whether the user's own tensors of `group` count against the budget."""
        return self.device in group.devices

    def derived_allowances(
        self, groups: Sequence[WeightGroup], budget: int | None
    ) -> Allowances | None:
        """Return how large the derived weights of a model may be, or None if none are kept."""
        return None

    def derived_bytes(self, groups: Iterable[WeightGroup]) -> int:
        """Return the device memory that the resident `groups` take beyond their weights' size."""
        return 0

    def device_bytes(self, groups: Iterable[WeightGroup], held: int) -> int:
        """Return the device memory to report for `groups`, of which the budget counts `held`."""
        return held

    def host_location(self, groups: Sequence[WeightGroup]) -> str:
        """Say where the host keeps `groups`, in the words of `Placement.host`."""
        buffers = [group.flat_buffer for group in groups if group.flat_buffer]
        if any(buffer.in_file for buffer in buffers):
            return "file"
        if any(buffer.pinned for buffer in buffers):
            return "pinned memory"
        is_on_host = buffers or all(group.devices != {self.device} for group in groups)
        return "memory" if is_on_host else "device"

    def notes(self, groups: Sequence[WeightGroup]) -> list[str]:
        """Return the report's remarks on the copies of `groups`."""
        return []


class Backend(ABC):
    """Drives one device. The defaults describe a device that tells nothing about itself."""

    compiles = False  # whether programs can be built for it
    graph_kind = GraphKind.NONE
    # Whether having weights here, or moving them here, means that the user wants to compute here.
    # Where every model is loaded and parked, it does not.
    is_selected_by_moving = True
    # Whether activations compete with weights for its memory. If so, they are estimated, a budget
    # covers them, and evicting weights can cure an out-of-memory error.
    counts_activations = True
    workspace_bytes = 0  # what libraries may allocate for themselves in any pass
    convolutions_copy = False  # whether a convolution may copy its operands to another layout
    eager_layers: tuple[type[nn.Module], ...] = ()  # lone layers that gain nothing from a program

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device

    @property
    def notes(self) -> Sequence[str]:
        """The report's remarks on this device."""
        return ()

    # Weights

    @abstractmethod
    def loader(self, has_budget: bool) -> Loader:
        """Return what makes device copies. All are dropped when its class changes."""

    def can_read(self, device: torch.device) -> bool:
        """Tell whether this device's kernels can compute with tensors that are on `device`."""
        return device == self.torch_device

    def weight_layout(self, channels_last: bool) -> WeightLayout:
        """Return the layout of device copies, for a model that may run `channels_last`."""
        return WeightLayout(channels_last)

    def conv_input(self, sample: torch.Tensor) -> torch.Tensor:
        """Return a channels-last model's 4-D input in the form that keeps its maps that way."""
        return sample

    # Memory

    def memory(self) -> Memory | None:
        """Read the allocator and the driver, or return None if a budget cannot go by them."""
        return None

    def total_bytes(self) -> int | None:
        """Return the size that a budget such as "50%" is a share of."""
        return memory.total if (memory := self.memory()) else None

    def reset_peak(self) -> None:  # noqa: B027
        """Start `Memory.peak` afresh."""

    def release(self) -> None:  # noqa: B027
        """Hand freed memory back, so that other processes can use it."""

    def failed_allocations(self) -> int:
        """Return a count that rises when memory runs out, even if native code hides the cause."""
        return 0

    # Running

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """Make this the device that kernels are launched on."""
        return contextlib.nullcontext()

    def synchronize(self) -> None:  # noqa: B027
        """Block until all queued work is done."""

    def capture(self, run: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Record the device work of `run`. Return what replays it, and the outputs that it fills.

        Only a backend with `GraphKind.DEVICE` is asked.
        """
        raise NotImplementedError
