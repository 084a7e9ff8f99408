"""Loading a LoRA: diffusers parses and injects it, and it arrives whole or not at all."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from hotplate.errors import HotplateError, LoraError
from hotplate.lora.parsing import LoraFile, adapters_in
from hotplate.programs.watch import Watch
from hotplate.torch_private import CHILDREN, WEIGHTS, version


def load(pipe: Any, plain: Callable[..., Any], source: Any, *args: Any, **kwargs: Any) -> None:
    """Run diffusers' `load_lora_weights`, mend what it gets wrong, and undo it all on an error."""
    models = {name: m for name, m in pipe.components.items() if isinstance(m, nn.Module)}
    file = LoraFile(models, pipe.lora_state_dict)
    label = (
        "the LoRA"
        if isinstance(source, dict)
        else f"the LoRA {kwargs.get('weight_name') or source}"
    )
    if isinstance(source, str | os.PathLike):
        source = os.path.expanduser(source)  # noqa: PTH111
        if source.endswith((".safetensors", ".bin", ".pt")) and not os.path.exists(source):  # noqa: PTH110
            raise LoraError(f"{label} does not exist; give a file, a folder or a Hub id")
    before, is_hotswap = adapters_in(models), bool(kwargs.get("hotswap") or any(args[1:2]))
    try:
        with _undoing_on_error(models.values(), is_hotswap):
            with torch.inference_mode(False), _parsing_with(pipe, file.parse):
                plain(source, *args, **kwargs)
            swapped = kwargs.get("adapter_name", args[0] if args else None)
            file.finish(before, swapped if is_hotswap else None)
    except HotplateError as error:
        raise LoraError(f"{label} was not loaded: {error}") from error.__cause__
    except Exception as error:  # each layout's converter has errors of its own
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise LoraError(f"{label} was not loaded: {cause}") from error


@contextlib.contextmanager
def _parsing_with(pipe: Any, parse: Callable[..., Any]) -> Iterator[None]:
    try:
        vars(pipe)["lora_state_dict"] = parse
        yield
    finally:
        del vars(pipe)["lora_state_dict"]


@contextlib.contextmanager
def _undoing_on_error(models: Any, is_hotswap: bool) -> Iterator[None]:
    watch, parameters = Watch(), [p for model in models for p in model.parameters()]
    for module in (module for model in models for module in model.modules()):
        attributes = vars(module)
        watch.table(attributes)
        if hasattr(config := attributes.get("_internal_dict"), "__dict__"):
            watch.table(vars(config))  # FLUX's control LoRAs write into it
        is_peft = "base_layer" in attributes[CHILDREN]
        for name, value in attributes.items():
            if name in (CHILDREN, *WEIGHTS, "peft_config") or (is_peft and type(value) is dict):
                watch.table(value)
    checkpoint, flags = watch.checkpoint(), [p.requires_grad for p in parameters]
    # Loading writes in place only into norms, for FLUX's control LoRAs, and into swapped factors.
    named = (item for model in models for item in model.named_parameters())
    written = [
        p
        for name, p in named
        if (p.ndim == 1 and "norm" in name) or (is_hotswap and "lora_" in name)
    ]
    saved = [(p, version(p), p.detach().clone()) for p in written]
    try:
        yield
    except BaseException:
        checkpoint.restore()
        for parameter, flag in zip(parameters, flags, strict=True):
            parameter.requires_grad_(flag)
        for parameter, seen, data in saved:
            if version(parameter) != seen:
                parameter.detach().copy_(data)
        raise
