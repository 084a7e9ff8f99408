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
_LONGEST_RUN = 256


def factors(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, groups: int, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return float32 factors that broadcast over `x`, whose channels come last."""
    batch, *sides, channels = x.shape
    run = _run_length(x.numel() // (batch * channels))
    pixels = x.contiguous().view(batch, -1, run, groups, channels // groups)
    weight, bias = (each.float().contiguous().view(groups, -1) for each in (weight, bias))
    scale, shift = KERNELS[x.dtype](pixels, weight, bias, _as_tensor(eps))
    shape = batch, *[1] * len(sides), channels
    return scale.view(shape), shift.view(shape)


def _factors(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: torch.Tensor
) -> list[torch.Tensor]:
    """`x` is (images, runs, pixels of a run, groups, channels of a group)."""
    # Around one of its own pixels, a run's sums keep their digits however large the mean is.
    values, run = x.flatten(3).float(), x.shape[2]
    offsets = values - values[:, :, :1]
    sums, squares = (materialized(each.sum(2)).double() for each in (offsets, offsets * offsets))
    first = values[:, :, 0].double()

    def mean_of(terms: torch.Tensor) -> torch.Tensor:
        # Over all channels first: the 4 to 16 of a group would leave most of a vector empty.
        per_channel = materialized(terms.sum(1)).view(x.shape[0], *weight.shape)
        return per_channel.sum(2, keepdim=True) / (x.shape[1] * run * x.shape[4])

    mean = mean_of(sums + run * first)
    variance = (mean_of(squares + first * (2 * sums + run * first)) - mean * mean).clamp(min=0)
    scale = weight * torch.rsqrt(variance + eps)
    return [scale.float(), (bias - mean * scale).float()]


@functools.lru_cache(256)
def _run_length(pixels: int) -> int:
    """Return the largest divisor of `pixels` that is not too long."""
    return next(run for run in range(_LONGEST_RUN, 0, -1) if pixels % run == 0)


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
        {"images": 2, "runs": 2, "run": _LONGEST_RUN, "groups": 32, "width": 10},
        functools.partial(_sample, dtype),
    )


def _fake(x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, torch.Tensor]:
    shape = x.shape[0], *[1] * (x.ndim - 2), x.shape[-1]
    return x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.float32)


KERNELS = {dtype: _kernel(dtype) for dtype in DTYPES}
FACTORS = operators.define(
    "group_norm_factors(Tensor x, Tensor weight, Tensor bias, int groups, float eps)"
    " -> (Tensor, Tensor)",
    factors,
    _fake,
    lambda given: [KERNELS[given["x"].meta["val"].dtype]],
)
