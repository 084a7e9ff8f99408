"""The smoke test itself, on the stand-in device: it passes, and it finds what it is there for."""

import sys
import textwrap
from pathlib import Path

import interpreter
import pytest
import standin

from hotplate.cli import smoke, smoke_process
from hotplate.programs import program_cache

NAMES = ["build", "run", "stream", "capture", "swap"]
TESTS = str(Path(standin.__file__).parent)


@pytest.fixture
def checks(tmp_path):
    return lambda **options: smoke.SmokeTest(standin.DEVICE, tmp_path, **options)


def test_each_check_does_what_it_says(checks):
    for name in NAMES:
        assert "plain torch" in getattr(checks(), name)()
    assert standin.model.captures == 1 and standin.model.replays > 1 and standin.model.uploads


def test_copies_that_nothing_waits_for_are_found_out(checks, monkeypatch):
    monkeypatch.setattr(standin._Upload, "wait", lambda self: None)
    for name in ("stream", "swap"):
        with pytest.raises(smoke.CheckFailed, match="differs from plain torch"):
            getattr(checks(compile=False), name)()
    standin.model.faults.clear()


@pytest.mark.filterwarnings("ignore::hotplate.errors.HotplateWarning")
def test_a_program_that_gives_wrong_numbers_is_found_out(checks, monkeypatch):
    def load_wrongly(folder, device):
        run = interpreter.load_program(folder, device)
        return lambda inputs: [output + 1 for output in run(inputs)]

    monkeypatch.setattr(program_cache, "load_program", load_wrongly)
    with pytest.raises(smoke.CheckFailed, match="disagrees"):
        checks().build()


@pytest.mark.filterwarnings("ignore::hotplate.errors.HotplateWarning")
def test_a_graph_that_computes_nothing_is_found_out(checks, monkeypatch):
    monkeypatch.setattr(standin._Graph, "replay", lambda self: None)
    with pytest.raises(smoke.CheckFailed, match=r"differ|no graph"):
        checks().capture()


def findings_with(child, folder, monkeypatch):
    command = sys.executable, "-c", textwrap.dedent(child)
    monkeypatch.setattr(smoke_process, "COMMAND", command)
    found = smoke_process.smoke_test(standin.DEVICE, folder)
    return {finding.name.removeprefix("test "): finding for finding in found}


@pytest.mark.parametrize(
    ("fatal", "expected"),
    [
        ("stream", dict.fromkeys(["build", "run", "capture", "swap"], "compiled")),
        ("build", dict.fromkeys(["stream", "swap"], "eager")),
    ],
)
def test_the_checks_go_on_after_one_kills_its_process(fatal, expected, tmp_path, monkeypatch):
    child = f"""
        import json, os, signal, sys
        for name in sys.argv[4:]:
            if name == {fatal!r}:
                print("last words", file=sys.stderr, flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            print("noise\\n{smoke_process.MARK}" + json.dumps([True, sys.argv[3]]), flush=True)
    """
    found = findings_with(child, tmp_path, monkeypatch)
    failure = found.pop(fatal)
    assert failure.detail.startswith("its process was killed") and "last words" in failure.detail
    assert str(tmp_path / "from-build.log") in failure.remedy
    assert {name: each.detail for name, each in found.items() if not each.remedy} == expected


@pytest.mark.slow
def test_a_crash_an_error_and_a_hang_in_the_real_process(tmp_path, monkeypatch):
    child = f"""
        import ctypes, resource, sys, time
        sys.path.insert(0, {TESTS!r})
        import interpreter, standin
        from hotplate.cli import smoke
        from hotplate.programs import program_cache
        from hotplate.residency.backends import BACKENDS

        def fail(self):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        BACKENDS[standin.TYPE], standin.Streaming.compiles = standin.Streaming, True
        program_cache.CompilePool = interpreter.CompilePool
        program_cache.load_program = interpreter.load_program
        smoke.SmokeTest.run = lambda self: ctypes.string_at(0)
        smoke.SmokeTest.stream = fail
        smoke.SmokeTest.swap = lambda self: time.sleep(600)
        smoke._seconds_for = lambda name: 1 if name == "swap" else 600
        print("noise from a library")
        smoke.main(*sys.argv[1:])
    """
    found = findings_with(child, tmp_path, monkeypatch)
    assert [name for name, each in found.items() if not each.remedy] == ["build", "capture"]
    assert "Segmentation fault" in found["run"].detail and "string_at" in found["run"].detail
    assert "illegal memory access" in found["stream"].detail and "in fail" in found["stream"].detail
    assert "Timeout" in found["swap"].detail
