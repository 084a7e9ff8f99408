"""Recorded passes on a CPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import Stack, assert_same_output, model_pair, rows
from standin import DEVICE

import hotplate
from hotplate.runtime.blocks.block import Block


@pytest.fixture
def block_calls(monkeypatch):
    calls, call = [], Block.__call__
    monkeypatch.setattr(Block, "__call__", lambda *a, **k: calls.append(1) or call(*a, **k))
    return calls


class Wrapped(Stack):
    def __init__(self, after):
        super().__init__()
        self.after = after

    def forward(self, x):
        return self.after(super().forward(x))


def constant_written_in_place(y):
    return torch.ones(2).add_(y.sum()).sum() * y


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y.transpose(1, 2).softmax(-1).split(2, 1)[1],
        lambda y: y[:1].expand(3, -1, -1),
        lambda y: y.data.mul_(2),
        constant_written_in_place,
    ],
)
def test_a_replay_runs_no_python_of_the_model_and_is_right(after, block_calls):
    plain, fast = model_pair(Wrapped(after))
    outputs = [fast(rows(seed=seed)) for seed in range(5)]
    block_calls.clear()
    outputs += [fast(rows(seed=seed)) for seed in range(5, 8)]
    assert not block_calls
    for seed, output in enumerate(outputs):
        torch.testing.assert_close(output, plain(rows(seed=seed)))
    assert torch.equal(fast(rows(seed=0)), outputs[0])


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y * y.sum().item(),
        lambda y: y * y[0, 0].tolist()[0],
        lambda y: torch.from_numpy(np.sort(y.numpy())),
        lambda y: y if y.mean() > 0 else -y,
        lambda y: y * len(y[y > 0]),
        lambda y: y * torch.tensor(data=[y.max()]),
        lambda y: y * torch.Tensor([y.max()]),
        lambda y: y * torch.asarray([y.max()]),
    ],
)
def test_code_that_reads_values_is_not_recorded(after):
    plain, fast = model_pair(Wrapped(after))
    for seed in range(6):
        assert_same_output(plain, fast, rows(seed=seed))
    assert any("without a recorded pass" in note for note in hotplate.report(fast).notes)


@pytest.mark.parametrize("device", ["cpu", DEVICE])
def test_objects_that_hold_tensors_and_dicts_that_are_written_are_not_replayed(device):
    class Keeping(Stack):
        def forward(self, x, state):
            state["last"] = super().forward(x) + state["last"]
            return state["last"]

    plain, fast = model_pair(Wrapped(lambda y: SimpleNamespace(y=y)), device=device)
    outputs = [fast(rows(seed=seed)) for seed in range(6)]
    for seed, output in enumerate(outputs):
        torch.testing.assert_close(output.y.cpu(), plain(rows(seed=seed)).y)
    models = model_pair(Keeping(), device=device)
    states = [{"last": rows()}, {"last": rows().to(device)}]
    for _ in range(6):
        for model, state in zip(models, states, strict=True):
            model(rows().to(state["last"].device), state)
    torch.testing.assert_close(states[1]["last"].cpu(), states[0]["last"])


def test_a_write_into_the_input_reaches_the_caller():
    class Writing(Stack):
        def forward(self, x):
            return super().forward(x.add_(1))

    _, fast = model_pair(Writing())
    x = torch.zeros(2, 5, 16)
    for _ in range(5):
        fast(x)
    assert x.unique().tolist() == [5]


def test_changes_and_autocast_take_effect_after_recording():
    for change in (
        lambda model: model.first.weight.data.mul_(2),
        lambda model: setattr(model.layers[1], "gain", 3.0),
        lambda model: model.first.register_forward_hook(lambda *call: -call[2]),
    ):
        # Afresh, or recording would back off until a graph's first checks hid a missing guard.
        plain, fast = models = model_pair(Stack())
        for _ in range(9):
            assert_same_output(plain, fast)
        with torch.autocast("cpu"):
            assert [fast(rows()).dtype for _ in range(9)] == [torch.bfloat16] * 9
        for model in models:
            change(model)
        assert_same_output(plain, fast)
