"""Sees through peft's adapter layers, to the layers that own a model's weights."""

from collections.abc import Iterator

from torch import nn

from hotplate.torch_private import CHILDREN


def without_adapters(module: nn.Module) -> nn.Module:
    """Return the original layer inside peft's wrappers, or `module` itself."""
    while (base := vars(module)[CHILDREN].get("base_layer")) is not None:
        module = base
    return module


def base_modules(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """`named_modules` as it would be with no adapter loaded."""
    module = without_adapters(module)
    yield name, module
    for child_name, child in module.named_children():
        yield from base_modules(child, f"{name}.{child_name}".lstrip("."))
