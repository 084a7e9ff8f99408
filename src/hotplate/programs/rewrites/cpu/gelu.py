"""The tanh form of GELU through a sigmoid, whose exponential a CPU computes much faster."""

import math
from typing import Any

import torch


def gelu(x: torch.Tensor, *, approximate: str = "none") -> Any:
    if approximate != "tanh":
        return NotImplemented
    values = x.to(torch.promote_types(x.dtype, torch.float32))
    inner = math.sqrt(2 / math.pi) * (values + 0.044715 * values * values * values)
    return (values * torch.sigmoid(2 * inner)).to(x.dtype)  # (1 + tanh(u)) / 2 is sigmoid(2u)
