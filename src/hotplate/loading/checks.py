"""Checks of what was loaded. The libraries fill gaps with random numbers, and only log it."""

import warnings
from collections.abc import Collection
from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase

from hotplate.errors import HotplateError, HotplateWarning, named
from hotplate.loading.scaled_fp8 import is_quantization_key

_REMEDY = "download it again, and check that its weights and configuration belong together"


def check_keys(
    model: nn.Module,
    label: str,
    *,
    missing: Collection[str] = (),
    mismatched: Collection[str] = (),
    unused: Collection[str] = (),
) -> None:
    """Refuse a model whose file does not fill it, or has layers and scales that it would skip."""
    if scales := list(filter(is_quantization_key, unused)):
        raise HotplateError(
            f"{label} is quantized, and its configuration does not say how, so {named(scales)} "
            "would be lost; give a model in float, and pass --quantize to save memory"
        )
    # Files often hold more than the model needs: a language model's head, or a stored buffer.
    inside = tuple(f"{name}." for name, _ in model.named_children())
    skipped = [key for key in unused if key.startswith(inside) and key.endswith(("weight", "bias"))]
    for keys, fault in (
        (missing, "lacks {}"),
        (mismatched, "has another shape for {} than its configuration"),
        (skipped, "has {}, for which its configuration has no layer"),
    ):
        if keys:
            raise HotplateError(f"{label} {fault.format(named(keys))}; {_REMEDY}")
    if unused:
        message = f"{label} has {named(unused)}, which {type(model).__name__} does not use"
        warnings.warn(message, HotplateWarning, stacklevel=2)


def unfilled(model: nn.Module) -> set[str]:
    """Return the names of the weights that loading left without data."""
    return {name for name, tensor in model.state_dict().items() if tensor.is_meta}


def checked(pipe: Any, source: str) -> Any:
    """Return `pipe` with its models in eval mode, if it has all its weights and vocabularies."""
    for name, component in pipe.components.items():
        if isinstance(component, nn.Module):
            check_keys(component, f"the {name} of {source}", missing=unfilled(component))
            component.eval()
        # Without its files a tokenizer still loads, and reads every word as unknown.
        elif isinstance(component, PreTrainedTokenizerBase) and (
            component.encode("a red fox") == component.encode("a big owl")
        ):
            raise HotplateError(f"the {name} of {source} has no vocabulary; download it again")
    return pipe
