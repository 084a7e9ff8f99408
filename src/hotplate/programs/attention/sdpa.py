"""torch's own attention backends, as attention kernels."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from hotplate.programs.attention.protocol import AttentionCall


@dataclass(frozen=True)
class SdpaKernel:
    """`F.scaled_dot_product_attention`, held to one backend."""

    backend: SDPBackend

    def supports(self, call: AttentionCall) -> bool:
        return True  # torch knows its rules best, and raises for a call that breaks them

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        **options: Any,
    ) -> torch.Tensor:
        with sdpa_kernel(self.backend):
            return F.scaled_dot_product_attention(query, key, value, mask, **options)
