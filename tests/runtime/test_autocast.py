"""Autocast caches its casts of float32 weights until its `with` ends."""

import pytest
import standin
import standin_autocast
import torch
from helpers import Stack, model_pair, rows


@pytest.mark.parametrize("device", [torch.device("cpu"), standin.DEVICE], ids=str)
def test_a_graph_outlives_the_with_that_it_was_captured_in(device):
    plain, fast = model_pair(Stack().requires_grad_(), device=device)
    for seed in range(3):
        for _ in range(4):
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
                expected = plain(rows(seed=seed))
            with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
                torch.testing.assert_close(fast(rows(seed=seed)).cpu(), expected)
                assert torch.is_autocast_cache_enabled()
    assert device.type == "cpu" or standin.model.replays


def test_casts_of_streamed_weights_do_not_pile_up():
    model = Stack(depth=8).requires_grad_()
    _, fast = model_pair(model, device=standin.DEVICE, memory="20KiB", compile=False)
    with torch.no_grad(), torch.autocast(standin.TYPE, torch.bfloat16):
        for _ in range(3):
            fast(rows())
        assert len(standin_autocast.cached_casts) == 0
