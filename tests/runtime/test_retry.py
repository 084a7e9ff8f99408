"""Memory that runs out in spite of the plan changes no result, and makes nothing happen twice."""

import itertools
import re

import diffusers
import interpreter
import numpy as np
import pytest
import tiny
import torch
from helpers import Layer, Stack, assert_same_output, distance, model_pair, pipelines, rows
from standin import DEVICE, model
from torch import nn

import hotplate
from hotplate.programs import program_cache
from hotplate.residency.executor import Executor

pytestmark = pytest.mark.filterwarnings("ignore::hotplate.HotplateWarning")


def allocations_of(run):
    model.fails_after = 10**9
    run()
    return 10**9 - model.fails_after


def assert_survives_failures(plain, fast, call, every=1):
    """Each allocation of a call fails once. `plain` gets as many calls as `fast`."""
    call(plain)
    for number in range(0, allocations_of(lambda: call(fast)), every):
        failures, model.fails_after = model.failed_allocations, number
        torch.testing.assert_close(call(fast), call(plain))
        assert model.failed_allocations == failures + (model.fails_after < 0)
    assert model.failed_allocations > 2


def seeded(module):
    torch.manual_seed(0)
    return module(rows()).cpu(), torch.get_rng_state()


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [True, False], ids=["compiled", "eager"])
def test_hooks_fire_once(compiled):
    plain, fast = model_pair(Stack(), device=DEVICE, compile=compiled)
    for each in (plain, fast):
        turns = itertools.count()
        each.register_forward_pre_hook(lambda _, args, turns=turns: args[0] + next(turns))
        each.layers[0].register_forward_hook(lambda *call, turns=turns: call[2] - next(turns))
    assert_survives_failures(plain, fast, seeded)


def test_a_pass_that_is_watched_shares_its_programs_with_one_that_is_not(tmp_path):
    plain, fast = model_pair(Stack(), device=DEVICE, cache_dir=tmp_path)
    for _ in range(2):
        assert_same_output(plain, fast)
    assert hotplate.report(fast).programs_built == 1


class Restless(Layer):
    def __init__(self, width):
        super().__init__(width)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(nn.functional.dropout(x.mul_(0.5))) + self.calls


@pytest.mark.slow
def test_custom_code_counts_writes_and_draws_once():
    plain, fast = model_pair(Stack(Restless, depth=2), device=DEVICE, memory="14KiB")
    assert_survives_failures(plain, fast, seeded)


def small_vae():
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, sample_size=16)
    return vae.eval().requires_grad_(False)


@pytest.mark.parametrize("own", [True, False], ids=["own generator", "global generator"])
def test_a_stock_pass_that_is_repeated_draws_the_same_numbers(own):
    def call(vae):
        torch.manual_seed(0)
        generator = torch.Generator().manual_seed(1) if own else torch.default_generator
        # Given no generator, a plain VAE on the host draws as the stand-in does.
        output = vae(rows(1, 3, 8, 8), True, generator=generator if own else None)
        return output.sample.cpu(), generator.get_state()

    plain, fast = model_pair(small_vae(), device=DEVICE, compile=False)
    assert_survives_failures(plain, fast, call, every=60)


@pytest.mark.slow
def test_a_step_cache_advances_once():
    plain, pipe = pipelines("flux", device=DEVICE, compile=False, memory="64MiB")
    call = {"height": 32, "width": 32, "steps": 6}
    uncached = tiny.generate(plain, **call)
    for each in (plain, pipe):
        config = diffusers.TaylorSeerCacheConfig(2, 1, taylor_factors_dtype=torch.float32)
        each.transformer.enable_cache(config)
    expected = tiny.generate(plain, **call)
    assert distance(expected, uncached) > 1e-4

    def fail_in_the_next_step(pipe, step, timestep, tensors):
        model.fails_after = 80 if step < 4 else model.fails_after
        return tensors

    image = tiny.generate(pipe, callback_on_step_end=fail_in_the_next_step, **call)
    assert model.failed_allocations and distance(image, expected) < 1e-5


def test_a_pass_that_can_neither_go_on_nor_be_repeated_says_so():
    plain, fast = model_pair(Stack(), device=DEVICE, compile=False)
    for _ in range(2):
        assert_same_output(plain, fast)
    model.fails_after = 3
    with pytest.raises(hotplate.BudgetError, match="would act twice"):
        fast(rows())
    model.fails_after = 3
    assert_same_output(plain, fast)


def fail_in_blocks(monkeypatch, error, times):
    acquire, turns = Executor.acquire, itertools.count()

    def failing(executor, group):
        if group is not executor.rest and next(turns) < times:
            raise RuntimeError(error)
        acquire(executor, group)

    monkeypatch.setattr(Executor, "acquire", failing)


@pytest.mark.slow
@pytest.mark.parametrize("hooked", [False, True], ids=["stock", "hooked"])
@pytest.mark.parametrize("error", ["CUDNN_STATUS_INTERNAL_ERROR", "CUBLAS_STATUS_NOT_INITIALIZED"])
def test_a_librarys_internal_error_may_be_a_shortage(error, hooked, monkeypatch):
    plain, fast = model_pair(small_vae(), device=DEVICE, compile=False)
    calls, latents = [], rows(1, 4, 8, 8)
    if hooked:
        fast.post_quant_conv.register_forward_hook(lambda *_: calls.append(1))
    fail_in_blocks(monkeypatch, error, times=1)
    torch.testing.assert_close(fast.decode(latents).sample.cpu(), plain.decode(latents).sample)
    assert len(calls) == hooked
    fail_in_blocks(monkeypatch, error, times=1000)
    with pytest.raises(RuntimeError, match=error):
        fast.decode(latents)


def test_build_workers_get_room_and_give_it_back(monkeypatch, tmp_path):
    class CompilePool(interpreter.CompilePool):
        def submit(self, *args, **kwargs):
            offered.append(model.available)
            return super().submit(*args, **kwargs)

    offered, model.capacity = [], 900 << 10
    monkeypatch.setattr(program_cache, "CompilePool", CompilePool)
    model.cache_allocations(1024)
    plain, fast = model_pair(Stack(width=64, depth=12), device=DEVICE, cache_dir=tmp_path)
    for _ in range(2):
        assert_same_output(plain, fast, rows(2, 64))
    assert min(offered) >= 0.45 * model.capacity
    assert not hotplate.report(fast).streamed_bytes_per_step and not model.failed_allocations


def decoded(vae, batch=1):
    return vae.decode(rows(batch, 4, 48, 48)).sample.cpu()


def whole_and_tiled(plain):
    whole = decoded(plain)
    plain.enable_tiling()
    tiled = decoded(plain)
    assert distance(whole, tiled) > 1e-3
    return whole, tiled


@pytest.mark.slow
@pytest.mark.parametrize("memory", [None, "1MiB", "400KiB"])
def test_only_the_budget_decides_on_tiles(memory):
    plain, fast = model_pair(without_attention(), device=DEVICE, compile=False, memory=memory)
    whole, tiled = whole_and_tiled(plain)
    outcomes = set()
    for free in (2000, 500, 300, 200, 20, 2000):
        fast.to("cpu")
        model.taken = model.capacity - (free << 10) - model.capacity // 64
        try:
            torch.testing.assert_close(decoded(fast), tiled if memory == "400KiB" else whole)
            outcomes.add("image")
        except hotplate.BudgetError:
            outcomes.add("error")
    assert outcomes == {"image", "error"}


def without_attention():
    config = small_vae().config | {"mid_block_add_attention": False, "block_out_channels": (8,)}
    return diffusers.AutoencoderKL.from_config(config).eval().requires_grad_(False)


def test_the_users_other_tensors_do_not_turn_tiles_on():
    _, fast = model_pair(without_attention(), device=DEVICE, compile=False, memory="1MiB")
    whole = decoded(fast)
    ballast = torch.empty(750 << 10, dtype=torch.uint8, device=DEVICE)
    with pytest.raises(hotplate.BudgetError) as error:
        decoded(fast)
    hotplate.accelerate(fast, memory=error.value.needed)
    assert np.array_equal(decoded(fast), whole) and model.allocated > ballast.nbytes


def test_a_card_that_is_too_small_gets_tiles():
    model.capacity = 350 << 10
    plain, fast = model_pair(without_attention(), device=DEVICE, compile=False)
    torch.testing.assert_close(decoded(fast), whole_and_tiled(plain)[1])
    assert "in tiles" in hotplate.report(fast).notes[0]


def test_a_card_that_others_have_filled_names_the_budget_that_allows_tiles():
    model.capacity = 1 << 20
    model.taken = model.capacity - (370 << 10)
    plain, fast = model_pair(without_attention(), device=DEVICE, compile=False)
    with pytest.raises(hotplate.BudgetError, match="may work in tiles") as error:
        decoded(fast)
    hotplate.accelerate(fast, memory=re.search("memory='(.*?)'", str(error.value))[1])
    torch.testing.assert_close(decoded(fast), whole_and_tiled(plain)[1])
