"""Loading a LoRA atomically: diffusers parses and injects it, and an error undoes everything."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn

from hotplate import hf_private
from hotplate.errors import HotplateError, LoraError
from hotplate.lora.layers import is_adapter_layer
from hotplate.lora.parsing import LoraFile, loaded_adapters
from hotplate.programs.watch import Watch
from hotplate.torch_private import CHILDREN, WEIGHTS, version


def load(pipe: Any, plain: Callable[..., Any], source: Any, *args: Any, **kwargs: Any) -> None:
    """Run `plain`, which is the pipeline's own `load_lora_weights`, with checks and fixes.

    Any failure raises `LoraError`, and leaves the pipeline as it was.
    """
    models = {name: m for name, m in pipe.components.items() if isinstance(m, nn.Module)}
    file = LoraFile(models, pipe.lora_state_dict)
    name = "" if isinstance(source, dict) else kwargs.get("weight_name") or source
    label = f"the LoRA {name}" if name else "the LoRA"
    if isinstance(source, str | os.PathLike):
        source = os.path.expanduser(source)  # noqa: PTH111
        if source.endswith((".safetensors", ".bin", ".pt")) and not os.path.exists(source):  # noqa: PTH110
            raise LoraError(f"{label} does not exist; give a file, a folder or a Hub id")
    before, is_hotswap = loaded_adapters(models), bool(kwargs.get("hotswap") or any(args[1:2]))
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
    """Make `pipe` call `parse` in place of its `lora_state_dict`."""
    try:
        vars(pipe)["lora_state_dict"] = parse
        yield
    finally:
        del vars(pipe)["lora_state_dict"]


@contextlib.contextmanager
def _undoing_on_error(models: Collection[nn.Module], is_hotswap: bool) -> Iterator[None]:
    """Restore the models' layers, flags and overwritten weights if the body raises."""
    watch, parameters = Watch(), [p for model in models for p in model.parameters()]
    for module in (module for model in models for module in model.modules()):
        attributes = vars(module)
        watch.table(attributes)
        if hasattr(config := attributes.get(hf_private.CONFIG_DICT), "__dict__"):
            watch.table(vars(config))  # FLUX's control LoRAs write into it
        is_peft = is_adapter_layer(module)
        for name, value in attributes.items():
            if name in (CHILDREN, *WEIGHTS, "peft_config") or (is_peft and type(value) is dict):
                watch.table(value)
    snapshot, flags = watch.snapshot(), [p.requires_grad for p in parameters]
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
        snapshot.restore()
        for parameter, flag in zip(parameters, flags, strict=True):
            parameter.requires_grad_(flag)
        for parameter, seen, data in saved:
            if version(parameter) != seen:
                parameter.detach().copy_(data)
        raise
