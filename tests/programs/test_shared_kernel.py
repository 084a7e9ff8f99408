"""Shared kernels are built once, travel with their programs, and are trusted no more than those."""

import contextlib
import shutil
from concurrent.futures import Future

import interpreter
import pytest
import torch
import toy_operator
from helpers import Stack, assert_same_output, model_pair, rows
from toy_operator import DOUBLE, RELU, SCATTER

import hotplate
from hotplate.programs import compile_pool, operators, program_cache, shared_kernel
from hotplate.programs.failures import BuildFailed, Cause
from hotplate.programs.guards import Guards
from hotplate.programs.job import Argument, CompileJob, Inputs
from hotplate.programs.program import BuildStats
from hotplate.torch_private import trace_operations

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _toy(monkeypatch):
    toy_operator.install(monkeypatch)


def run_anew(cache, width=16):
    """As a new process would. Return the accelerated model."""
    program_cache.program_cache_for.cache_clear()
    shared_kernel.unload_all()
    plain, model = model_pair(Stack(width=width), cache_dir=cache)
    assert_same_output(plain, model, rows(2, 5, width))
    return model


def counts(model):
    report = hotplate.report(model)
    assert report.eager_blocks == {} and DOUBLE.is_loaded and SCATTER.is_loaded
    return report.programs_built, report.programs_loaded


def why_eager(cache):
    with pytest.warns(hotplate.HotplateWarning):
        (reason,) = set(hotplate.report(run_anew(cache)).eager_blocks.values())
    return reason


def entry_of(cache, kernel):
    (entry,) = cache.glob(f"programs/*/{kernel.key}/*")
    return entry


def test_models_share_kernels(tmp_path):
    assert counts(run_anew(tmp_path)) == (3, 0)
    assert counts(run_anew(tmp_path)) == (0, 3)
    assert counts(run_anew(tmp_path, width=8)) == (1, 2)


@pytest.mark.parametrize("damage", [shutil.rmtree, lambda entry: (entry / "x.so").touch()])
def test_a_program_waits_for_a_lost_kernel(tmp_path, damage):
    run_anew(tmp_path)
    damage(entry_of(tmp_path, SCATTER))
    assert counts(run_anew(tmp_path))[0] > 0
    assert counts(run_anew(tmp_path)) == (0, 3)


def test_trimming_keeps_the_kernels_in_use(tmp_path, monkeypatch):
    monkeypatch.setattr("hotplate.programs.builder.cache_limit", lambda: 0)
    run_anew(tmp_path)
    run_anew(tmp_path, width=8)
    assert counts(run_anew(tmp_path, width=8)) == (0, 3)


def test_a_bundle_carries_kernels_that_another_cache_had_loaded(tmp_path, monkeypatch):
    run_anew(tmp_path / "first")
    plain, model = model_pair(Stack(), cache_dir=tmp_path / "second")
    assert_same_output(plain, model)
    bundle = hotplate.save(model, tmp_path / "bundle", programs_only=True)
    monkeypatch.setattr(program_cache, "CompilePool", None)
    assert counts(run_anew(bundle)) == (0, 3)


def test_a_kernel_that_cannot_be_built_is_not_tried_again(tmp_path, monkeypatch):
    submit, failures = interpreter.CompilePool.submit, []

    def failing(pool, job, folder):
        if job != DOUBLE.job():
            return submit(pool, job, folder)
        failures.append(failure := Future())
        failure.set_exception(BuildFailed("no such intrinsic", Cause.LASTING))
        return failure

    monkeypatch.setattr(interpreter.CompilePool, "submit", failing)
    for _ in range(2):
        assert "toy-double: no such intrinsic" in why_eager(tmp_path)
    assert len(failures) == 1


def test_a_wrong_kernel_is_never_used(tmp_path, monkeypatch):
    def load(folder, device):
        is_wrong = SCATTER.key in folder.parts
        return (lambda inputs: []) if is_wrong else interpreter.load_program(folder, device)

    monkeypatch.setattr(program_cache, "load_program", load)
    for _ in range(2):
        assert "toy-scatter: its program disagrees" in why_eager(tmp_path)
        assert not SCATTER.is_loaded


@pytest.mark.parametrize(
    "given",
    [rows(4, 3).T, rows(3, 4).double(), rows(3, 4, 1), rows(3), rows(3, 5), rows(3, 8)[:, :4]],
)
def test_a_tensor_that_would_be_misread_is_refused(given):
    with pytest.raises(RuntimeError, match="toy-scatter takes a dense"):
        SCATTER(torch.zeros(5, 4), torch.arange(3), given)


def test_sizes_that_the_compiler_ruled_out_run_the_function():
    DOUBLE.use((lambda inputs: ["native"], Guards({}, ["n[0] % 2 == 0"])))
    assert DOUBLE(rows(4, 3)) == ["native"]
    with pytest.warns(hotplate.HotplateWarning, match="toy-double runs eagerly"):
        assert torch.equal(*DOUBLE(rows(3, 3)), 2 * rows(3, 3).relu())


@pytest.mark.slow
@pytest.mark.native
def test_native_code_calls_an_operator_with_an_opaque_weight(tmp_path):
    cache = program_cache.program_cache_for(tmp_path / "cache", CPU)
    assert cache.build_kernels([DOUBLE, SCATTER], BuildStats()) == ""
    cache.stop_workers()
    arguments = [Argument(torch.float32, (4, 4)), Argument(torch.float32, ("n[0]", "n[1]"))]
    inputs = Inputs(CPU, [], arguments, {"n[0]": 8, "n[1]": 16})
    _, mode, fakes = inputs.fakes()
    with mode:  # a script holds no constants, so AOTInductor takes over
        module = trace_operations(
            lambda w, x: [RELU(x + 1, w) * 3, torch.tensor(range(99)) + 1], fakes, {}
        )
    job = CompileJob.of(module, inputs, operators.modules_for(module.graph))
    with contextlib.closing(compile_pool.CompilePool(CPU, tmp_path)) as pool:
        pool.submit(job, tmp_path / "program").result()
    assert list(tmp_path.glob("program/data/*/*/*.wrapper.so"))
    run = program_cache.load_program(tmp_path / "program", CPU)
    for x in (rows(7, 21), rows(1, 1)):
        torch.testing.assert_close(run([rows(4, 4).to_mkldnn(), x])[0], 3 * (x + 1).relu())
