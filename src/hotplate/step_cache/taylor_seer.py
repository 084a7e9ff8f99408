"""TaylorSeer: forecast a denoiser's output between full steps (arXiv 2503.06923)."""

from typing import Any, ClassVar

import torch
from torch import nn

from hotplate.options import Options
from hotplate.step_cache.protocol import Step
from hotplate.torch_private import tree_flatten, tree_unflatten

_WARM_UP_STEPS = 3  # diffusers' default


class TaylorSeer:
    """Extrapolates the output linearly from the last two full steps.

    It gives the images of diffusers' TaylorSeer in lite mode, which forecasts the last projection.
    The model only reshapes that, so here a forecast step does not enter the model at all.
    """

    option_names: ClassVar[tuple[str, ...]] = ("cache_interval",)

    def __init__(self, interval: int) -> None:
        self.note = (
            f"forecasts its output with TaylorSeer between full passes, one in {interval}, "
            "which changes the image"
        )
        self._interval = interval
        # Of the last full step: its index, its output's leaves, and each tensor's change per step.
        self._index = 0
        self._values: list[Any] = []
        self._slopes: dict[int, torch.Tensor] = {}

    @classmethod
    def create(cls, model: nn.Module, options: Options) -> "TaylorSeer | None":
        return cls(options.cache_interval) if options.cache_interval > 1 else None

    def __call__(self, step: Step) -> Any:
        since_warm_up = step.index - _WARM_UP_STEPS
        if since_warm_up < 0 or (since_warm_up - 1) % self._interval == 0:
            output = step.run()
            self._update(step.index, output)
            return output
        return self._forecast(step.index)

    def _update(self, index: int, output: Any) -> None:
        leaves, self._structure = tree_flatten(output)
        self._slopes = {
            position: (new - old) / (index - self._index)
            for position, (new, old) in enumerate(zip(leaves, self._values, strict=False))
            if _are_alike(new, old)
        }
        self._index, self._values = index, list(map(_copy, leaves))

    def _forecast(self, index: int) -> Any:
        slopes, steps = self._slopes, index - self._index
        leaves = [
            value + slopes[position] * steps if position in slopes else _copy(value)
            for position, value in enumerate(self._values)
        ]
        return tree_unflatten(leaves, self._structure)


def _are_alike(new: Any, old: Any) -> bool:
    """Whether there is a slope between two leaves. Some models' first output has another shape."""
    are_tensors = torch.is_tensor(new) and torch.is_tensor(old)
    return are_tensors and new.is_floating_point() and new.shape == old.shape


def _copy(leaf: Any) -> Any:
    return leaf.clone() if torch.is_tensor(leaf) else leaf
