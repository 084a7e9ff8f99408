"""CUDA's autocast for the stand-in device: `torch.autocast(standin.TYPE, torch.bfloat16)`.

As on CUDA, the cast of a float32 leaf that requires gradients is cached unless
`torch.is_autocast_cache_enabled()` is false, and lives until the outermost `with` ends.
"""

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_KEY = torch._C.DispatchKey.AutocastPrivateUse1
_TYPE = "privateuseone"

# The part of CUDA's lists (ATen/autocast_mode.h) that diffusion models use.
_LOWER_PRECISION = (
    *(aten.conv1d.default, aten.conv2d.default, aten.conv3d.default, aten.convolution.default),
    *(aten.conv_transpose1d.default, aten.conv_transpose2d.input, aten.conv_transpose3d.input),
    *(aten.linear.default, aten.matmul.default, aten.mm.default, aten.addmm.default),
    *(aten.bmm.default, aten.baddbmm.default, aten.einsum.default),
    aten.scaled_dot_product_attention.default,
)
_FLOAT32 = (
    *(aten.layer_norm.default, aten.native_layer_norm.default, aten.group_norm.default),
    *(aten.exp.default, aten.log.default, aten.rsqrt.default, aten.pow.Tensor_Scalar),
    *(aten.softmax.int, aten.sum.default, aten.sum.dim_IntList, aten.cumsum.default),
    *(aten.upsample_nearest2d.default, aten.upsample_bilinear2d.default),
)

# By the source's address. A cast outlives its source, whose address a weak reference reserves.
cached_casts: dict[int, tuple[Any, torch.Tensor]] = {}


def _cast(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    is_eligible = tensor.device.type == _TYPE and tensor.is_floating_point()
    if not is_eligible or tensor.dtype in (dtype, torch.float64):
        return tensor
    is_weight = tensor.requires_grad and tensor.is_leaf and not tensor._is_view()
    if not (is_weight and tensor.dtype == torch.float32 and torch.is_autocast_cache_enabled()):
        return tensor.to(dtype)
    if tensor._cdata not in cached_casts:
        cached_casts[tensor._cdata] = torch._C._WeakTensorRef(tensor), tensor.to(dtype)
    return cached_casts[tensor._cdata][1]


def _kernel(op: Any, dtype: torch.dtype | None, *args: Any, **kwargs: Any) -> Any:
    cast = functools.partial(_cast, dtype or torch.get_autocast_dtype(_TYPE))
    excluded = torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(_KEY))
    with excluded, torch._C.DisableTorchFunction():
        args, kwargs = tree_map_only(torch.Tensor, cast, (args, kwargs))
        return op(*args, **kwargs)


def register() -> list[torch.library.Library]:
    library, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for ops, dtype in ((_LOWER_PRECISION, None), (_FLOAT32, torch.float32)):
        for op in ops:
            library.impl(op, functools.partial(_kernel, op, dtype), _KEY.name)
    others.fallback(torch.library.fallthrough_kernel, _KEY.name)
    clear_torchs = torch.clear_autocast_cache

    def clear() -> None:
        clear_torchs()
        cached_casts.clear()

    # Python cannot add to torch's own cache, and nothing else tells that the last `with` has ended.
    torch.clear_autocast_cache = clear
    return [library, others]
