"""Reading peft's layers: where they are, what they wrap, and whether they can be merged.

They are recognized by their structure, so this file does not import peft.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import nn

from hotplate.programs.state import has_own_forward
from hotplate.torch_private import CHILDREN, CONV_FORWARD, FORWARD_HOOKS, PARAMETERS
from hotplate.weights.aliases import memory_of
from hotplate.weights.tables import Slot

MATMUL_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
# The attributes that decide what a convolution computes, besides its weights.
CONV_SETTINGS = ("stride", "padding", "dilation", "padding_mode", "groups", CONV_FORWARD)
_LORA_MODULES = ("peft.tuners.lora.layer", "peft.tuners.lora.torchao")
# Where peft keeps an adapter's down and up factors, its bias, and DoRA's magnitude.
_FACTORS = (
    ("lora_A", "weight"),
    ("lora_B", "weight"),
    ("lora_B", "bias"),
    ("lora_magnitude_vector", "weight"),
)


def is_adapter_layer(module: nn.Module) -> bool:
    """Whether `module` is one of peft's wrappers, which keep the original layer inside."""
    return "base_layer" in vars(module)[CHILDREN]


def adapter_layers(root: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yield peft's layers in `root`, with their names."""
    return ((name, module) for name, module in root.named_modules() if is_adapter_layer(module))


def is_lora_layer(layer: Any) -> bool:
    """Whether an adapter's layer is a LoRA's, and not a LoKr's or a LoHa's, for example."""
    return type(layer).__module__ in _LORA_MODULES


def has_unknown_variant(layer: Any) -> bool:
    """Whether a LoRA's layer has a variant other than DoRA."""
    return any(not type(each).__name__.startswith("Dora") for each in layer.lora_variant.values())


def factor_slots(layer: Any, adapter: str) -> list[Slot | None]:
    """Return the slots of an adapter's down, up, bias and magnitude, or None for what it lacks."""

    def slot(kind: str, name: str) -> Slot | None:
        modules = vars(layer)[CHILDREN].get(kind)
        module = None if modules is None else vars(modules)[CHILDREN].get(adapter)
        table: Any = {} if module is None else vars(module)[PARAMETERS]
        return None if table.get(name) is None else Slot(table, name)

    return [slot(kind, name) for kind, name in _FACTORS]


def merge_obstacle(layer: Any, uses: Counter[Hashable]) -> str:
    """Say why merging would not give what the layer computes, or return "" if it would.

    `uses` counts how often the model uses each weight, by `memory_of`.
    """
    base = layer.base_layer
    is_matmul = type(base) in MATMUL_LAYERS and getattr(base, "groups", 1) == 1
    if not is_lora_layer(layer) or not is_matmul:
        return f"a {type(layer).__name__} adapter on a {type(base).__name__} cannot be merged"
    if has_unknown_variant(layer):
        return "its variant of LoRA cannot be merged"
    inside = list(layer.modules())
    has_hook = any(vars(m)[kind] for m in inside for kind in FORWARD_HOOKS)
    if has_hook or not all(map(has_own_forward, inside)):
        return "the layer has a hook"
    if any(isinstance(m, nn.Dropout) and m.training and m.p for m in inside):
        return "its dropout is on (it is off after .eval())"
    if not all(_composes(layer.lora_A[name], layer.lora_B[name], base) for name in layer.lora_A):
        return "its factors do not compute as its layer does, as with another padding mode"
    weight: torch.Tensor = base.weight
    if type(weight) is not nn.Parameter and not hasattr(weight, "__tensor_flatten__"):
        return f"its weight is a {type(weight).__name__}"
    if uses[memory_of(weight)] > 1:
        return "its weight is tied to another layer's"
    if base.bias is None and any(up.bias is not None for up in layer.lora_B.values()):
        return "it adds a bias to a layer that has none"
    return ""


def _composes(down: Any, up: Any, base: Any) -> bool:
    """Whether `up` after `down` is `base`'s operation with the product of their weights."""
    if {type(down), type(up)} != {type(base)}:
        return False
    if isinstance(base, nn.Linear):
        return True
    # The padding mode does not matter without padding.
    names = [name for name in CONV_SETTINGS if name != "padding_mode" or any(base.padding)]
    is_pointwise = {*up.stride, *up.kernel_size} == {1} and not any(up.padding)
    is_replaced = any(CONV_FORWARD in vars(each) for each in (down, up, base))
    is_alike = all(vars(down).get(name) == vars(base).get(name) for name in names)
    return is_alike and is_pointwise and not is_replaced
