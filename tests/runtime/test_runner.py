"""The shape of the run path: how deep it is, who sees the runner, and what a repeat rewinds."""

import ast
import inspect
from pathlib import Path

import diffusers
import interpreter
import pytest
import tiny
import torch
from helpers import Convolutional, Stack, assert_same_output, model_pair, rows
from standin import DEVICE

import hotplate
from hotplate.errors import BudgetError
from hotplate.programs import program_cache
from hotplate.runtime.context import ForwardContext, PlainContext
from hotplate.runtime.runner import runner_of

PACKAGE = Path(hotplate.__file__).parent


def test_a_warm_call_reaches_a_program_through_at_most_14_frames(monkeypatch):
    def load_program(folder, device):
        run = interpreter.load_program(folder, device)

        def noting_the_stack(inputs):
            frame, ours = inspect.currentframe(), []
            while frame := frame.f_back:
                if frame.f_code.co_filename.startswith(str(PACKAGE)):
                    ours.append(frame.f_code.co_qualname)
            if is_in_denoiser():
                stacks.append(ours[::-1])
            return run(inputs)

        return noting_the_stack

    def is_in_denoiser():
        return runner_of(pipe.transformer).slot.context is not None

    stacks, call = [], {"steps": 1, "height": 32, "width": 32}
    monkeypatch.setattr(program_cache, "load_program", load_program)
    pipe = hotplate.accelerate(tiny.pipeline("flux"), device=DEVICE)
    tiny.generate(pipe, **call)
    stacks.clear()
    runner_of(pipe.transformer).resources.graphs.clear()  # or this call would capture one
    tiny.generate(pipe, **call)
    deepest = max(stacks, key=len)
    assert len(deepest) <= 14 and "Graphs.run" in deepest, deepest


def test_nothing_else_in_the_runtime_knows_the_runner_or_writes_into_it():
    for file in PACKAGE.rglob("*.py"):
        if file == PACKAGE / "runtime" / "runner.py":
            continue
        nodes = list(ast.walk(ast.parse(file.read_text())))
        if file.is_relative_to(PACKAGE / "runtime"):
            assert "ModelRunner" not in {n.id for n in nodes if isinstance(n, ast.Name)}, file
        elif "runtime.runner" in file.read_text():
            stores = [n for n in nodes if isinstance(n, ast.Attribute) and type(n.ctx) is ast.Store]
            assert not [n for n in stores if ast.unparse(n).startswith("runner")], file


@pytest.mark.parametrize("device", ["cpu", DEVICE], ids=str)
def test_a_forward_that_failed_early_does_not_count_as_proven(device, monkeypatch):
    """The second call reaches the `view` for the first time, and so must still be watched."""

    class Viewing(Stack):
        def forward(self, x):
            return super().forward(x).view(len(x), -1)

    def interrupt(*_):
        raise KeyboardInterrupt

    plain, fast = model_pair(Viewing(Convolutional), device=device)
    inputs = rows(2, 4, 3, 16)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ForwardContext, "acquire", interrupt)
        fast(inputs)
    assert_same_output(plain, fast, inputs)
    assert "layout" in hotplate.report(fast).notes[0]


def small_vae():
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, sample_size=16)
    return vae.eval().requires_grad_(False)


def fail_after_the_first_forward(monkeypatch, owner, name, error):
    """Raise `error` once, when the model has run and drawn its random numbers."""
    run, errors = getattr(owner, name), [error]

    def failing(*args, **kwargs):
        result = run(*args, **kwargs)
        if errors:
            raise errors.pop()
        return result

    monkeypatch.setattr(owner, name, failing)
    return errors


def sampled(vae):
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(1)
    output = vae(rows(1, 3, 8, 8), True, generator=generator).sample
    return output.detach().cpu(), generator.get_state(), torch.get_rng_state()


def test_a_repeat_for_a_fallback_rewinds_generators(monkeypatch):
    plain, fast = model_pair(small_vae(), device="cpu")
    error = RuntimeError("view size is not compatible")
    pending = fail_after_the_first_forward(monkeypatch, ForwardContext, "_run_model", error)
    torch.testing.assert_close(sampled(fast), sampled(plain), atol=1e-4, rtol=1e-4)
    assert not pending and "layout" in hotplate.report(fast).notes[0]


def test_a_fallback_that_was_no_cure_is_withdrawn(monkeypatch):
    def failing(context, *args, **kwargs):
        raise RuntimeError("view size is not compatible")

    _, fast = model_pair(small_vae(), device="cpu")
    monkeypatch.setattr(ForwardContext, "_run_model", failing)
    with pytest.raises(RuntimeError, match="view size"):
        sampled(fast)
    assert not hotplate.report(fast).notes


def test_a_repeat_with_gradients_rewinds_generators(monkeypatch):
    plain, fast = model_pair(small_vae().requires_grad_(), device=DEVICE, compile=False)
    error = torch.OutOfMemoryError("out of memory")
    pending = fail_after_the_first_forward(monkeypatch, PlainContext, "_run_model", error)
    torch.testing.assert_close(sampled(fast), sampled(plain))
    assert not pending


@pytest.mark.filterwarnings("ignore::hotplate.HotplateWarning")
def test_a_repeat_in_slices_rewinds_generators():
    def drawing_and_failing(context, *args, **kwargs):
        patch.undo()
        context.acquire(context.resources.executor.rest)
        torch.rand(1)
        raise BudgetError("too small", 1)

    plain, fast = model_pair(small_vae(), device="cpu", compile=False)
    latents, state = rows(2, 4, 8, 8), torch.get_rng_state()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ForwardContext, "_run_model", drawing_and_failing)
        output = fast.decode(latents).sample
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(output, plain.decode(latents).sample)
    assert "one image of a batch at a time" in hotplate.report(fast).notes[0]
