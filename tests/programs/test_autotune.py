"""The device decides which program is kept, once, and for every process."""

import errno
import shutil

import interpreter
import pytest
import standin
import torch
from diffusers.models.upsampling import Upsample2D
from helpers import Stack, assert_same_output, model_pair, rows
from torch import nn

import hotplate
from hotplate.programs import block, program_cache, rewrites, timing
from hotplate.programs.disk_cache import DiskCache
from hotplate.programs.failures import BuildFailed, Cause
from hotplate.programs.first_use import EagerReference
from hotplate.programs.program import SampleCall
from hotplate.weights import layout

STACKED = "stacked matmuls"


class Sharing(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.a, self.b = nn.Linear(width, width), nn.Linear(width, width, bias=False)

    def forward(self, x):
        return x + self.a(x) * self.b(x)


class Device:
    """Sets how fast candidates are, and counts each autotuning and each runner."""

    def __init__(self, monkeypatch, cache):
        self.candidate_seconds, self.tunings, self.cache = 0.5, 0, cache
        run = block.BlockRunner.run

        def seen(runner, *args):
            self.runner = runner
            return run(runner, *args)

        monkeypatch.setattr(rewrites, "AUTOTUNED_DEVICES", {standin.TYPE, "cpu"})
        monkeypatch.setattr(timing, "seconds", self.seconds)
        monkeypatch.setattr(block.BlockRunner, "run", seen)

    def seconds(self, runs, device):
        self.tunings += 1
        return [1.0] + [self.candidate_seconds] * (len(runs) - 1)

    def start(self, device=standin.DEVICE, compile="max"):
        """As a new process would. Return how many programs were built and loaded."""
        program_cache.program_cache_for.cache_clear()
        self.plain, self.model = model_pair(
            Stack(Sharing), device=device, cache_dir=self.cache, compile=compile
        )
        for shape in [(2, 5, 16), (1, 3, 16)]:
            assert_same_output(self.plain, self.model, rows(*shape))
        report = hotplate.report(self.model)
        assert report.eager_blocks == {}
        return report.programs_built, report.programs_loaded


@pytest.fixture
def device(monkeypatch, tmp_path):
    return Device(monkeypatch, tmp_path)


@pytest.mark.parametrize(("seconds", "kept"), [(0.5, (STACKED,)), (0.999, ())])
def test_the_first_result_holds_in_every_process(device, seconds, kept):
    device.candidate_seconds = seconds
    assert device.start() == (1, 0)
    assert DiskCache(device.cache).usage()[0] == 1
    device.candidate_seconds = 1.5 - seconds
    assert device.start() == (0, 1)
    assert (device.runner.rewrites.kept, device.tunings) == (kept, 1)
    assert ("not faster" in device.runner.rewrites.lost.get(STACKED, "")) == (not kept)


def test_rewrites_are_built_on_request_and_their_winners_then_serve_the_default(device):
    assert device.start(compile=True) == (1, 0)
    assert (device.runner.rewrites, device.tunings) == (((), {}), 0)
    assert not list(device.cache.rglob("candidate*"))
    assert [device.start(), device.start(compile=True)] == [(1, 0), (0, 1)]
    assert (device.runner.rewrites.kept, device.tunings) == ((STACKED,), 1)


def test_where_rewrites_cannot_be_built_the_plain_program_runs(device, monkeypatch):
    def no_compiler(*_):
        raise hotplate.ToolchainError("there is no compiler")

    device.start(compile=True)
    monkeypatch.setattr(program_cache, "CompilePool", no_compiler)
    with pytest.warns(hotplate.HotplateWarning, match="without all rewrites: there is no compiler"):
        device.start()


def test_autotuning_times_replays(device, monkeypatch):
    def seconds(runs, device):
        before = standin.model.replays
        assert [run() for run in runs] and standin.model.replays == before + len(runs) == before + 2
        return [1.0, 0.5]

    monkeypatch.setattr(timing, "seconds", seconds)
    device.start()
    assert device.runner.rewrites.kept == (STACKED,)


def test_a_folded_upsampler_is_laid_out_like_the_plain_one(device):
    def upsamplers(width):
        return nn.Sequential(*(Upsample2D(width, use_conv=True) for _ in range(2)))

    model = Stack(upsamplers, depth=1, width=4)
    plain, model = model_pair(model, device=standin.DEVICE, cache_dir=device.cache, compile="max")
    assert_same_output(plain, model, rows(2, 4, 5, 4))
    assert device.runner.rewrites == (("folded upsamplers",), {})


def fail(outputs):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda outputs: [outputs[0] * 1.01], "disagrees"),
        (lambda outputs: [outputs[0] * torch.nan], "disagrees"),
        (lambda outputs: [outputs[0].mT.contiguous().mT], "laid out"),
        (fail, "no such kernel"),
    ],
)
def test_a_wrong_candidate_loses_however_fast(device, monkeypatch, spoil, reason):
    def load(folder, device):
        run = interpreter.load_program(folder, device)
        return (lambda inputs: spoil(run(inputs))) if "candidate" in folder.name else run

    monkeypatch.setattr(program_cache, "load_program", load)
    with pytest.warns(hotplate.HotplateWarning, match=f"without {STACKED}.*{reason}") as caught:
        assert device.start() == (1, 0)
    assert len(caught) == 1
    assert device.runner.rewrites.kept == () and reason in device.runner.rewrites.lost[STACKED]


def test_running_out_of_memory_in_autotuning_is_no_result(device, monkeypatch):
    def load(folder, device):
        def starved(inputs):
            raise torch.OutOfMemoryError

        return starved if "candidate" in folder.name else interpreter.load_program(folder, device)

    with monkeypatch.context() as patched:
        patched.setattr(program_cache, "load_program", load)
        device.start()
    assert device.runner.rewrites.kept == ()
    device.start()
    assert device.runner.rewrites.kept == (STACKED,)


@pytest.mark.parametrize("cause", [Cause.LASTING, Cause.CROWDING])
def test_a_candidate_that_fails_to_build_loses_for_as_long_as_the_cause(device, monkeypatch, cause):
    class CompilePool(interpreter.CompilePool):
        def submit(self, job, folder):
            if "candidate" not in folder.name:
                return super().submit(job, folder)
            failed = interpreter.Future()
            failed.set_exception(BuildFailed("no such instruction", cause))
            return failed

    with monkeypatch.context() as patch:
        patch.setattr(program_cache, "CompilePool", CompilePool)
        with pytest.warns(hotplate.HotplateWarning, match="no such instruction"):
            assert device.start() == (1, 0)
    failure = ((), {STACKED: "no such instruction"})
    assert (device.runner.rewrites, device.tunings) == (failure, 0)
    outcome = ((0, 1), failure) if cause is Cause.LASTING else ((1, 0), ((STACKED,), {}))
    assert (device.start(), device.runner.rewrites) == outcome


def test_candidates_wait_in_the_cache_and_a_read_only_one_runs_the_plain_program(
    device, monkeypatch
):
    def interrupt(runs, device):
        raise KeyboardInterrupt

    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(timing, "seconds", interrupt)
        device.start()
    for kept, tunings in [((), 0), ((STACKED,), 1)]:
        with monkeypatch.context() as patch:
            patch.setattr("hotplate.programs.disk_cache.tempfile.mkdtemp", refuse)
            assert device.start() == (0, 1)
            assert (device.runner.rewrites.kept, device.tunings) == (kept, tunings)
        assert device.start() == (0, 1)


def test_a_result_that_another_process_stores_first_is_taken(device, monkeypatch, tmp_path_factory):
    device.candidate_seconds = 2.0
    device.start()
    (entry,) = device.cache.glob("programs/*/*/*")
    theirs = shutil.move(entry, tmp_path_factory.mktemp("theirs"))

    def meanwhile(runs, device):
        shutil.move(theirs, entry)
        return [1.0, 0.5]

    monkeypatch.setattr(timing, "seconds", meanwhile)
    device.start()
    assert entry.is_dir() and device.runner.rewrites.kept == ()


def test_stacked_weights_are_views_on_a_device_and_follow_edits(device, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(layout, "_concatenated", None)
        device.start()
    for _ in ("as views", "as a copy"):
        assert device.runner.rewrites.kept == (STACKED,)
        for each in (device.plain, device.model):
            each.layers[1].b.weight.mul_(2)
        assert_same_output(device.plain, device.model)
        device.start("cpu")


def test_a_large_residual_does_not_hide_a_wrong_block():
    x, change = 100 * rows(), rows(seed=1)
    reference = EagerReference(SampleCall([x], lambda given: [given[0] + change], None), 0.01)
    assert "disagrees" in reference.fault([x + 1.05 * change])
    assert reference.fault([x + 1.001 * change]) == ""


def test_matrices_that_stack_are_laid_out_side_by_side():
    tensors = [rows(*shape) for shape in [(8, 16), (8,), (16, 8), (24, 16), (3, 16), (8, 16)]]
    places, size = layout.lay_out(tensors)
    buffer = torch.zeros(size, dtype=torch.uint8)
    views = [place.view(buffer).copy_(t) for place, t in zip(places, tensors, strict=True)]
    assert all(map(torch.equal, views, tensors))
    stack = layout.stacked([views[i] for i in (0, 3, 5)])
    assert torch.equal(stack, torch.cat([tensors[i] for i in (0, 3, 5)]))
    assert stack.data_ptr() == buffer.data_ptr()


@pytest.mark.slow
@pytest.mark.native
def test_native_programs_are_autotuned(device):
    assert [device.start("cpu"), device.start("cpu")] == [(1, 0), (0, 1)]
    assert device.runner.rewrites == ((STACKED,), {})
