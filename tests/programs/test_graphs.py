"""Captured graphs, on the stand-in device."""

import numpy as np
import pytest
import tiny
import torch
from helpers import Stack, assert_same_output, model_pair, pipelines, rows
from standin import DEVICE, Streaming, model

import hotplate
from hotplate.programs.graphs import MAX_GRAPHS


@pytest.mark.quick("flux")
@pytest.mark.parametrize("family", ["sdxl", "flux"])
def test_replays_equal_the_first_call(family):
    _, pipe = pipelines(family, device=DEVICE)
    first = tiny.generate(pipe, steps=4)
    replays = model.replays
    assert np.array_equal(tiny.generate(pipe, steps=4), first)
    assert (model.replays - replays, hotplate.report(pipe).cuda_graphs) == (4, 1)


def test_outputs_are_not_overwritten_by_later_replays():
    plain, fast = model_pair(Stack(), device=DEVICE)
    outputs = [fast(rows(seed=seed)) for seed in range(6)]
    assert model.replays > 2
    for seed, output in enumerate(outputs):
        torch.testing.assert_close(output.cpu(), plain(rows(seed=seed)))


class Scaled(Stack):
    def forward(self, x, scale=1.0, wait=False):
        return super().forward(x) * (x.sum().item() if wait else scale)


def test_python_values_are_guarded_and_graphs_are_bounded():
    plain, fast = model_pair(Scaled(), device=DEVICE)
    for scale in range(3 * MAX_GRAPHS):
        for _ in range(5):
            assert_same_output(plain, fast, rows(), scale=scale)
        assert hotplate.report(fast).cuda_graphs <= MAX_GRAPHS
    assert MAX_GRAPHS <= model.captures < 2 * MAX_GRAPHS


def test_a_pass_that_waits_for_the_device_is_not_captured():
    plain, fast = model_pair(Scaled(), device=DEVICE)
    for seed in range(5):
        assert_same_output(plain, fast, rows(seed=seed), wait=True)
    assert model.replays == 0
    assert "without a CUDA graph" in hotplate.report(fast).notes[0]


def test_a_pass_that_is_not_bound_by_launching_is_not_captured(monkeypatch):
    clock = iter(np.cumsum([0, 1, 99] * 10))  # a launch of 1, then a wait of 99
    monkeypatch.setattr("hotplate.programs.graphs.perf_counter", lambda: next(clock))
    _, fast = model_pair(Stack(), device=DEVICE)
    for _ in range(5):
        fast(rows())
    assert model.captures == 0


def test_checkpoints_in_rotation_stop_paying_for_captures():
    plain, fast = model_pair(Stack(), device=DEVICE)
    for _ in range(12):
        for _ in range(10):
            assert_same_output(plain, fast)
        fast.to("cpu")
    assert 0 < model.captures <= 3


@pytest.mark.parametrize("sound_replays", [0, 1])
def test_a_graph_that_differs_from_an_ordinary_pass_is_dropped(sound_replays, monkeypatch):
    capture = Streaming.capture

    def faulty(self, run):
        replay, outputs = capture(self, run)
        return lambda: (replay(), model.replays > sound_replays and outputs.mul_(1.1)), outputs

    monkeypatch.setattr(Streaming, "capture", faulty)
    plain, fast = model_pair(Stack(), device=DEVICE)
    with pytest.warns(hotplate.HotplateWarning, match="a replay differed"):
        for seed in range(12):
            assert_same_output(plain, fast, rows(seed=seed))
    report = hotplate.report(fast)
    assert (model.captures, report.cuda_graphs) == (1, 0)
    assert "without a CUDA graph: a replay differed" in report.notes[0]
