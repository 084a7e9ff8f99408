"""LoRAs with random factors, for a denoiser's attention and feed-forward layers."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from hotplate.hf import calling

_TARGETS = ("to_q", "to_k", "to_v", "to_out.0", "net.0.proj", "net.2", "proj_mlp")
_WEAK = 0.01  # as trained ones are: it changes each weight by about a fiftieth


def factors(model: nn.Module, seed: int, rank: int, gain: float = _WEAK) -> dict[str, torch.Tensor]:
    """Return a LoRA's state dict, with peft's keys."""
    generator = torch.Generator().manual_seed(seed)
    tensors: dict[str, torch.Tensor] = {}
    for name, layer in model.named_modules():
        if name.endswith(_TARGETS) and isinstance(layer, nn.Linear):
            rows, columns = layer.out_features, layer.in_features
            down = torch.randn(rank, columns, generator=generator) / columns**0.5
            up = torch.randn(rows, rank, generator=generator) * gain / rank**0.5
            tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    return tensors


def load(model: Any, tensors: dict[str, torch.Tensor], name: str) -> None:
    model.load_lora_adapter(tensors, prefix=None, adapter_name=name, low_cpu_mem_usage=True)


def write(pipe: Any, file: Path, seed: int, rank: int) -> None:
    """Save a LoRA that is strong enough to show in an 8-bit image. `pipe` must have none yet."""
    name = calling.denoiser_name(pipe)
    tensors = factors(getattr(pipe, name), seed, rank, gain=0.2)
    file.parent.mkdir(exist_ok=True)
    save_file({f"{name}.{key}": tensor for key, tensor in tensors.items()}, file)
