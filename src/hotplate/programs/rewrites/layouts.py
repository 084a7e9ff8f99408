"""Questions about a traced tensor that add no guard."""

import torch

from hotplate.torch_private import size_expression


def is_channels_last(tensor: torch.Tensor) -> bool:
    """With one channel both layouts look alike, and libraries then choose differently."""
    if tensor.ndim != 4:
        return False
    channels, stride = size_expression(tensor.shape[1]), size_expression(tensor.stride(1))
    return channels != 1 and stride == 1


def is_autocast(tensor: torch.Tensor) -> bool:
    """A call that is recorded whole would lose the casts that autocast adds inside it."""
    kind = tensor.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
