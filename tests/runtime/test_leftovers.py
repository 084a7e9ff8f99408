"""What one call leaves behind, when it is cut short or nested, must not reach the next."""

import copy
import itertools
import sys

import pytest
import tiny
from helpers import Stack, assert_same_output, distance, model_pair, pipelines, rows
from standin import DEVICE, Streaming
from torch import nn

import hotplate
from hotplate.programs.effects import RandomStates
from hotplate.residency.executor import Executor
from hotplate.runtime.patches import Attachment
from hotplate.runtime.runner import runner_of


def call_interrupted(model, at):
    """Raise on entering our function number `at`, as Python does for Ctrl-C. Return the count."""
    entries = itertools.count()

    def tracer(frame, *_):
        if "/hotplate/runtime/" in frame.f_code.co_filename and next(entries) == at:
            raise KeyboardInterrupt

    inputs, earlier = rows(), sys.gettrace()
    sys.settrace(tracer)
    try:
        model(inputs)
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(earlier)
    return next(entries)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("device", ["cpu", DEVICE], ids=str)
def test_after_an_interrupt_the_same_thread_starts_a_new_forward(device):
    plain, fast = model_pair(Stack(depth=2), device=device, compile=False)
    for _ in range(2):
        assert_same_output(plain, fast)
    for at in range(call_interrupted(fast, -1)):
        call_interrupted(fast, at)
        assert runner_of(fast).slot.context is None, at
        for each in (plain, fast):
            each.first.bias.add_(0.1)
        assert_same_output(plain, fast)


def test_an_interrupted_accelerate_leaves_a_plain_model(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    plain, model = Stack(), Stack()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Executor, "refresh", interrupt)
        hotplate.accelerate(model, device=DEVICE, compile=False)
    assert_same_output(plain, model.to("cpu"))
    values = (value for module in model.modules() for value in vars(module).values())
    assert not any(isinstance(value, Attachment) for value in values)
    assert_same_output(plain, hotplate.accelerate(model, device=DEVICE, compile=False))


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_an_interrupted_second_accelerate_keeps_the_options_and_the_budget(monkeypatch, quantize):
    def interrupt_once(*_, **__):
        patch.undo()
        raise KeyboardInterrupt

    plain, fast = model_pair(Stack(), device=DEVICE, compile=False, memory="8MiB")
    assert_same_output(plain, fast)
    runner = runner_of(fast)
    options, held = runner.options, runner.manager.held_bytes()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Executor, "refresh", interrupt_once)
        hotplate.accelerate(fast, compile=True, quantize=quantize)
    assert_same_output(plain, fast)
    assert (runner.options, runner.quantizer) == (options, None)
    assert runner.manager.held_bytes() == held > 0


def test_a_capture_reads_no_generator(monkeypatch):
    """CUDA refuses that, and the failed capture would disturb its allocator."""

    class Dropping(Stack):
        def forward(self, x):
            return nn.functional.dropout(super().forward(x), training=False)

    def capturing(backend, run):
        with monkeypatch.context() as patch:
            patch.setattr(RandomStates, "_read", lambda _: pytest.fail("a generator was read"))
            return capture(backend, run)

    capture = Streaming.capture
    monkeypatch.setattr(Streaming, "capture", capturing)
    plain, fast = model_pair(Dropping(), device=DEVICE, memory="8MiB")
    for _ in range(5):
        assert_same_output(plain, fast)
    assert hotplate.report(fast).cuda_graphs == 1


def test_a_callback_that_calls_its_own_pipeline_can_still_edit_weights():
    def generate(pipe):
        alias = pipe.transformer.proj_out.bias.data

        def callback(_, step, timestep, tensors):
            if step == 0:
                scheduler, pipe.scheduler = pipe.scheduler, copy.deepcopy(pipe.scheduler)
                tiny.generate(pipe, **size, steps=1)
                pipe.scheduler = scheduler
            alias.add_(1)
            return tensors

        return tiny.generate(pipe, **size, steps=4, callback_on_step_end=callback)

    size = {"height": 32, "width": 32}
    assert distance(*map(generate, pipelines("flux", device=DEVICE, compile=False))) < 1e-5
