"""`compile="background"`, with a helper that builds when the test says so."""

import gc
import threading

import background
import interpreter
import numpy as np
import pytest
import standin
import tiny
import torch
from helpers import Layer, Stack, assert_same_image, assert_same_output, model_pair, pipelines, rows
from standin import DEVICE
from torch import nn

import hotplate
from hotplate.programs import builder, cpu_graph
from hotplate.programs.background import portable
from hotplate.programs.failures import BuildFailed, Cause
from hotplate.programs.program import PENDING
from hotplate.programs.variants import MAX_VARIANTS, TOO_MANY_VARIANTS
from hotplate.runtime.runner import runner_of

pytestmark = pytest.mark.filterwarnings("error::hotplate.HotplateWarning")

SMALL = {"height": 32, "width": 32, "steps": 3}
BACKGROUND = {"compile": "background"}


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("HOTPLATE_CACHE", str(tmp_path / "cache"))


def counts(target):
    report = hotplate.report(target)
    return report.programs_pending, report.programs_built, report.compiled_blocks


def reasons(target):
    return set(hotplate.report(target).eager_blocks.values())


def test_the_first_call_is_eager_and_a_later_one_takes_the_programs(monkeypatch):
    plain, fast = model_pair(Stack(), **BACKGROUND)
    with monkeypatch.context() as patch:
        patch.setattr(builder, "trace", lambda *_: pytest.fail("the caller has traced"))
        patch.setattr("hotplate.runtime.activations.estimator.fake_run", None)
        for _ in range(2):
            assert_same_output(plain, fast)
    assert counts(fast) == (1, 0, 0) and reasons(fast) == {PENDING}
    assert "0 loaded, 1 pending" in str(hotplate.report(fast))
    background.build()
    assert counts(fast) == (0, 1, 0)
    assert_same_output(plain, fast)
    assert_same_output(plain, fast, rows(3, 7, 16))
    assert counts(fast) == (0, 1, 3) and not reasons(fast)


def test_a_warm_cache_serves_the_first_call_and_starts_nothing():
    model_pair(Stack())[1](rows())
    plain, fast = model_pair(Stack(seed=1), **BACKGROUND)
    assert_same_output(plain, fast)
    assert counts(fast) == (0, 0, 3)
    assert not any(each.is_running for each in background.helpers())


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_programs_are_never_taken_within_an_image(family):
    plain, pipe = pipelines(family, **BACKGROUND)
    assert_same_image(plain, pipe, **SMALL)
    eager = tiny.generate(pipe, **SMALL)

    def build(pipe, step, timestep, tensors):
        background.build()
        assert not hotplate.report(pipe).programs_pending
        return tensors

    assert np.array_equal(tiny.generate(pipe, **SMALL, callback_on_step_end=build), eager)
    assert not hotplate.report(pipe).compiled_blocks
    image = tiny.generate(pipe, **SMALL)
    assert not reasons(pipe)
    blocking = hotplate.accelerate(tiny.pipeline(family))
    assert np.array_equal(tiny.generate(blocking, **SMALL), image)


class Interrupted(Stack):
    """Builds between its blocks, of which the last gets other sizes."""

    builds = False

    def forward(self, x):
        x = self.layers[0](x)
        if self.builds:
            background.build()
        return self.layers[1](x[:, 1:]) if self.builds else x


def test_a_block_that_is_first_called_after_the_build_waits_too():
    fast = hotplate.accelerate(Interrupted(), **BACKGROUND)
    fast(rows())
    fast.builds = True
    fast(rows())
    assert not hotplate.report(fast).compiled_blocks
    fast(rows())
    assert counts(fast) == (0, 1, 2)


class Branching(Layer):
    def forward(self, x):
        return x + self.down(self.up(x)) if x.shape[1] < 8 else x - self.down(self.up(x))


def test_a_new_size_waits_for_its_program_and_the_others_keep_theirs():
    plain, fast = model_pair(Stack(Branching), **BACKGROUND)
    fast(rows())
    background.build()
    assert_same_output(plain, fast, rows(2, 9, 16))
    assert counts(fast) == (1, 1, 0)
    assert_same_output(plain, fast, rows(2, 6, 16))
    assert counts(fast) == (1, 1, 3)
    background.build()
    assert_same_output(plain, fast, rows(2, 9, 16))
    assert counts(fast) == (0, 2, 3)


@pytest.mark.parametrize("device", ["cpu", DEVICE], ids=str)
def test_a_graph_never_holds_a_block_that_waits_for_its_program(device, monkeypatch):
    monkeypatch.setattr("hotplate.programs.graphs._LAUNCH_BOUND", 0)
    monkeypatch.setattr(cpu_graph.Recorder, "max_forward_seconds", 60)
    plain, fast = model_pair(Stack(Branching), device=device, **BACKGROUND)
    graphs = runner_of(fast).resources.graphs

    def alternate():
        for _ in range(4):
            for length in (5, 9):  # so each forward follows one that says nothing about its blocks
                assert_same_output(plain, fast, rows(2, length, 16))

    with torch.no_grad():
        fast(rows())
        background.build()
        alternate()
        assert (2, 9, 16) not in [key.forms[0][1] for key in graphs._graphs]
        assert PENDING in reasons(fast)
        background.build()
        alternate()
    assert len(graphs) == 2 and not reasons(fast)


def test_an_attribute_that_changes_during_the_build_gets_a_program_of_its_own():
    plain, fast = model_pair(Stack(), **BACKGROUND)
    fast(rows())
    for layer in (*plain.layers, *fast.layers):
        layer.gain = -2.0
    for built in (1, 2):
        background.build()
        assert_same_output(plain, fast)
        assert counts(fast)[1:] == (built, 3 * (built - 1))


def test_a_number_that_keeps_changing_gets_few_builds():
    plain, fast = model_pair(Stack(depth=1), **BACKGROUND)
    with pytest.warns(hotplate.HotplateWarning, match="keeps changing"):
        for step in range(MAX_VARIANTS + 3):
            plain.layers[0].gain = fast.layers[0].gain = step + 0.5
            assert_same_output(plain, fast)
            background.build()
    assert counts(fast)[1] == MAX_VARIANTS + 1 and reasons(fast) == {TOO_MANY_VARIANTS.reason}


def test_the_switches_of_the_call_hold_for_its_trace():
    plain, fast = model_pair(Stack(), **BACKGROUND)
    for _ in range(2):
        background.build()
        with torch.autocast("cpu", torch.bfloat16):
            torch.testing.assert_close(fast(rows()), plain(rows()), atol=0.05, rtol=0.05)
    assert counts(fast) == (0, 1, 3)


class Guarded(Layer):
    def __init__(self, width):
        super().__init__(width)
        self.lock = threading.Lock()


def test_a_block_that_cannot_be_sent_is_traced_by_the_next_call(tmp_path):
    fast = hotplate.accelerate(Stack(Guarded), **BACKGROUND)
    fast(rows())
    assert counts(fast) == (0, 0, 0) and reasons(fast) == {PENDING}
    with pytest.warns(hotplate.HotplateWarning, match="call it once more"):
        hotplate.save(fast, tmp_path / "programs", programs_only=True)
    fast(rows())
    background.build()
    assert_same_output(Stack(Guarded), fast)
    assert counts(fast) == (0, 1, 3)


@pytest.mark.parametrize("what", ["code", "attribute"])
def test_a_copy_that_differs_builds_nothing(what, monkeypatch):
    def other_block(data, loads=portable.loads):
        if isinstance(block := loads(data), nn.Module) and what == "code":
            type(block).forward = lambda self, x: x - self.down(self.up(x))
        elif isinstance(block, nn.Module):
            block.gain = 3.0
        return block

    monkeypatch.setattr(portable, "loads", other_block)
    plain, fast = model_pair(Stack(), **BACKGROUND)
    for built in (0, 1):
        assert_same_output(plain, fast)
        background.build()
        assert counts(fast) == (0, built, 0)
    assert_same_output(plain, fast)
    assert counts(fast) == (0, 1, 3)


class Random(Layer):
    def forward(self, x):
        return super().forward(x) + 0 * torch.rand_like(x)


def test_a_block_that_cannot_be_traced_says_why():
    plain, fast = model_pair(Stack(Random), **BACKGROUND)
    fast(rows())
    background.build()
    with pytest.warns(hotplate.HotplateWarning, match="random"):
        assert_same_output(plain, fast)
    assert counts(fast) == (0, 0, 0)


@pytest.mark.parametrize("cause", [Cause.LASTING, Cause.CROWDING], ids=lambda cause: cause.name)
def test_a_failed_build_says_why_and_is_not_ordered_again(cause, monkeypatch):
    def fail(self, job, folder):
        (future := interpreter.Future()).set_exception(BuildFailed("g++ gave up", cause))
        return future

    monkeypatch.setattr(interpreter.CompilePool, "submit", fail)
    plain, fast = model_pair(Stack(), **BACKGROUND)
    fast(rows())
    background.build()
    with pytest.warns(hotplate.HotplateWarning, match=r"g\+\+ gave up"):
        assert_same_output(plain, fast, rows(3, 4, 16))
    assert counts(fast) == (0, 0, 0)


def test_a_missing_compiler_is_refused_at_once(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(hotplate.ToolchainError, match="no-such-compiler"):
        hotplate.accelerate(Stack(), **BACKGROUND)


@pytest.mark.parametrize("compile", [True, False])
def test_a_second_accelerate_ends_the_builds(compile):
    plain, fast = model_pair(Stack(), **BACKGROUND)
    fast(rows())
    gc.collect()
    (helper,) = background.helpers()
    hotplate.accelerate(fast, memory=None)
    assert helper.is_running and counts(fast) == (1, 0, 0)
    hotplate.accelerate(fast, compile=compile)
    gc.collect()
    assert not helper.is_running
    assert_same_output(plain, fast)
    assert counts(fast) == ((0, 1, 3) if compile else (0, 0, 0))


def test_models_on_several_threads_share_one_build():
    pairs = [model_pair(Stack(seed=seed), **BACKGROUND) for seed in range(3)]
    for _ in range(2):
        background.build()
        threads = [threading.Thread(target=assert_same_output, args=pair) for pair in pairs]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert [counts(fast) for _, fast in pairs] == [(0, 1, 3)] * 3


def test_a_program_that_another_has_built_is_taken():
    plain, fast = model_pair(Stack(), **BACKGROUND)
    fast(rows())
    hotplate.accelerate(Stack(seed=1))(rows())
    assert_same_output(plain, fast)
    assert counts(fast) == (0, 0, 3)
    assert not any(each.has_orders for each in background.helpers())


def test_a_bundle_waits_for_its_programs(tmp_path):
    plain, fast = model_pair(Stack(), **BACKGROUND)
    fast(rows())
    folder = hotplate.save(fast, tmp_path / "programs", programs_only=True)
    plain, fast = model_pair(Stack(), cache_dir=folder, **BACKGROUND)
    assert_same_output(plain, fast)
    assert counts(fast) == (0, 0, 3)


class Slow(Stack):
    """Each of its blocks seems to take so many `seconds`."""

    def forward(self, x, clock, seconds):
        for layer in self.layers:
            x = layer(x)
            clock[0] += seconds
        return x


def test_the_helper_waits_for_a_pause_between_calls_but_not_for_ever(monkeypatch):
    monkeypatch.setattr("hotplate.runtime.background.monotonic", lambda: clock[0])
    clock = [0.0]
    fast = hotplate.accelerate(Slow(), **BACKGROUND)
    helper, starts = runner_of(fast).resources.background.process, []
    for _ in range(3):
        fast(rows(), clock, 2)
        starts.append(helper.not_before)
    assert helper.is_running and starts == [6.5, 12.5, 15]


@pytest.mark.slow
def test_a_long_call_starts_the_helper(monkeypatch):
    monkeypatch.setattr("hotplate.runtime.background.monotonic", lambda: clock[0])
    clock, started = [0.0], []
    pipe = hotplate.accelerate(tiny.pipeline("flux"), **BACKGROUND)

    def note(pipe, step, timestep, tensors):
        started.append(runner_of(pipe.transformer).resources.background.process.is_running)
        clock[0] += 10
        return tensors

    tiny.generate(pipe, **SMALL, callback_on_step_end=note)
    assert started == [False, False, True]


# On a GPU


@pytest.fixture
def small_device():
    standin.model.capacity = 900 << 10
    standin.model.cache_allocations(1024)
    return standin.model


def test_workers_get_device_memory_for_as_long_as_they_build(small_device):
    plain, fast = model_pair(Stack(width=64, depth=10), device=DEVICE, **BACKGROUND)
    assert_same_output(plain, fast, rows(2, 64))
    assert not hotplate.report(fast).streamed_bytes_per_step
    for _ in range(2):
        assert small_device.available >= 0.45 * small_device.capacity
        assert_same_output(plain, fast, rows(2, 64))
        assert hotplate.report(fast).streamed_bytes_per_step
    assert runner_of(fast).resources.background.process.max_workers == 1
    background.build()
    assert_same_output(plain, fast, rows(2, 64))
    assert not hotplate.report(fast).streamed_bytes_per_step and not reasons(fast)
    assert not small_device.failed_allocations


def test_workers_give_way_to_a_call_that_needs_their_memory(small_device, monkeypatch):
    plain, fast = model_pair(Stack(width=64, depth=10), device=DEVICE, **BACKGROUND)
    fast(rows(2, 64))
    helper, stops = runner_of(fast).resources.background.process, []

    def stop():
        stops.append(small_device.capacity)
        small_device.capacity, helper.is_running = 900 << 10, False

    monkeypatch.setattr(helper, "stop", stop)
    small_device.capacity = 450 << 10
    assert_same_output(plain, fast, rows(2, 64))
    assert not stops
    assert_same_output(plain, fast, rows(330, 64))
    assert len(stops) == 1 and helper.is_running  # again, once the call is over
