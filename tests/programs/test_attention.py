"""A new attention kernel is one class and one line, and then takes part in autotuning."""

import pytest
import torch.nn.functional as F
from helpers import Stack, assert_same_output, model_pair, rows
from torch import nn

import hotplate
from hotplate.programs import rewrites, timing
from hotplate.programs.attention import KERNELS
from hotplate.programs.rewrites.cuda import attention_choice


class ToyKernel:
    """Attention as the textbook writes it, for heads of one size."""

    def __init__(self, head_size=8, gain=1.0):
        self.head_size, self.gain, self.calls = head_size, gain, 0

    def supports(self, call):
        is_plain = not (call.mask_shape or call.is_causal or call.enable_gqa)
        return is_plain and call.query_shape[-1] == self.head_size

    def __call__(self, query, key, value, mask, *, is_causal, scale, enable_gqa):
        self.calls += 1
        scores = query @ key.mT * (self.head_size**-0.5 if scale is None else scale)
        return self.gain * (scores.softmax(-1) @ value)


class Attending(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.to_in, self.to_out = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        heads = self.to_in(x).unflatten(-1, (2, -1)).transpose(1, 2)
        attended = F.scaled_dot_product_attention(heads, heads, heads)
        return x + self.to_out(attended.transpose(1, 2).flatten(2))


@pytest.fixture
def winners_with(monkeypatch, tmp_path):
    """Register a kernel that is always the fastest. Return the rewrites that a model then has."""

    def seconds(runs, device):
        names = [getattr(run, "args", [None])[-1] for run in runs]
        if "toy" in names or None in names:  # kernels are timed, and not whole programs
            return [1 if name == "toy" else 2 for name in names]
        return [2] + [1] * (len(runs) - 1)

    def run(kernel):
        monkeypatch.setitem(KERNELS, "toy", kernel)
        plain, model = model_pair(Stack(Attending), cache_dir=tmp_path, compile="max")
        for shape in [(2, 5, 16), (1, 3, 16)]:
            assert_same_output(plain, model, rows(*shape))
        report = hotplate.report(model)
        assert (report.eager_blocks, report.programs_built) == ({}, 1)
        return report.rewrites

    monkeypatch.setattr(rewrites, "AUTOTUNED_DEVICES", {"cpu"})
    monkeypatch.setattr(timing, "seconds", seconds)
    attention_choice.fastest_kernel.cache_clear()
    yield run
    attention_choice.fastest_kernel.cache_clear()


def test_a_registered_kernel_wins_where_it_is_fastest(winners_with):
    assert winners_with(ToyKernel()) == {"attention backend": 3}


def test_a_kernel_never_runs_on_a_call_that_it_does_not_support(winners_with):
    assert winners_with(kernel := ToyKernel(head_size=64)) == {}
    assert kernel.calls == 0


def test_a_wrong_kernel_loses_however_fast(winners_with):
    with pytest.warns(hotplate.HotplateWarning, match="without attention backend.*disagrees"):
        assert winners_with(ToyKernel(gain=1.1)) == {}
