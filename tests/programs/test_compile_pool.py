"""What becomes of builds that fail, hang or are killed. A script stands in for the compiler."""

import contextlib
import sys
from pathlib import Path

import interpreter
import psutil
import pytest
import standin
import torch
from helpers import Stack, assert_same_output, model_pair

import hotplate
from hotplate.programs import compile_pool, program_cache
from hotplate.programs.failures import BuildFailed
from hotplate.programs.job import Argument, CompileJob, Inputs

# It reads each job without importing torch, notes that it had one, and acts as it is told.
WORKER = """
import os, pickle, pickletools, signal, subprocess, sys, types
pipe = types.SimpleNamespace(read=sys.stdin.buffer.read, readline=sys.stdin.buffer.readline)
def fail(output):
    print(output, file=sys.stderr, flush=True)
    return "compiling failed with CppCompileError: C++ compile error"
while sys.stdin.buffer.peek(1):
    words = {word for _, word, _ in pickletools.genops(pipe) if isinstance(word, str)}
    with open(sys.argv[1], "a") as jobs:
        print("probe" if "probe" in words else "job", file=jobs)
    sys.stdout.buffer.write(pickle.dumps(eval(sys.argv[2]) or []))
    sys.stdout.flush()
"""
ONLY_OURS = "'probe' not in words and "
HANG = "subprocess.run(['sleep', '600'])"


@pytest.fixture
def compiler(monkeypatch, tmp_path):
    """Call it with what the compiler does. It returns a function that lists the jobs so far."""
    jobs = tmp_path / "jobs"

    def install(behaviour):
        jobs.write_text("")
        command = [sys.executable, "-S", "-c", WORKER, str(jobs), behaviour]
        monkeypatch.setattr(compile_pool, "_COMMAND", command)
        monkeypatch.setattr(compile_pool, "usable_cores", lambda: 1)
        monkeypatch.setattr(program_cache, "CompilePool", compile_pool.CompilePool)
        return lambda: jobs.read_text().split()

    return install


def start(cache):
    """As a new process would. Return why its blocks run eagerly."""
    program_cache.program_cache_for.cache_clear()
    plain, model = model_pair(Stack(), cache_dir=cache)
    with pytest.warns(hotplate.HotplateWarning) as caught:
        assert_same_output(plain, model)
    (reason,) = set(hotplate.report(model).eager_blocks.values())
    assert [reason in str(warning.message) for warning in caught] == [True]
    return reason


def log_in(reason):
    return Path(reason.partition("; see ")[2].partition(";")[0]).read_text()


def job_in(dtype):
    inputs = Inputs(torch.device("cpu"), [], [Argument(dtype, (4,), False)], {})
    return CompileJob.of(torch.fx.symbolic_trace(lambda x: [x + 1]), inputs)


def test_a_lasting_failure_is_stored_until_the_compiler_changes(compiler, monkeypatch, tmp_path):
    jobs = compiler(ONLY_OURS + "fail('a.cpp:7: error: no such intrinsic')")
    assert "no such intrinsic" in log_in(start(tmp_path))
    assert "no such intrinsic" in log_in(reason := start(tmp_path)) and "delete" in reason
    assert jobs() == ["job", "probe"]
    monkeypatch.setattr(program_cache, "fingerprint", lambda device: "newer")
    start(tmp_path)
    assert jobs() == ["job", "probe"] * 2


@pytest.mark.parametrize(
    ("behaviour", "logged"),
    [
        (ONLY_OURS + "fail('g++: fatal error: Killed signal terminated program cc1plus')", "cc1"),
        (ONLY_OURS + "fail('torch.OutOfMemoryError: CUDA out of memory')", "CUDA out of"),
        (ONLY_OURS + "fail('write error: No space left on device')", "No space"),
        (ONLY_OURS + "os.kill(os.getpid(), signal.SIGKILL)", "status -9"),
        ("fail('fatal error: omp.h: missing')", "omp.h"),
        ("sys.exit('ImportError: triton')", "ImportError"),
    ],
)
def test_a_failure_of_the_machine_is_not_stored(compiler, monkeypatch, tmp_path, behaviour, logged):
    compiler(behaviour)
    assert logged in log_in(start(tmp_path))
    monkeypatch.setattr(program_cache, "CompilePool", interpreter.CompilePool)
    program_cache.program_cache_for.cache_clear()
    plain, model = model_pair(Stack(), cache_dir=tmp_path)
    assert_same_output(plain, model)
    assert hotplate.report(model).compiled_blocks == 3


def test_a_build_that_hangs_is_stopped(compiler, monkeypatch, tmp_path):
    compiler(ONLY_OURS + HANG)
    monkeypatch.setenv("HOTPLATE_BUILD_TIMEOUT", "2")
    assert "HOTPLATE_BUILD_TIMEOUT" in (reason := start(tmp_path)) and "sleep 600" in log_in(reason)
    assert not list(tmp_path.glob("programs/*/*/*"))
    assert not [each for each in psutil.Process().children() if WORKER in each.cmdline()]


def test_a_bad_time_limit_is_refused_at_once(monkeypatch):
    monkeypatch.setenv("HOTPLATE_BUILD_TIMEOUT", "soon")
    with pytest.raises(hotplate.HotplateError, match="HOTPLATE_BUILD_TIMEOUT='soon'"):
        hotplate.accelerate(Stack())


def test_a_general_cause_fails_once_and_spares_other_formats(compiler, tmp_path):
    jobs = compiler("'bfloat16' in words and fail('no bfloat16 before Ampere')")
    with contextlib.closing(compile_pool.CompilePool(torch.device("cpu"), tmp_path)) as pool:
        doomed = [pool.submit(job_in(torch.bfloat16), tmp_path) for _ in range(72)]
        assert pool.submit(job_in(torch.float32), tmp_path).result() == []
    (error,) = {str(each.exception()): each.exception() for each in doomed}.values()
    assert isinstance(error, BuildFailed) and not error.is_lasting
    assert jobs() == ["job", "probe", "job"]


def test_no_worker_outlives_its_builds_beside_an_accelerator(monkeypatch, tmp_path):
    events = []
    monkeypatch.setattr(interpreter.CompilePool, "close", lambda self: events.append("closed"))
    plain, model = model_pair(Stack(), device=standin.DEVICE, cache_dir=tmp_path)
    model.layers[0].register_forward_hook(lambda *_: events.append("ran"))
    assert_same_output(plain, model)
    assert events == ["closed", "ran"]


@pytest.mark.slow
@pytest.mark.native
def test_the_simplest_job_builds(tmp_path):
    with contextlib.closing(compile_pool.CompilePool(torch.device("cpu"), tmp_path)) as pool:
        assert pool.submit(job_in(torch.bfloat16).simplest(), tmp_path).result() == []
    run = program_cache.load_program(tmp_path, torch.device("cpu"))
    dtypes = [each.dtype for each in job_in(torch.bfloat16).simplest().inputs.arguments]
    assert [float(x.sum()) for x in run([torch.ones(8, dtype=d) for d in dtypes])] == [16, 16]
