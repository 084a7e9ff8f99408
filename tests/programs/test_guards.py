"""A call outside a program's guards is normalised, gets another program, or runs eagerly."""

import os
import random

import numpy as np
import pytest
import torch
from helpers import Layer, Stack, assert_same_output, model_pair, rows
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

import hotplate
from hotplate.programs.variants import MAX_VARIANTS

pytestmark = pytest.mark.filterwarnings("ignore::hotplate.HotplateWarning")


def block(forward):
    """A block class whose forward is `forward(layer's own, x, ...)`."""

    class Custom(Layer):
        def forward(self, x, *args, **kwargs):
            return forward(super().forward, x, *args, **kwargs)

    return Custom


def bare(layer=Layer, **options):
    """Blocks that get the caller's own tensor."""
    model = Stack(layer)
    model.first = nn.Identity()
    return model_pair(model, **options)


@pytest.mark.native
def test_strides_alignment_and_sizes_of_one():
    plain, model = bare()
    inputs = [
        rows(2, 5, 16),
        rows(5, 2, 16).transpose(0, 1),
        rows(2, 5, 32)[..., ::2],
        rows(161)[1:].view(2, 5, 16),
        rows(1, 1, 16).expand(3, 7, 16),
        rows(1, 1, 16),
        rows(40, 33, 16),
    ]
    for tensor in inputs:
        assert_same_output(plain, model, tensor)
    report = hotplate.report(model)
    assert (report.programs_built + report.programs_loaded, report.eager_blocks) == (1, {})


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.GroupNorm(2, width)
        self.wide, self.narrow = nn.Conv2d(width, width, 3, padding=1), nn.Conv2d(width, width, 1)

    def forward(self, x):
        return self.narrow(x) + self.wide(self.norm(x).relu())


@pytest.mark.native
def test_one_convolutional_program_serves_every_size():
    plain, model = bare(Residual)

    @settings(max_examples=40)
    @given(
        st.sampled_from([1, 2, 3, 16, 40]), st.integers(1, 19), st.integers(1, 19), st.booleans()
    )
    @example(2, 130, 75, False)
    def check(batch, height, width, channels_last):
        x = rows(batch, 16, height, width)
        x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
        torch.testing.assert_close(model(x), plain(x), atol=1e-4, rtol=1e-4)

    check()
    report = hotplate.report(model)
    # The other one is the group norm's shared kernel.
    assert (report.programs_built + report.programs_loaded, report.eager_blocks) == (2, {})


SIZE_DEPENDENT = {
    "branch on one": lambda f, x: f(x) if x.shape[0] == 1 else -f(x),
    "branch on two": lambda f, x: f(x) if x.shape[1] < 2 else -f(x),
    "branch on parity": lambda f, x: f(x) if x.shape[1] % 2 else -f(x),
    "maximum": lambda f, x: f(x) * max(x.shape[0], 2),
    "len": lambda f, x: f(x) * len(x),
    "last two": lambda f, x: f(x) + x[-2:].mean(0) * x[-2:].shape[0],
    "squeeze": lambda f, x: f(x) * x.squeeze().ndim,
    "chunk": lambda f, x: f(x) * len(x.chunk(2)),
}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("forward", SIZE_DEPENDENT.values(), ids=SIZE_DEPENDENT)
def test_code_that_depends_on_sizes(forward, order, tmp_path):
    plain, model = bare(block(forward), cache_dir=tmp_path)
    for shape in [(2, 4), (1, 4), (3, 1), (4, 5), (1, 1), (0, 3)][::order]:
        if shape[0] or forward is not SIZE_DEPENDENT["last two"]:
            assert_same_output(plain, model, rows(*shape, 16))


def test_a_second_tensor_that_broadcasts_or_is_the_first():
    plain, model = bare(block(lambda f, x, y: f(x) * y + (x is y)))
    x = rows()
    for y in (rows(seed=1), rows(1, 5, 16), rows(2, 1, 16), rows(16), x, 2, 2.5, torch.tensor(3)):
        assert_same_output(plain, model, x, y)


def test_dtypes_and_ranks():
    plain, model = bare(
        block(lambda f, x, mask: f(x) * (mask if mask.dtype == torch.bool else -mask))
    )
    for x in (rows(), rows(3, 16)):
        for mask in (torch.ones(16), torch.ones(16).bool(), torch.ones(16).long()):
            assert_same_output(plain, model, x, mask)


def test_a_sweep_of_a_number_stops_building(tmp_path):
    plain, model = bare(cache_dir=tmp_path)
    for step in range(3 * MAX_VARIANTS):
        for layer in (*plain.layers, *model.layers):
            layer.gain = step / 7
        assert_same_output(plain, model)
    report = hotplate.report(model)
    assert report.programs_built == MAX_VARIANTS
    assert "keeps changing" in report.eager_blocks["layers.0"]


def test_attributes_that_are_never_read_do_not_multiply_programs(tmp_path):
    model = Stack()
    for index, layer in enumerate(model.layers):
        layer.index, layer.table = index, torch.ones(2)
    hotplate.accelerate(model, cache_dir=tmp_path)(rows())
    assert hotplate.report(model).programs_built == 1


def test_an_attribute_that_was_absent_is_guarded():
    class Optional(Layer):
        def forward(self, x):
            return super().forward(x) * getattr(self, "extra", 1)

    plain, model = bare(Optional)
    assert_same_output(plain, model)
    plain.layers[0].extra = model.layers[0].extra = 3
    assert_same_output(plain, model)


def test_a_method_that_is_replaced_on_one_layer():
    plain, model = bare(Residual)
    x = rows(2, 16, 4, 4)
    before = assert_same_output(plain, model, x)
    for each in (plain, model):
        each.layers[0].wide._conv_forward = lambda x, weight, bias: x
    assert not torch.equal(assert_same_output(plain, model, x), before)


def append_mean(f, x, notes):
    notes.append(x.mean())
    return f(x)


def test_changes_to_an_argument_are_replayed():
    plain, model = bare(block(append_mean))
    expected, notes = ["first"], ["first"]
    torch.testing.assert_close(model(rows(), notes), plain(rows(), expected))
    assert notes[0] == "first" and hotplate.report(model).eager_blocks == {}
    torch.testing.assert_close(notes[1:], expected[1:])


class Counting(Layer):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


class WithTable(Layer):
    def __init__(self, width):
        super().__init__(width)
        self.table = torch.ones(width)

    def forward(self, x):
        return super().forward(x) * self.table


EAGER = {
    "keeps state": (Counting, ()),
    "reads table": (WithTable, ()),
    "writes into its inputs": (block(lambda f, x: f(x.mul_(2))), ()),
    "uses Random.random": (block(lambda f, x: f(x) * (random.random() < 2)), ()),
    "uses RandomState": (block(lambda f, x: f(x) * (np.random.rand() < len(os.environ))), ()),
    "tracing failed": (block(lambda f, x: f(x) if x.sum() > 0 else x), ()),
    "takes or returns a range": (block(lambda f, x, r: f(x) * len(r)), (range(3),)),
}


@pytest.mark.parametrize("reason", EAGER)
def test_what_a_program_cannot_do_runs_eagerly_and_says_why(reason):
    layer, extra = EAGER[reason]
    plain, model = bare(layer)
    for _ in range(3):
        mine, theirs = rows(), rows()
        torch.testing.assert_close((model(mine, *extra), mine), (plain(theirs, *extra), theirs))
    assert reason in hotplate.report(model).eager_blocks["layers.1"]


def test_a_wrong_input_raises_torchs_own_error_and_spoils_nothing():
    plain, model = bare()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(rows(2, 5, 17))
    assert_same_output(plain, model)
    assert hotplate.report(model).eager_blocks == {}
