"""The conventions of diffusers and transformers: their roles, hooks, switches and arguments."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, attention_backend
from PIL.Image import Image
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import output_capturing

from hotplate import hf_private
from hotplate.programs import scan
from hotplate.programs.scan.libraries import package_of
from hotplate.runtime.library import ArgumentWindow, Role
from hotplate.torch_private import tensors_in, tree_leaves

# Three float32 channels, doubled for guidance, and the copies made on the way.
_BYTES_PER_PIXEL = 64


def switches() -> tuple[Any, ...]:
    """Return the process-wide settings of diffusers and transformers that a trace freezes."""
    return (hf_private.attention_backend(),)


def switched(wanted: tuple[Any, ...], /) -> contextlib.AbstractContextManager[None]:
    """Set the process-wide settings to what `switches` has returned in another process."""
    return contextlib.nullcontext() if wanted == switches() else attention_backend(*wanted)


@scan.finds_registered_code
def _attention_functions(instance: Any) -> Iterator[tuple[Mapping[Any, Any], Any]]:
    """Yield the entries in attention registries that a processor or a model's config selects."""
    if hasattr(type(instance), hf_private.ATTENTION_BACKEND):
        yield from hf_private.attention_backend_entries(instance)
    elif isinstance(instance, PreTrainedConfig):
        for interface in (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS):
            yield from hf_private.attention_interface_entries(interface, instance)


def use_native_attention(processor: Any) -> None:
    """Select torch's own attention, since some other backends have no backward pass."""
    if hasattr(processor, hf_private.ATTENTION_BACKEND):
        setattr(processor, hf_private.ATTENTION_BACKEND, AttentionBackendName.NATIVE)


def captures_outputs(hook: Any) -> bool:
    """Whether this is how transformers collects hidden states or attention maps."""
    return getattr(hook, "__globals__", None) is vars(output_capturing)


def is_inert(hook: Any) -> bool:
    """Whether it is a hook that transformers leaves behind, in a call that asks for no maps."""
    if not captures_outputs(hook):
        return False
    key = hook.__closure__[hook.__code__.co_freevars.index("key")].cell_contents
    return key not in hf_private.captured_outputs()


def role_of(model: nn.Module) -> Role:
    if isinstance(model, PreTrainedModel):
        return Role.ENCODER
    if hasattr(model, "decode"):
        return Role.AUTOENCODER
    return Role.CONTROL if "ControlNet" in type(model).__name__ else Role.DENOISER


def is_denoiser(name: str) -> bool:
    """Whether a pipeline's component of this name is a denoiser."""
    return name.startswith(("unet", "transformer"))


def denoisers_in(models: Mapping[str, nn.Module]) -> list[nn.Module]:
    return [model for name, model in models.items() if is_denoiser(name)]


@functools.lru_cache(maxsize=64)
def _scale_keywords(forward: Any) -> tuple[str, ...]:
    """Return the arguments of a model's `forward` in which it looks for a LoRA scale."""
    names = [name for name in inspect.signature(forward).parameters if "attention_kwargs" in name]
    while forward is not None:
        if "scale_lora_layers" in getattr(getattr(forward, "__code__", None), "co_names", ()):
            return tuple(names)
        forward = getattr(forward, "__wrapped__", None)
    return ()


def take_lora_scale(module: nn.Module, kwargs: dict[str, Any]) -> tuple[dict[str, Any], float]:
    """Return `kwargs` without the LoRA scale, and that scale.

    The model would walk through all its layers to apply it, and again to undo that.
    """
    for name in _scale_keywords(type(module).forward):
        if (options := kwargs.get(name)) is not None:
            others = {key: value for key, value in options.items() if key != "scale"}
            # An empty dict would get other programs than None does.
            return kwargs | {name: others or None}, float(options.get("scale", 1.0))
    return kwargs, 1.0


def without_key_value_cache(module: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Keep a language model that encodes a prompt from filling a cache, which is never read."""
    is_encoder = isinstance(module, PreTrainedModel)
    caches = is_encoder and getattr(module.config.get_text_config(), "use_cache", False)
    is_decided = {"use_cache", "past_key_values", "cache"} & kwargs.keys()
    return kwargs | {"use_cache": False} if caches and not is_decided else kwargs


def has_callback(kwargs: dict[str, Any]) -> bool:
    """Whether a pipeline's call is given code of the user's."""
    given = (getattr(value, "func", value) for value in kwargs.values() if callable(value))
    return any(package_of(getattr(f, "__func__", f)) != "hotplate" for f in given)


def quiet_copy(pipe: Any, cls: type) -> Any:
    """Return a `cls` with `pipe`'s models, whose calls show no progress and leave `pipe` alone."""
    copied: Any = object.__new__(cls)
    schedulers = {n: copy.deepcopy(s) for n, s in pipe.components.items() if "scheduler" in n}
    vars(copied).update(vars(pipe) | schedulers)
    copied.set_progress_bar_config(disable=True)
    return copied


def pipeline_bytes(args: Any, kwargs: dict[str, Any]) -> int:
    """Estimate what a pipeline's own code holds on the device: the images that it prepares."""
    images = [
        leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Image | torch.Tensor)
    ]
    pixels = sum(i.width * i.height if isinstance(i, Image) else i.numel() // 3 for i in images)

    def count(name: str) -> int:
        return value if isinstance(value := kwargs.get(name), int) else 1

    prompts = kwargs.get("prompt", args[0] if args else None)
    batch = count("num_images_per_prompt") * (len(prompts) if isinstance(prompts, list) else 1)
    return _BYTES_PER_PIXEL * batch * max(pixels, count("height") * count("width") * len(images))


def other_paddings(kwargs: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the same call with padded prompts and without. An unpadded one drops its masks."""
    for name, mask in kwargs.items():
        masked = kwargs.get("input_ids" if name == "attention_mask" else name.removesuffix("_mask"))
        if name == "attention_mask" and torch.is_tensor(mask) and mask.ndim == 2:
            yield kwargs | {name: torch.ones_like(mask)}
            yield kwargs | {name: torch.ones_like(mask).index_fill(1, mask.new_ones(1).long(), 0)}
        elif name.endswith("_states_mask") and torch.is_tensor(masked):
            full = torch.ones(masked.shape[:2], dtype=torch.long, device=masked.device)
            yield kwargs | {name: full if mask is None else None}


def used_outputs(output: Any) -> list[torch.Tensor]:
    """Return the outputs that pipelines use. Of an encoder's many, those are the hidden states."""
    if getattr(output, "last_hidden_state", None) is not None:
        return [output.last_hidden_state]
    if getattr(output, "hidden_states", None):
        return [output.hidden_states[-1]]
    return [tensor for tensor in tensors_in(output) if tensor.is_floating_point()]


def frame_cache_window(block: nn.Module) -> ArgumentWindow | None:
    """Return what shows a causal video VAE's block only its own part of the frame cache.

    Each block is passed the cache of every layer, and a moving index into it. With its entries
    starting at index 0, alike blocks share a program.
    """
    signature = _signature(type(block).forward)
    if not {"feat_cache", "feat_idx"} <= signature.parameters.keys():
        return None
    entries = sum(m.kernel_size[0] > 1 for m in block.modules() if isinstance(m, nn.Conv3d))

    @contextlib.contextmanager
    def window(args: Any, kwargs: Any) -> Iterator[tuple[Any, Any]]:
        call = signature.bind(None, *args, **kwargs)
        cache, index = call.arguments.get("feat_cache"), call.arguments.get("feat_idx")
        if cache is None or index is None:
            yield args, kwargs
            return
        own = slice(index[0], index[0] + entries)
        call.arguments |= {"feat_cache": (shown := cache[own]), "feat_idx": (used := [0])}
        yield call.args[1:], call.kwargs
        cache[own] = shown
        index[0] += used[0]

    return window


@functools.lru_cache(maxsize=64)
def _signature(forward: Any) -> inspect.Signature:
    return inspect.signature(forward)
