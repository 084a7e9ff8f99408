"""One call of a model from outside, as plain data."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn


class Invocation(NamedTuple):
    """Which method of which module was called, and with what."""

    model: nn.Module
    module: nn.Module  # the model itself, or a part of it that was called on its own
    name: str  # of `module` in the model; "" for the model itself
    method: str  # "__call__", "forward", "encode" or "decode"
    run: Callable[..., Any]  # the method, to be called once a context is in place
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def is_step(self) -> bool:
        """Whether this is the whole model's forward, as in a denoising step."""
        return not self.name and self.method in ("__call__", "forward")
