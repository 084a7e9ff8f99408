"""How a denoiser's calls are routed to step caches, with no pipeline around them."""

import pytest
import torch
from diffusers.hooks import TaylorSeerCacheConfig, apply_taylorseer_cache
from torch import nn

from hotplate.options import Options
from hotplate.step_cache import session


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj_out = nn.Tanh()

    def forward(self, x, timestep=None):
        return self.proj_out(x)


def cached(interval, warnings=None):
    """Return a function that calls a denoiser through a session, and the inputs that reach it."""
    model, inputs = Denoiser(), []
    started = session.start(model, Options(cache_interval=interval), None, warnings)

    def forward(args, kwargs):
        inputs.append(args[0])
        return model(*args, **kwargs)

    return lambda *args, **kwargs: started(forward, args, kwargs), inputs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("interval", [2, 3, 5])
def test_the_forecast_equals_diffusers_bit_for_bit(interval, dtype):
    reference, (call, _) = Denoiser(), cached(interval)
    config = TaylorSeerCacheConfig(interval, use_lite_mode=True, taylor_factors_dtype=torch.float32)
    apply_taylorseer_cache(reference, config)
    steps = torch.randn(14, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    for timestep, x in enumerate(steps):
        output = call(x, timestep)
        assert torch.equal(output, reference(x))
        output.zero_()  # as a pipeline may


def test_each_guidance_branch_has_its_own_cache():
    call, inputs = cached(2)
    for timestep in torch.arange(4.0):
        for x in (torch.ones(2), -torch.ones(2)):
            assert torch.equal(call(x, timestep=timestep), x.tanh())
    assert len(inputs) == 6


def test_inputs_of_another_size_start_over():
    call, inputs = cached(2)
    for timestep, size in enumerate((2, 2, 2, 1)):
        assert len(call(torch.ones(size), timestep)) == size
    assert len(inputs) == 4


def test_without_a_timestep_nothing_is_reused():
    warnings = []
    call, inputs = cached(2, warnings.append)
    for _ in range(4):
        call(torch.ones(2))
    assert len(inputs) == 4 and "no timestep" in warnings[0]
