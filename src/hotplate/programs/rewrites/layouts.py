"""Questions about a traced tensor's layout that add no guard."""

import torch

from hotplate.torch_private import size_expression


def is_channels_last(tensor: torch.Tensor) -> bool:
    """With one channel both layouts look alike, and libraries then choose differently."""
    if tensor.ndim != 4:
        return False
    channels, stride = size_expression(tensor.shape[1]), size_expression(tensor.stride(1))
    return channels != 1 and stride == 1
