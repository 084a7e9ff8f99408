import itertools
import re
import sys
import tempfile

import pytest
import torch

from hotplate import __version__
from hotplate.cli import checks, smoke_process
from hotplate.programs.toolchain import Requirement


@pytest.fixture(autouse=True)
def own_temporary_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def row(outcome, name):
    """The status of a check, and its text with any remedy."""
    found = re.search(rf"^(ok|FAIL) +{re.escape(name)}  +(.*(?:\n +remedy.*)?)", outcome.out, re.M)
    return found and found.groups()


@pytest.mark.native
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_a_healthy_machine_builds_a_real_program(device, hotplate_command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOTPLATE_CACHE_LIMIT", "2GiB")
    outcome = hotplate_command("doctor", "--device", device, "--cache-dir", tmp_path / "cache")
    assert outcome.status == 0, outcome.out
    assert row(outcome, "torch") == ("ok", torch.__version__)
    assert row(outcome, "cache") == ("ok", f"{tmp_path}/cache, writable, 0 programs in 0B of 2GiB")
    assert "matches plain torch" in row(outcome, "test build")[1]
    assert "three sizes" in row(outcome, "test run")[1]
    assert not list(tmp_path.glob("hotplate-doctor-*"))
    assert bool(row(outcome, "test capture")) == (device == "cuda")
    assert bool(row(outcome, "CUDA headers")) == (device == "cuda")


def test_each_fault_comes_with_its_remedy(hotplate_command, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (tmp_path / "file").touch()
    outcome = hotplate_command("doctor", "--device", "cpu", "--cache-dir", tmp_path / "file/cache")
    assert outcome.status == 1
    assert re.search(r"no-such-compiler.*\n +remedy +set CXX", row(outcome, "C++ compiler")[1])
    assert re.search(r"file/cache.*\n +remedy .*HOTPLATE_CACHE", row(outcome, "cache")[1])
    assert outcome.out.endswith("to fix: cache, C++ compiler\n")


def test_hotplates_version_is_that_of_the_running_code(monkeypatch, tmp_path):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.0.1")
    findings = checks.check_machine(torch.device("cpu"), tmp_path)
    assert Requirement("hotplate", __version__) in itertools.islice(findings, 2)


@pytest.mark.slow
@pytest.mark.native
def test_a_compiler_that_cannot_build_is_found_out(hotplate_command, monkeypatch):
    monkeypatch.setenv("CXX", "true")
    outcome = hotplate_command("doctor", "--device", "cpu")
    assert outcome.status == 1
    assert row(outcome, "C++ compiler")[0] == "ok"
    assert row(outcome, "test build")[0] == "FAIL"
    assert "--no-compile" in outcome.out


def test_a_failed_test_shows_what_a_bug_report_needs(hotplate_command, monkeypatch, tmp_path):
    result = smoke_process.MARK + '[false, "differs from plain torch"]'
    child = f"import sys; print('first\\nsecond', file=sys.stderr, flush=True); print({result!r})"
    monkeypatch.setattr(smoke_process, "COMMAND", (sys.executable, "-c", child))
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    monkeypatch.setenv("HOTPLATE_API_KEY", "secret")
    outcome = hotplate_command("doctor", "--device", "cpu")
    assert outcome.status == 1 and outcome.out.endswith("to fix: test build\n")
    assert row(outcome, "test build") == ("FAIL", "differs from plain torch")
    assert re.search(r"\n +first\n +second\n +remedy", outcome.out)
    assert "CUDA_LAUNCH_BLOCKING='1'" in outcome.out and "secret" not in outcome.out
    (log,) = tmp_path.glob("hotplate-doctor-*/*.log")
    assert str(log) in outcome.out and log.read_text() == "first\nsecond\n"


def test_an_unknown_device_is_one_message(hotplate_command):
    assert hotplate_command("doctor", "--device", "gpu").failed_with("device='gpu'", "cpu")
