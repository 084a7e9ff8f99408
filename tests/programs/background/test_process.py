"""The helper's real processes: they build, and end with their caller, however that ends."""

import os
import signal
import sys
import time

import psutil
import pytest
import torch
from helpers import Stack, assert_same_output, model_pair, python, rows

import hotplate
from hotplate.programs.background import process, supervisor
from hotplate.programs.background.orders import Destination

# It stands for a helper in mid-build: it has a file, and a child that stands for a compiler.
BUSY = """
import os, pathlib, subprocess, sys
compiler = subprocess.Popen(["sleep", "600"])
pathlib.Path(os.environ["TMPDIR"], "half-built").touch()
compiler.wait()
"""


def supervising(helper):
    return [
        sys.executable,
        "-c",
        "import sys; from hotplate.programs.background import supervisor; "
        f"supervisor._COMMAND[1:] = ['-c', {helper!r}]; sys.exit(supervisor.main())",
    ]


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def all_dead(processes):
    return not any(map(supervisor._is_alive, processes))


@pytest.fixture
def helper(tmp_path, monkeypatch):
    """Returns a function that starts a helper with the given code, for one order."""
    helpers = []

    def start(code):
        monkeypatch.setattr(process, "_COMMAND", supervising(code))
        helpers.append(each := process.HelperProcess(Destination(tmp_path, torch.device("cpu"))))
        each.send(0, b"")
        each.start(1)
        return each

    yield start
    for each in helpers:
        each.stop()


def family_of(helper):
    parent = psutil.Process(helper._supervisor.pid)
    return [parent, *parent.children(recursive=True)]


def test_stopping_leaves_no_process_and_no_file_and_keeps_the_orders(helper, tmp_path):
    first = helper(BUSY)
    wait_until(lambda: list(tmp_path.glob("staging/*/half-built")))
    _, *others = family = family_of(first)
    lowered = min(19, os.nice(0) + supervisor.NICENESS)
    assert [each.nice() for each in others] == [lowered, lowered]
    first.stop()
    assert all_dead(family) and not list(tmp_path.glob("staging/*"))
    assert first.has_orders and not first.is_running and not first.take_replies()


@pytest.mark.slow
def test_helpers_for_one_cache_take_turns(helper, tmp_path):
    first = helper(BUSY)
    (file,) = wait_until(lambda: list(tmp_path.glob("staging/*/half-built")))
    second = helper(BUSY)
    time.sleep(2)
    assert len(family_of(second)) == 1
    first.stop()
    assert wait_until(lambda: list(tmp_path.glob("staging/*/half-built"))) != [file]


@pytest.mark.slow
def test_a_helper_cleans_up_after_a_supervisor_that_is_killed(tmp_path):
    helper = process.HelperProcess(Destination(tmp_path, torch.device("cpu")))
    helper.send(0, b"")
    helper.start(1)
    family = wait_until(lambda: helper._supervisor and family_of(helper)[1:])
    helper._is_stopping = True
    helper._supervisor.kill()
    wait_until(lambda: all_dead(family) and not list(tmp_path.glob("staging/*")), 30)


def test_a_helper_that_keeps_dying_fails_its_orders(helper):
    dying = helper("raise SystemExit('no room')")
    dying.wait()
    (reply,) = dying.take_replies()
    assert "died with status 1 (no room); compile=True" in reply.failure.reason
    assert not dying.has_orders


@pytest.mark.slow
def test_a_child_neither_uses_nor_stops_its_parents_helper(helper, tmp_path):
    parents = helper(BUSY)
    wait_until(lambda: list(tmp_path.glob("staging/*/half-built")))
    family = family_of(parents)
    if (child := os.fork()) == 0:
        is_right = parents.has_orders and not parents.is_running
        parents.stop()
        os._exit(not is_right)
    assert os.waitpid(child, 0)[1] == 0
    assert all(map(supervisor._is_alive, family))


@pytest.mark.slow
@pytest.mark.native
def test_a_model_that_idles_finds_its_program_ready(tmp_path):
    plain, fast = model_pair(Stack(), compile="background", cache_dir=tmp_path)
    assert_same_output(plain, fast)
    wait_until(lambda: not hotplate.report(fast).programs_pending)
    assert_same_output(plain, fast, rows(3, 4, 16))
    report = hotplate.report(fast)
    assert (report.programs_built, report.compiled_blocks, report.eager_blocks) == (1, 3, {})
    wait_until(lambda: not list(tmp_path.glob("staging/*")))


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.parametrize("end", ["return", "exception", "SIGINT", "SIGKILL"])
def test_a_process_that_ends_leaves_only_its_finished_programs(end, tmp_path):
    script = """
        import os, sys, time, torch, hotplate
        from torch import nn

        class Block(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.up, self.down = nn.Linear(8, width), nn.Linear(width, 8)

            def forward(self, x):
                return x * self.down(self.up(x).tanh().exp().sin()).softmax(-1)

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.blocks = nn.ModuleList(Block(8 * count) for count in range(1, 13))

            def forward(self, x):
                for block in self.blocks:
                    x = block(x)
                return x

        model = Model().eval().requires_grad_(False)
        hotplate.accelerate(model, device="cpu", compile="background")(torch.ones(2, 8))
        while hotplate.report(model).programs_pending == 12:
            time.sleep(0.05)
        print(hotplate.report(model).programs_built, flush=True)
        time.sleep(float(sys.argv[1]))
        assert sys.argv[2] == "return"
    """
    cache, temporary = tmp_path / "cache", tmp_path / "temporary"
    temporary.mkdir()
    folders = {"HOTPLATE_CACHE": str(cache), "TMPDIR": str(temporary)}
    caller = python(script, 600 if end.startswith("SIG") else 0.5, end, **folders)
    try:
        built = int(caller.stdout.readline())
        family = psutil.Process(caller.pid).children(recursive=True)
        if end.startswith("SIG"):
            os.killpg(caller.pid, getattr(signal, end))
        _, errors = caller.communicate(timeout=60)
    finally:
        caller.kill()
    assert (caller.returncode == 0) == (end == "return"), errors
    assert len(family) > 2
    wait_until(lambda: all_dead(family), 10 if end == "SIGKILL" else 0)
    assert not list(cache.glob("staging/*")) and not list(temporary.glob("hotplate*"))
    assert 1 <= built <= len(list(cache.glob("programs/*/*/*/manifest.json"))) < 12
    assert not list(cache.glob("programs/*/*/*.failed")) and not list(cache.glob("checks/*/*"))
