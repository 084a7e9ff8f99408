"""Attention as one node of a trace, with a mask that needs no guard on its length."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import fx
from torch.overrides import TorchFunctionMode

from hotplate.programs.attention import KERNELS
from hotplate.programs.rewrites.patterns import calls, fixed, is_autocast
from hotplate.torch_private import FUSED_ATTENTION, size_expression, whole

_MASK_ALIGNMENT = 8


@whole
def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    options: dict[str, Any],
    kernel: str | None,
) -> torch.Tensor:
    """Attend with the registered kernel of this name. With none, torch chooses."""
    function: Any = KERNELS[kernel] if kernel else F.scaled_dot_product_attention
    return function(query, key, values, aligned(mask, query.dtype), **options)


def aligned(mask: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor | None:
    """Return the mask with strides that are multiples of 8 at any length.

    Otherwise torch and Inductor ask whether they are, and each answer gets a program.
    """
    if mask is None or mask.ndim < 2 or fixed(size_expression(mask.shape[-1])):
        return mask
    for dim in range(mask.ndim - 1):
        if size_expression(mask.stride(dim)) == 0:  # it stays as small as it is in memory
            mask = mask.narrow(dim, 0, 1)
    if mask.dtype == torch.bool:
        if size_expression(mask.shape[-2]) != 1:
            return mask  # a query may be left with no key, which torch treats apart by backend
        mask = torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -torch.inf)
    length = mask.shape[-1]
    room = (length // _MASK_ALIGNMENT + 1) * _MASK_ALIGNMENT
    padded = F.pad(mask, (0, room - length)).contiguous()
    return padded.as_strided(mask.shape, padded.stride())


class KeepingAttention(TorchFunctionMode):
    """Around a trace, records attention as `attend`, unless the user has chosen its backend."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = _intercept if func is F.scaled_dot_product_attention else func
        return handler(*args, **(kwargs or {}))


def _intercept(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    options: dict[str, Any] = {"is_causal": bool(is_causal), "enable_gqa": bool(enable_gqa)}
    options["scale"] = None if scale is None else float(scale)
    # cuDNN cannot take a single key, nor on some GPUs a single query. torch asks that without a
    # guard, so a program would go on to use it. Asking here adds one.
    for tokens in (query.shape[-2], key.shape[-2]):
        bool(tokens == 1)
    casts = is_autocast(query)
    if not (casts or dropout_p or _is_chosen()):
        return attend(query, key, value, attn_mask, options, None)
    mask = attn_mask if casts else aligned(attn_mask, query.dtype)
    return F.scaled_dot_product_attention(query, key, value, mask, dropout_p, **options)


def _is_chosen() -> bool:
    """Whether the user has switched a backend off, with `sdpa_kernel` or through diffusers."""
    cuda = torch.backends.cuda
    fused = cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()
    return not (all(fused) and cuda.math_sdp_enabled())


def attentions(graph: fx.Graph) -> list[Any]:
    """Return every node whose first arguments are queries, keys and values."""
    return calls(graph, attend, *FUSED_ATTENTION)
