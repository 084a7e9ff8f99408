"""What the runtime needs to know about the library that a model comes from.

`hotplate.hf` implements this for diffusers and transformers, so the runtime imports neither.
"""

import contextlib
import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import nn

from hotplate import forks
from hotplate.residency.executor import Offload
from hotplate.runtime.patches import Patch
from hotplate.runtime.stats import Stats

# Around a block's call: yields the arguments that its program gets, and writes its changes back.
ArgumentWindow = Callable[[Any, Any], contextlib.AbstractContextManager[tuple[Any, Any]]]


class Role(enum.Enum):
    """What a model does in a pipeline."""

    DENOISER = enum.auto()  # or any model that is none of the others
    CONTROL = enum.auto()  # its outputs only go on to the denoiser, so their layout is free
    ENCODER = enum.auto()  # runs once for a prompt or an image
    AUTOENCODER = enum.auto()

    @property
    def runs_in_every_step(self) -> bool:
        return self in (Role.DENOISER, Role.CONTROL)


@dataclass(frozen=True)
class Variant:
    """One way to run a forward, such as a VAE's sliced or tiled decoding."""

    note: str = ""  # what to tell the user
    settings: Mapping[str, Any] = field(default_factory=dict)  # attributes of the module

    def applied_to(self, module: nn.Module) -> contextlib.AbstractContextManager[None]:
        return _setting(module, self.settings) if self.settings else contextlib.nullcontext()


@forks.contextmanager
def _setting(module: nn.Module, settings: Mapping[str, Any]) -> Iterator[None]:
    saved = {name: getattr(module, name) for name in settings}
    try:
        vars(module).update(settings)
        yield
    finally:
        vars(module).update(saved)


class ModelLibrary(Protocol):
    """A library's conventions. It keeps no state: each method is given the module in question."""

    # What a model is

    def role_of(self, module: nn.Module, /) -> Role: ...

    def switches(self) -> tuple[Any, ...]:
        """Return the process-wide settings that a trace or a graph freezes."""

    def switched(self, switches: tuple[Any, ...], /) -> contextlib.AbstractContextManager[None]:
        """Set what `switches` has returned in another process, to which this is pickled."""

    def describe(self, model: nn.Module, attributes: Mapping[str, str], /) -> Iterable[Any]:
        """Return what of `attributes` and of the model's configuration can affect activations."""

    # The library's own hooks

    def captures_outputs(self, hook: Any, /) -> bool:
        """Whether `hook` is the library's way to collect hidden states or attention maps."""

    def is_inert(self, hook: Any, /) -> bool:
        """Whether `hook` does nothing in the call that is running."""

    def has_step_cache(self, model: nn.Module, /) -> bool:
        """Whether a step cache of the library's may skip blocks."""

    def wraps_forward(self, module: nn.Module, /) -> bool:
        """Whether the library's hooks stand around `module.forward`."""

    # Arguments

    def take_lora_scale(self, model: nn.Module, kwargs: Any, /) -> tuple[dict[str, Any], float]:
        """Return `kwargs` without the LoRA scale, and that scale."""

    def without_unused_outputs(self, model: nn.Module, kwargs: Any, /) -> dict[str, Any]:
        """Return `kwargs` with outputs switched off that no pipeline reads."""

    def other_paddings(self, kwargs: Any, /) -> Iterable[dict[str, Any]]:
        """Return the same call with and without padding masks, which need other programs."""

    def argument_window(self, block: nn.Module, /) -> ArgumentWindow | None:
        """Return what hides the parts of `block`'s arguments that belong to other blocks."""

    # Memory

    def variants(
        self, module: nn.Module, method: str, excess: Callable[[], int], /
    ) -> Sequence[Variant]:
        """Return the ways to run `method`, in the order in which to try them.

        `excess` tells by how many bytes a forward, as `module` is set up, exceeds the budget.
        """

    def tile_settings(self, module: nn.Module, /) -> tuple[tuple[str, Any], ...]:
        """Return the attributes that decide how much of an image is worked on at once."""

    def take_over_offloading(self, model: nn.Module, /) -> tuple[torch.device, Offload] | None:
        """Remove the library's offloading hooks, and return what they were set to do."""

    # Patching

    def patch_model(
        self, model: nn.Module, device: torch.device, adapter_layers: Iterable[nn.Module], /
    ) -> list[str]:
        """Redefine `to`, `compile` and the like. Return the attributes of `model` that were set."""

    def patch_wrapped_forward(self, module: nn.Module, patch: Patch, /) -> None:
        """Make the library's hooks around `module.forward`, if it has any, end in `patch`."""

    # Pipelines

    def pipeline_stats(self, model: nn.Module, /) -> list[Stats]:
        """Return the stats of the pipelines that hold `model`."""

    def calibrate(self, model: nn.Module, args: Any, kwargs: Any, /) -> None:
        """Calibrate `model`, if that is due, for a call from outside any accelerated pipeline."""

    def can_calibrate(self, name: str, model: nn.Module, /) -> bool:
        """Whether calibration can reach `model`, which its pipeline calls `name`."""
