import re

import pytest
import torch

import hotplate


def row(outcome, name):
    """The status of a check, and its text with any remedy."""
    found = re.search(rf"^(ok|FAIL) +{re.escape(name)}  +(.*(?:\n +remedy.*)?)", outcome.out, re.M)
    return found and found.groups()


@pytest.mark.native
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_healthy_machine_builds_a_real_program(device, hotplate_command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOTPLATE_CACHE_LIMIT", "2GiB")
    outcome = hotplate_command("doctor", "--device", device, "--cache-dir", tmp_path / "cache")
    assert outcome.status == 0, outcome.out
    assert row(outcome, "torch") == ("ok", torch.__version__)
    assert row(outcome, "cache") == ("ok", f"{tmp_path}/cache, writable, 0 programs in 0B of 2GiB")
    assert "matches plain torch" in row(outcome, "test build")[1]
    assert bool(row(outcome, "CUDA headers")) == (device == "cuda")


def test_each_fault_comes_with_its_remedy(hotplate_command, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (tmp_path / "file").touch()
    outcome = hotplate_command("doctor", "--device", "cpu", "--cache-dir", tmp_path / "file/cache")
    assert outcome.status == 1
    assert re.search(r"no-such-compiler.*\n +remedy +set CXX", row(outcome, "C++ compiler")[1])
    assert re.search(r"file/cache.*\n +remedy .*HOTPLATE_CACHE", row(outcome, "cache")[1])
    assert outcome.out.endswith("to fix: cache, C++ compiler\n")


@pytest.mark.native
def test_a_compiler_that_cannot_build_is_found_out(hotplate_command, monkeypatch):
    monkeypatch.setenv("CXX", "true")
    outcome = hotplate_command("doctor", "--device", "cpu")
    assert outcome.status == 1
    assert row(outcome, "C++ compiler")[0] == "ok"
    assert row(outcome, "test build")[0] == "FAIL"
    assert "--no-compile" in outcome.out


def test_a_program_that_gives_wrong_numbers_is_found_out(hotplate_command, monkeypatch):
    def accelerate_wrongly(model, **options):
        model.blocks[0].down.bias.data += 1
        return accelerate(model, **options)

    accelerate = hotplate.accelerate
    monkeypatch.setattr(hotplate, "accelerate", accelerate_wrongly)
    outcome = hotplate_command("doctor", "--device", "cpu")
    assert outcome.status == 1
    assert "differs from plain torch" in row(outcome, "test build")[1]


def test_an_unknown_device_is_one_message(hotplate_command):
    assert hotplate_command("doctor", "--device", "gpu").failed_with("device='gpu'", "cpu")
