"""Turning a block's IP-Adapter scales into an input. Each would otherwise need a program."""

import contextlib
from collections.abc import Iterator
from numbers import Real
from typing import Any

import torch
from torch import nn

from hotplate.programs.failures import Uncompilable
from hotplate.programs.shadow import named_modules
from hotplate.programs.state import Swept
from hotplate.runtime.blocks.views import view_of
from hotplate.torch_private import tree_flatten, tree_unflatten


def image_prompters(block: nn.Module) -> dict[str, Any]:
    """Return the IP-Adapter processors in `block`, by name."""
    modules = named_modules(block).items()
    return {n: m for n, m in modules if "IPAdapter" in type(m).__name__ and "scale" in vars(m)}


def swept_in(block: nn.Module, prefix: str) -> Swept:
    return {f"{prefix}.{name}": "scale" for name in image_prompters(block)}


class Scales:
    """All the scales of a block's IP-Adapters, in a tensor whose address graphs may keep."""

    def __init__(self, block: nn.Module, device: torch.device) -> None:
        self._device, self._shown = device, ""
        self._tensor: torch.Tensor | None = None
        self.nesting: str | None = None  # None if one of them is not a number
        self.find_in(block)
        self.follow()

    def find_in(self, block: nn.Module) -> None:
        self._prompters = list(image_prompters(block).values())

    def follow(self) -> bool:
        """Copy the scales in, and return whether they have changed.

        The address changes only with the nesting.
        """
        given = [each.scale for each in self._prompters]
        if (shown := repr(given)) == self._shown:
            return False
        numbers, structure = tree_flatten(given)
        nesting = str(structure) if all(isinstance(n, Real) for n in numbers) else None
        if nesting is not None and numbers:
            with torch.inference_mode(False):
                values = torch.tensor(list(map(float, numbers)), dtype=torch.float32)
                kept = self._tensor if nesting == self.nesting else None
                self._tensor = values.to(self._device) if kept is None else kept.copy_(values)
        else:
            self._tensor = None
        self._shown, self.nesting = shown, nesting
        return True

    def argument(self) -> Any:
        if self.nesting is None:
            raise Uncompilable("an IP-Adapter's scale is not a number")
        return None if self._tensor is None else (self._tensor, self.nesting)


class _Scale:
    """A number that is known only when the program runs. Its zero shortcut is never taken."""

    def __init__(self, value: torch.Tensor) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        if other != 0:
            raise Uncompilable("it compares an IP-Adapter's scale")
        return False

    def __bool__(self) -> bool:
        return True

    def __mul__(self, other: torch.Tensor) -> torch.Tensor:
        return (other * self._value).to(other.dtype)

    __rmul__ = __mul__


class Scaled(nn.Module):
    """Runs a block with the scales that it is given."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = view_of(block)
        # Tells `State` which attributes are inputs of the program, and so need no guard.
        self.swept = swept_in(block, "block")

    def forward(self, args: Any, kwargs: Any, scales: Any) -> Any:
        block: Any = self.block
        with self._scaled(scales):
            return type(block).forward(block, *args, **kwargs)

    @contextlib.contextmanager
    def _scaled(self, scales: Any) -> Iterator[None]:
        prompters: list[Any] = [self.get_submodule(name) for name in self.swept]
        saved = [each.scale for each in prompters]
        numbers, structure = tree_flatten(saved)
        lifted = tree_unflatten([_Scale(scales[0][i]) for i in range(len(numbers))], structure)
        try:
            for each, scale in zip(prompters, lifted, strict=True):
                each.scale = scale
            yield
        finally:
            for each, scale in zip(prompters, saved, strict=True):
                each.scale = scale
