"""What an attention kernel has to provide."""

from typing import NamedTuple, Protocol

import torch


class AttentionCall(NamedTuple):
    """One call of scaled dot-product attention, without its data.

    Shapes are those of the block's first call, usually (batch, heads, tokens, head size).
    """

    device: torch.device
    dtype: torch.dtype
    query_shape: tuple[int, ...]
    key_shape: tuple[int, ...]
    value_shape: tuple[int, ...]
    mask_shape: tuple[int, ...] | None
    mask_dtype: torch.dtype | None
    is_causal: bool
    scale: float | None
    enable_gqa: bool


class AttentionKernel(Protocol):
    """Computes what `F.scaled_dot_product_attention` does without dropout."""

    def supports(self, call: AttentionCall) -> bool:
        """Whether to try the kernel on `call`. It must be False where its library is missing.

        The program will also serve other batch sizes and token counts, without asking again.
        """

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        *,
        is_causal: bool,
        scale: float | None,
        enable_gqa: bool,
    ) -> torch.Tensor:
        """Attend. It runs on real tensors to be timed, and on fake ones to be compiled.

        A `RuntimeError` on the real ones counts as not supporting the call.
        """
