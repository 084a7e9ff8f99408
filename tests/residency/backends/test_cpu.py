"""Weights on a CPU: a file's pages under a budget, and oneDNN's layout for convolutions."""

import copy
import mmap
import re
import sys
import weakref

import numpy as np
import peft
import pytest
import tiny
import torch
from helpers import Mixed, Stack, assert_same_output, rows
from torch import nn

import hotplate
from hotplate.programs.convolution import direct
from hotplate.runtime.runner import runner_of
from hotplate.torch_private import onednn
from hotplate.weights import derived_ram, host, pages
from hotplate.weights.derived import DerivedWeights

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads the page table")
SMALL = {"height": 32, "width": 32}
WIDTH, DEPTH = 128, 12
BLOCK_BYTES = sum(weight.nbytes for weight in Mixed(WIDTH).parameters())


def convolutional(memory, depth=DEPTH, width=WIDTH):
    model = Stack(Mixed, depth, width)
    model.first = nn.Identity()
    return hotplate.accelerate(model, memory=memory), rows(1, width, 4, 4)


def matrices(model):
    return [weight for weight in model.parameters() if weight.ndim == 2]


def present_bytes(weights):
    """By the page in the middle of each, since the kernel maps some around any that is read."""
    middles = {(w.data_ptr() + w.nbytes // 2) // mmap.PAGESIZE: w for w in weights}
    return sum(w.nbytes for page, w in middles.items() if pages.page_table(page, 1)[0] >> 63)


@pytest.fixture
def packings(monkeypatch):
    """The shape of each weight that has been put in oneDNN's layout."""
    made, pack = [], onednn.pack_convolution

    def counted(*args):
        made.append(args[0].shape)
        return pack(*args)

    monkeypatch.setattr(onednn, "pack_convolution", counted)
    return made


def layouts(model):
    """The bytes of the form that a program took last of each convolution's weight."""
    groups = runner_of(model).groups.values()
    weights = [w for group in groups for w in group.mapped_weights or () if w.ndim == 4]
    forms = [(w, DerivedWeights.bytes_read_for(w)) for w in weights]
    return [data for weight, data in forms if data.data_ptr() != weight.data_ptr()]


@linux_only
@pytest.mark.parametrize("blocks", [8, 2 * DEPTH])
def test_blocks_are_laid_out_once_and_their_pages_come_and_go(packings, blocks):
    model, x = convolutional(blocks * BLOCK_BYTES)
    expected = model(x)
    for _ in range(6):  # a graph takes over, and must move the same pages
        assert torch.equal(model(x), expected)
        assert 0 < present_bytes(layouts(model)) <= blocks * BLOCK_BYTES
        report = hotplate.report(model)
        assert report.streamed_bytes_per_step == report.plan["Stack"].streamed_bytes
    assert len(runner_of(model).resources.graphs) == 1
    model.to("cpu")
    assert len(layouts(model)) == 2 * DEPTH and present_bytes(layouts(model)) == 0
    assert torch.equal(model(x), expected)
    assert len(packings) == 2 * DEPTH and len(runner_of(model).resources.graphs) == 1


@pytest.mark.skipif(not direct.has_onednn(torch.float32), reason="Winograd needs oneDNN")
def test_a_budget_changes_only_rounding_and_nothing_else_changes_a_bit(monkeypatch):
    model, _ = convolutional(None, depth=4)
    plain, x = copy.deepcopy(model), rows(2, WIDTH, 16, 16)
    fastest, weights = model(x), hotplate.report(model).weight_bytes

    def within(memory):
        hotplate.accelerate(model, memory=memory)(rows(1, WIDTH, 24, 30))  # other forms come first
        return model(x)

    resident = within(weights)
    assert "slower algorithm" in hotplate.report(model).notes[0]
    assert not torch.equal(resident, fastest)
    for each in (resident, fastest):
        assert (each - plain(x)).norm() < 2e-5 * plain(x).norm()
    assert torch.equal(within(weights * 3 // 4), resident)
    assert hotplate.report(model).streamed_bytes_per_step
    assert torch.equal(within(10 * weights), fastest)
    monkeypatch.setattr(host, "spare_ram", lambda: 0)
    monkeypatch.setattr(derived_ram, "tenants", weakref.WeakSet())
    assert torch.equal(within(None), fastest)
    assert "RAM is short" in hotplate.report(model).notes[0]


def test_a_graph_of_streamed_blocks_follows_edits():
    model, x = convolutional(4 * BLOCK_BYTES, depth=6)
    plain = copy.deepcopy(model)
    for index in range(2):
        for _ in range(8):
            assert_same_output(plain, model, x)
        assert len(runner_of(model).resources.graphs) == 1
        for each in (plain, model):
            for layer in each.layers[index::2]:
                layer.wide.weight.data.neg_()
                if index:  # at another address
                    layer.mix.weight.data = -layer.mix.weight.data
    assert_same_output(plain, model, x)


@pytest.mark.slow
def test_a_graph_of_streamed_blocks_follows_loras():
    """The convolutions are adapted too, so what is derived from them must follow."""
    plain = Stack(Mixed, 6, WIDTH)
    plain.first = nn.Identity()
    config = peft.LoraConfig(r=2, target_modules=["wide", "mix"], init_lora_weights=False)
    for name in "ab":
        peft.inject_adapter_in_model(config, plain, name)
    plain.requires_grad_(False).eval()
    model, x = (
        hotplate.accelerate(copy.deepcopy(plain), memory=4 * BLOCK_BYTES),
        rows(1, WIDTH, 4, 4),
    )
    results = []
    for name, scale in (("a", 1.0), ("b", 1.0), ("b", 0.5), ("a", 1.0)):
        for layer in (*plain.modules(), *model.modules()):
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.set_adapter(name, inference_mode=True)
                layer.set_scale(name, scale)
        expected = plain(x)
        for _ in range(20):
            result = model(x)
            assert (result - expected).norm() < 2e-5 * expected.norm()
        assert len(runner_of(model).resources.graphs) == 1
        results.append(result)
    assert torch.equal(results[0], results[3]) and not torch.allclose(results[1], results[2])
    assert hotplate.report(model).streamed_bytes_per_step and not hotplate.report(model).notes


@pytest.mark.slow
@pytest.mark.parametrize("memory", [None, "100MiB"])
@pytest.mark.native
def test_onednn_converts_no_kept_weight_at_any_size(memory, capfd):
    """It picks other layouts for 96 channels on small images, and converts between them slowly."""
    model, _ = convolutional(memory, depth=2, width=96)
    for shape in ((2, 96, 24, 24), (2, 96, 2, 2), (1, 96, 4, 7), (2, 96, 24, 24)):
        model(rows(*shape))
        capfd.readouterr()
        with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
            model(rows(*shape))
        ran = capfd.readouterr().out
        assert ",convolution," in ran and not re.search(",reorder,.*,96x96x[13]x[13],", ran)


@linux_only
def test_pages_leave_with_their_blocks():
    model = hotplate.accelerate(Stack(depth=16, width=1024), memory="100MiB")
    for _ in range(3):
        model(rows(2, 1024))
        assert 50 << 20 < present_bytes(matrices(model)) <= 100 << 20
    model.to("cpu")
    assert present_bytes(matrices(model)) == 0


@pytest.mark.slow
def test_a_lora_is_merged_into_copies_and_never_into_the_file(tmp_path):
    pipe = hotplate.accelerate(tiny.pipeline("sdxl"))
    file = tiny.write_lora(pipe, tmp_path / "lora.safetensors")
    without = tiny.generate(pipe, **SMALL)
    pipe.load_lora_weights(file)
    adapted = tiny.generate(pipe, **SMALL)
    hotplate.accelerate(pipe, memory="4MiB")
    for switch, expected in 2 * [(pipe.disable_lora, without), (pipe.enable_lora, adapted)]:
        switch()
        assert np.array_equal(tiny.generate(pipe, **SMALL), expected)
        assert hotplate.report(pipe).streamed_bytes_per_step
    assert not np.array_equal(without, adapted)


def test_a_write_around_torch_may_be_undone_after_a_block_has_returned():
    model, x = convolutional("100MiB")
    plain = copy.deepcopy(model)
    model(x)
    model.to("cpu")
    for _ in range(2):
        for each in (plain, model):
            each.layers[1].wide.weight.numpy()[:] *= -1
        assert_same_output(plain, model, x)


@pytest.mark.filterwarnings("ignore::hotplate.HotplateWarning")
@linux_only
def test_a_block_that_turns_eager_does_not_hold_its_weights_twice():
    model, x = convolutional("100MiB")
    for _ in range(4):
        model(x)
    model.layers[1].wide.register_forward_hook(lambda *_: None)
    model(x)
    assert not any(present_bytes([each]) for each in layouts(model)[2:4])


def test_streamed_weights_leave_ram_once_their_aliases_are_gone():
    model, x = convolutional(4 * BLOCK_BYTES)
    aliases = model.state_dict()
    model(x)
    before = [weight.data_ptr() for weight in model.parameters()]
    del aliases
    model(x)
    assert not {weight.data_ptr() for weight in model.parameters()} & set(before)
