"""A block that attends to a prompt, with what is the same in every step as further inputs.

Those are the prompt's keys and values, and an IP-Adapter's scales, which would otherwise each
need a program.
"""

import contextlib
from collections.abc import Iterator
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from hotplate.pipeline.compiled.views import view_of
from hotplate.programs.arguments import Uncompilable
from hotplate.programs.replica import named_modules
from hotplate.programs.state import Swept
from hotplate.torch_private import tree_flatten, tree_unflatten


def prompt_of(kwargs: dict[str, Any]) -> torch.Tensor | None:
    prompt = kwargs.get("encoder_hidden_states")
    prompt = prompt[0] if isinstance(prompt, tuple) and prompt else prompt  # and image embeddings
    return prompt if isinstance(prompt, torch.Tensor) and prompt.ndim == 3 else None


def prompt_layers(block: nn.Module) -> dict[str, Any]:
    """The layers that probably project the prompt. A wrong guess costs time and no more."""
    modules = named_modules(block)
    found: dict[str, Any] = {}
    for path, module in modules.items():
        attributes = vars(module)
        is_direct = not attributes.get("fused_projections") and "norm_cross" in attributes
        if attributes.get("is_cross_attention") and is_direct:
            found |= {name: modules.get(name) for name in (f"{path}.to_k", f"{path}.to_v")}
    return {name: layer for name, layer in found.items() if type(layer) is nn.Linear}


def image_prompters(block: nn.Module) -> dict[str, Any]:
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
        """Return whether they have changed. The address changes only with the nesting."""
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


class _Projected(TorchFunctionMode):
    def __init__(self, prompt: Any, results: list[tuple[Any, torch.Tensor]]) -> None:
        super().__init__()
        self._prompt, self._results = prompt, results

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) == 3 and args[0] is self._prompt:
            for layer, result in self._results:
                if args[1] is layer.weight and args[2] is layer.bias:
                    return result
        return func(*args, **(kwargs or {}))


class Conditioned(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = view_of(block)
        # Tells `State` which attributes are inputs of the program, and so need no guard.
        self.swept = swept_in(block, "block")

    def forward(
        self, args: Any, kwargs: Any, projections: dict[str, torch.Tensor], scales: Any
    ) -> Any:
        block: Any = self.block
        results = [(block.get_submodule(name), result) for name, result in projections.items()]
        if any(result.shape[-1] != len(layer.weight) for layer, result in results):
            raise Uncompilable("a projection has another width")  # asking also fixes the widths
        with _Projected(prompt_of(kwargs), results), self._scaled(scales):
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
