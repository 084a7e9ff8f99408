"""FLUX and SDXL on cards of real proportions, behind CUDA's caching allocator, at 1:1024."""

import numpy as np
import pytest
import scaled
import torch
from helpers import Stack, assert_same_output, model_pair, rows
from standin import DEVICE, model

import hotplate

CASES = [(family, card) for family in ("flux", "sdxl") for card in (8, 12, 24, 80)]
QUICK = ("sdxl", 8)


@pytest.mark.parametrize(
    ("family", "card"),
    [case if case == QUICK else pytest.param(*case, marks=pytest.mark.slow) for case in CASES],
)
def test_a_card_needs_no_retry_and_streams_only_what_it_must(family, card, monkeypatch):
    pipe = scaled.pipeline(family)
    expected = scaled.generate(pipe)
    scaled.use_card(monkeypatch, card)
    hotplate.accelerate(pipe, device=DEVICE, compile=False)
    for _ in range(2):
        assert np.array_equal(scaled.generate(pipe), expected)
        report = hotplate.report(pipe)
        denoiser = report.plan["transformer" if family == "flux" else "unet"]
        usable = card * scaled.GIB - scaled.CONTEXT - denoiser.activation_bytes
        excess = denoiser.weight_bytes - usable
        # Two of FLUX's slots, the driver's headroom, and what is left when no other block fits.
        assert report.streamed_bytes_per_step <= (excess + 2 * scaled.GIB if excess > 0 else 0)
        assert (model.failed_allocations, report.notes) == (0, [])


def test_a_fragment_is_no_room_for_weights():
    plain, fast = model_pair(Stack(width=64, depth=12), device=DEVICE, compile=False)
    model.capacity = 1 << 20
    model.cache_allocations(scaled.SCALE)
    # Eight segments of 60 KiB are each held by a tensor of 12 KiB.
    kept = []
    for _ in range(8):
        torch.empty(60 << 10, dtype=torch.uint8, device=DEVICE)
        kept += [torch.empty(size << 10, dtype=torch.uint8, device=DEVICE) for size in (12, 48)]
    del kept[1::2]
    for _ in range(3):
        assert_same_output(plain, fast, rows(2, 64))
    assert hotplate.report(fast).streamed_bytes_per_step and not model.failed_allocations


def test_the_pool_of_an_idle_models_graph_is_taken_back():
    model.capacity = 1800 << 10
    model.cache_allocations(scaled.SCALE)
    first = hotplate.accelerate(Stack(width=64, depth=2), device=DEVICE)
    with torch.no_grad():
        for _ in range(4):
            first(rows(128, 64))
    assert model.captures == 1
    plain, second = model_pair(Stack(width=64, depth=25), device=DEVICE, compile=False)
    assert_same_output(plain, second, rows(2, 64))
    assert not hotplate.report(second).streamed_bytes_per_step and not model.failed_allocations
