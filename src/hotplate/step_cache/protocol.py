"""The interface between a step cache and the rest of hotplate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from torch import nn

from hotplate.options import Options
from hotplate.step_cache import skips
from hotplate.step_cache.skips import Recording, SkipSet

Forward = Callable[[Any, dict[str, Any]], Any]  # takes a model's args and kwargs


@dataclass
class Step:
    """One call that a pipeline makes of its denoiser, and the ways to run it."""

    index: int  # how many calls this cache has had before
    timestep: Any  # reading its value waits for the device
    scheduler: Any  # the pipeline's, if it has one
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    _forward: Forward

    def run(self) -> Any:
        """Run the whole denoiser, and return its output."""
        return self._forward(self.args, self.kwargs)

    def run_and_record(self, skip_set: SkipSet) -> tuple[Any, Recording]:
        """Run the whole denoiser. Return its output, and what `run_skipping` needs."""
        return self._forward(self.args, self.kwargs | skips.request(skip_set, None))

    def run_skipping(self, skip_set: SkipSet, recording: Recording) -> Any:
        """Run the denoiser without the modules of `skip_set`, whose weights are not streamed."""
        return self._forward(self.args, self.kwargs | skips.request(skip_set, recording))


class StepCache(Protocol):
    """Decides at each step how much of a denoiser runs, and supplies the rest.

    An instance serves one guidance branch of one pipeline call, with inputs of constant sizes.
    So it keeps its state in plain attributes, and never has to be reset.
    """

    # The fields of `Options` that it reads, of which the first turns it on.
    option_names: ClassVar[tuple[str, ...]]
    # What the report says after the denoiser's name.
    note: str

    @classmethod
    def create(cls, model: nn.Module, options: Options) -> "StepCache | None":
        """Return a new cache, or None if `options` do not select this kind for `model`.

        Raises:
            OptionError: They select it, with values that do not fit `model`.
        """

    def __call__(self, step: Step) -> Any:
        """Return the denoiser's output. The pipeline may write into it, so keep only copies."""
