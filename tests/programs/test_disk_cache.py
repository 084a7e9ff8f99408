"""Saved code is checked before it is loaded, and a shared cache survives its users' deaths."""

import contextlib
import errno
import os
import shutil
import signal
import time

import psutil
import pytest
import tiny
import torch
from helpers import Stack, assert_same_output, model_pair, output_of, python, rows

import hotplate
from hotplate.programs import program_cache
from hotplate.programs.disk_cache import DiskCache
from hotplate.programs.target import target

STACK = """
    import sys, torch, hotplate
    from helpers import Stack, assert_same_output, model_pair
    plain, model = model_pair(Stack(), cache_dir=sys.argv[1], device="cpu")
    assert_same_output(plain, model)
    report = hotplate.report(model)
    print(report.programs_built, report.programs_loaded, len(report.eager_blocks))
"""


def run_anew(cache, **sizes):
    """As a new process would. Return how many programs were built and loaded."""
    program_cache.program_cache_for.cache_clear()
    plain, model = model_pair(Stack(**sizes), cache_dir=cache)
    assert_same_output(plain, model, rows(2, 5, sizes.get("width", 16)))
    report = hotplate.report(model)
    assert report.eager_blocks == {}
    return report.programs_built, report.programs_loaded


def entries(cache):
    return sorted(cache.glob("programs/*/*/*"))


def code_of(entry):
    return max((f for f in entry.rglob("*") if f.is_file()), key=lambda f: f.stat().st_size)


def alter(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 0xFF
    file.write_bytes(data)


DAMAGE = {
    "altered code": lambda entry: alter(next(entry.rglob("*.pickle"))),
    "cut code": lambda entry: os.truncate(next(entry.rglob("*.pickle")), 100),
    "missing code": lambda entry: shutil.rmtree(entry / "data"),
    "added file": lambda entry: (entry / "data" / "other.so").write_bytes(b"x"),
    "altered manifest": lambda entry: alter(entry / "manifest.json"),
    "manifest of another shape": lambda entry: (entry / "manifest.json").write_text("[1]"),
    "missing manifest": lambda entry: (entry / "manifest.json").unlink(),
    "loosened guards": lambda entry: (entry / "manifest.json").write_text(
        (entry / "manifest.json").read_text().replace("0 not in n", "True")
    ),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_rebuilt(tmp_path, damage):
    assert run_anew(tmp_path) == (1, 0)
    damage(*entries(tmp_path))
    assert [run_anew(tmp_path), run_anew(tmp_path)] == [(1, 0), (0, 1)]


def test_an_entry_from_another_block_is_not_loaded(tmp_path):
    run_anew(tmp_path / "other", width=8)
    run_anew(tmp_path)
    (own,), (foreign,) = entries(tmp_path), entries(tmp_path / "other")
    shutil.rmtree(own)
    shutil.copytree(foreign, own)
    assert run_anew(tmp_path) == (1, 0)


def test_an_entry_from_another_machine_is_not_loaded(tmp_path, monkeypatch):
    run_anew(tmp_path)
    (built_for,) = (tmp_path / "programs").iterdir()
    shutil.copytree(built_for, tmp_path / "programs" / "elsewhere")
    monkeypatch.setattr(program_cache, "target", lambda device: "elsewhere")
    assert run_anew(tmp_path) == (1, 0)


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("hotplate.programs.target._processor", lambda: ["sse2"]),
        ("hotplate.programs.target._own_code", lambda: "another release"),
        ("platform.libc_ver", lambda: ("musl", "1")),
        ("torch.version.git_version", "another build"),
    ],
)
def test_another_machine_or_release_is_another_target(name, other, monkeypatch):
    here = target.__wrapped__(torch.device("cpu"))
    monkeypatch.setattr(name, other)
    assert target.__wrapped__(torch.device("cpu")) != here


def test_the_least_recently_used_programs_are_dropped(tmp_path, monkeypatch):
    for width in (8, 10, 12, 8):
        run_anew(tmp_path, width=width)
        time.sleep(0.02)  # file times are that coarse
    count, size = DiskCache(tmp_path).usage()
    monkeypatch.setenv("HOTPLATE_CACHE_LIMIT", str(size + size // (2 * count)))
    run_anew(tmp_path, width=14)
    assert DiskCache(tmp_path).usage()[0] == 3
    assert [run_anew(tmp_path, width=width)[0] for width in (8, 12, 14, 10)] == [0, 0, 0, 1]


@pytest.fixture
def make_read_only(monkeypatch):
    """Permissions do not stop root, who runs the tests in containers."""

    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    def apply():
        monkeypatch.setattr("hotplate.programs.disk_cache.tempfile.mkdtemp", refuse)
        monkeypatch.setattr("os.utime", refuse)

    return apply


@pytest.mark.parametrize("fault", ["read-only", "no compiler"])
def test_an_empty_cache_that_cannot_be_filled_is_an_error(
    tmp_path, monkeypatch, make_read_only, fault
):
    pipe = tiny.pipeline("sd15")
    before = type(pipe), [set(vars(m)) for m in (pipe, *pipe.unet.modules())]
    make_read_only() if fault == "read-only" else monkeypatch.setenv("CXX", "no-such-compiler")
    cause = "cannot be written.*cache_dir" if fault == "read-only" else "no-such-compiler"
    with pytest.raises(hotplate.HotplateError, match=cause):
        hotplate.accelerate(pipe, cache_dir=tmp_path)
    assert (type(pipe), [set(vars(m)) for m in (pipe, *pipe.unet.modules())]) == before
    hotplate.accelerate(pipe, cache_dir=tmp_path, compile=False)


def test_a_warm_cache_may_be_read_only(tmp_path, make_read_only):
    run_anew(tmp_path)
    make_read_only()
    assert run_anew(tmp_path) == (0, 1)
    plain, model = model_pair(Stack(width=8), cache_dir=tmp_path)
    with pytest.warns(hotplate.HotplateWarning, match="cannot be written"):
        assert_same_output(plain, model, rows(2, 8))


@pytest.mark.slow
@pytest.mark.native
def test_three_processes_one_killed_then_a_warm_start_and_a_cut_library(tmp_path):
    victim, *others = [python(STACK, tmp_path) for _ in range(3)]
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline:
        with contextlib.suppress(psutil.Error):
            if any(c.name() == "cc1plus" for c in psutil.Process(victim.pid).children(True)):
                break
        time.sleep(0.05)
    os.killpg(victim.pid, signal.SIGKILL)
    victim.communicate()
    assert victim.returncode == -signal.SIGKILL
    assert {output_of(process) for process in others} <= {"1 0 0", "0 1 0"}

    warm = STACK + '    assert "torch._inductor.compile_fx" not in sys.modules'
    warm += ' and "hotplate.programs.kernels.jit" not in sys.modules'
    assert output_of(python(warm, tmp_path, PATH="")) == "0 1 0"
    os.truncate(code_of(*entries(tmp_path)), 20_000)
    assert output_of(python(STACK, tmp_path)) == "1 0 0"


@pytest.mark.slow
@pytest.mark.native
def test_a_second_process_with_another_checkpoint_builds_nothing(tmp_path):
    tiny.generate(hotplate.accelerate(tiny.pipeline("flux")))
    tiny.pipeline("flux", seed=1).save_pretrained(tmp_path)
    script = """
        import sys, diffusers, hotplate, tiny
        pipe = diffusers.DiffusionPipeline.from_pretrained(sys.argv[1])
        tiny.generate(hotplate.accelerate(pipe, device="cpu"), height=96)
        report = hotplate.report(pipe)
        print(report.programs_built, report.compiled_blocks, len(report.eager_blocks))
    """
    assert output_of(python(script, tmp_path, PYTHONHASHSEED="1")) == "0 21 0"


@pytest.mark.native
def test_a_compiler_that_fails_leaves_blocks_eager(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", shutil.which("true"))
    plain, model = model_pair(Stack(), cache_dir=tmp_path)
    with pytest.warns(hotplate.HotplateWarning, match="compiling failed"):
        assert_same_output(plain, model)
    assert len(hotplate.report(model).eager_blocks) == 3
    assert not [c for c in psutil.Process().children() if "programs.worker" in str(c.cmdline())]
