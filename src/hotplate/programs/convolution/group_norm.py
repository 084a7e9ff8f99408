"""`hotplate::group_norm_factors`: a group norm as a scale and a shift for each image and channel.

The convolution after it applies them as it reads the image, so the normalized one is never stored.
"""

import functools
from typing import Any

import torch

from hotplate.programs import operators
from hotplate.programs.job import Argument
from hotplate.programs.shared_kernel import SharedKernel
from hotplate.weights.layout import materialized

DTYPES = torch.float32, torch.bfloat16, torch.float16
# The sums walk down one vector of channels at a time, over pixels that must stay in the cache.
_PIXELS_AT_ONCE = 32


def factors(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, groups: int, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return float32 factors that broadcast over `x`, whose channels come last."""
    batch, *sides, channels = x.shape
    run = _run_length(x.numel() // (batch * channels))
    pixels = x.contiguous().view(batch, -1, run, groups, channels // groups)
    weight, bias = (each.float().contiguous().view(groups, -1) for each in (weight, bias))
    scale, shift = _KERNELS[x.dtype](pixels, weight, bias, _as_tensor(eps))
    shape = batch, *[1] * len(sides), channels
    return scale.view(shape), shift.view(shape)


def _factors(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: torch.Tensor
) -> list[torch.Tensor]:
    """`x` is (images, runs, pixels of a run, groups, channels of a group)."""
    # In float64 the mean square less the squared mean keeps enough digits, so one pass will do.
    values = x.flatten(3).double()
    count = x.shape[1] * x.shape[2] * x.shape[4]

    def per_group(terms: torch.Tensor) -> torch.Tensor:
        # Over all channels first: the 4 to 16 of a group would leave most of a vector empty.
        per_channel = materialized(materialized(terms.sum(2)).sum(1))
        return per_channel.view(x.shape[0], *weight.shape).sum(2, keepdim=True) / count

    mean = per_group(values)
    variance = (per_group(values * values) - mean * mean).clamp(min=0)
    scale = weight * torch.rsqrt(variance + eps)
    return [scale.float(), (bias - mean * scale).float()]


@functools.lru_cache(256)
def _run_length(pixels: int) -> int:
    """The divisor of `pixels` that is nearest to the best length, and no shorter if it can be."""
    return next((n for n in range(_PIXELS_AT_ONCE, pixels) if pixels % n == 0), pixels)


@functools.lru_cache(16)
def _as_tensor(eps: float) -> torch.Tensor:
    return torch.full((1,), eps, dtype=torch.float64, device="cpu")


def _sample(dtype: torch.dtype) -> list[torch.Tensor]:
    how: Any = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float32}
    x, weight, bias = (
        torch.randn(s, device="cpu", **how) for s in [(2, 3, 5, 7, 3), *[(7, 3)] * 2]
    )
    return [(x + 2).to(dtype), weight, bias, _as_tensor(0.1)]


def _kernel(dtype: torch.dtype) -> SharedKernel:
    affine = Argument(torch.float32, ("groups", "width"))
    pixels = Argument(dtype, ("images", "runs", "run", "groups", "width"))
    return SharedKernel(
        f"group-norm-{str(dtype).removeprefix('torch.')}",
        _factors,
        [pixels, affine, affine, Argument(torch.float64, (1,))],
        {"images": 2, "runs": 64, "run": _PIXELS_AT_ONCE, "groups": 32, "width": 10},
        functools.partial(_sample, dtype),
    )


def _fake(x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
    shape = x.shape[0], *[1] * (x.ndim - 2), x.shape[-1]
    return x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.float32)


_KERNELS = {dtype: _kernel(dtype) for dtype in DTYPES}
FACTORS = operators.define(
    "group_norm_factors(Tensor x, Tensor weight, Tensor bias, int groups, float eps)"
    " -> (Tensor, Tensor)",
    factors,
    _fake,
    lambda given: [_KERNELS[given["x"].meta["val"].dtype]],
)
