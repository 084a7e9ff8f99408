"""A process that forks after it has drawn, as under `gunicorn --preload`."""

import contextlib
import copy
import multiprocessing
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import standin
import tiny
import torch
from helpers import (
    Layer,
    Stack,
    assert_same_image,
    assert_same_output,
    distance,
    model_pair,
    output_of,
    pipelines,
    python,
    rows,
)

import hotplate
from hotplate import forks
from hotplate.weights import host, pages

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
SMALL = {"height": 32, "width": 32}
FORK = multiprocessing.get_context("fork")
PATIENCE = 120


@contextlib.contextmanager
def child(run):
    """Fork now, and call `run` there once the body has ended. Fail if it raises or hangs."""
    go = FORK.Event()
    process = FORK.Process(target=lambda: go.wait() and run())
    process.start()
    try:
        yield
        go.set()
        process.join(PATIENCE)
        assert process.exitcode == 0
    finally:
        process.kill()


def in_child(run):
    with child(run):
        pass


def is_refused(use, message):
    with pytest.raises(hotplate.HotplateError, match=f"{message}.*'spawn'"):
        use()


@contextlib.contextmanager
def thread(run):
    (other := threading.Thread(target=run, daemon=True)).start()
    yield other
    other.join(PATIENCE)
    assert not other.is_alive()


@pytest.mark.parametrize("place", ["cpu", "file", "pinned"])
def test_neither_process_sees_the_others_changes(place, monkeypatch):
    if place == "file":
        monkeypatch.setattr(host, "ram", lambda: (0, 1 << 30))
    device = "cpu" if place == "cpu" else standin.DEVICE
    plain, fast = model_pair(
        Stack(width=64, depth=8), memory="300KiB", device=device, compile=False
    )
    x = rows(4, 64)
    before = assert_same_output(plain, fast, x)

    def change(first, gain):
        for model in (plain, fast):
            model.layers[first].up.weight.mul_(gain)
            model.layers[first + 1].up.weight.data = model.layers[first + 1].up.weight * gain
        for _ in range(2):  # by then its pages have left once
            assert not torch.allclose(assert_same_output(plain, fast, x), before)

    with child(lambda: change(0, -2)):
        change(4, 3)
    assert_same_output(plain, fast, x)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("memory", [None, "4MiB"])
def test_a_childs_fused_lora_stays_there(memory, tmp_path):
    plain, pipe = pipelines("sd15", memory=memory, compile=False)
    before = assert_same_image(plain, pipe, **SMALL)

    def fuse():
        for each in (plain, pipe):
            each.load_lora_weights(tiny.write_lora(plain, tmp_path / "lora.safetensors"))
            each.fuse_lora()
        assert distance(assert_same_image(plain, pipe, **SMALL), before) > 1e-3

    in_child(fuse)
    assert np.array_equal(assert_same_image(plain, pipe, **SMALL), before)


def test_large_blocks_and_a_team_of_threads(request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    plain, fast = model_pair(Stack(width=1024, depth=4), memory="56MiB", compile=False)
    assert_same_output(plain, fast, x := rows(64, 1024))
    in_child(lambda: assert_same_output(plain, fast, x))
    assert hotplate.report(fast).streamed_bytes_per_step >= 16 << 20


@pytest.mark.parametrize("options", [{}, {"memory": "11KiB"}], ids=str)
def test_another_thread_is_drawing(options):
    plain, fast = model_pair(Stack(depth=6), **options)
    has_drawn, done, results = threading.Event(), threading.Event(), []

    def draw():
        while not done.is_set():
            results.append(fast(rows()))
            has_drawn.set()

    with thread(draw):
        try:
            assert has_drawn.wait(PATIENCE)
            for _ in range(3):
                in_child(lambda: assert_same_output(plain, fast))
        finally:
            done.set()
    assert all(torch.allclose(result, results[0], atol=1e-5) for result in results)


@pytest.mark.parametrize("family", ["sd15", pytest.param("flux", marks=pytest.mark.slow)])
def test_another_thread_waits_inside_a_block_with_a_lora(family, tmp_path, monkeypatch):
    monkeypatch.setattr(forks, "_IDLE_SECONDS", 0.05)
    plain, pipe = pipelines(family, compile=False)
    file = tiny.write_lora(plain, tmp_path / "lora.safetensors", text_encoder=True)
    weights = copy.deepcopy(tiny.denoiser(plain).state_dict())
    for each in (plain, pipe):
        each.load_lora_weights(file)
    inside, forked, images = threading.Event(), threading.Event(), []
    call = SMALL | {"steps": 1}

    def wait(*_):
        inside.set()
        forked.wait(PATIENCE)

    def check():
        hook.remove()
        assert_same_image(plain, pipe, **call)
        pipe.unload_lora_weights()
        torch.testing.assert_close(tiny.denoiser(pipe).state_dict(), weights, rtol=0, atol=0)

    block = "mid_block.resnets.0" if family == "sd15" else "transformer_blocks.1"
    hook = tiny.denoiser(pipe).get_submodule(block).register_forward_hook(wait)
    with thread(lambda: images.append(tiny.generate(pipe, **call))):
        assert inside.wait(PATIENCE)
        with child(check):
            forked.set()
    assert distance(images[0], tiny.generate(plain, **call)) < 1e-5


def test_another_thread_is_calibrating(tmp_path, monkeypatch):
    monkeypatch.setattr(forks, "_IDLE_SECONDS", 0.05)
    models = [
        hotplate.accelerate(
            Stack(), quantize=hotplate.Quantize(cache_dir=tmp_path / name), compile=False
        )
        for name in "ab"
    ]
    expected, inside, forked = models[0](rows()), threading.Event(), threading.Event()
    parent, forward = os.getpid(), Layer.forward

    def waiting(*args):
        inside.set()
        # No `assert`: pytest's would lead the scan to other tests' code that enables gradients.
        if os.getpid() == parent:
            forked.wait(PATIENCE)
        return forward(*args)

    def calibrate_or_be_refused():
        """torch refuses a child's backward pass if the parent's first one saw an accelerator."""
        try:
            torch.testing.assert_close(models[1](rows()), expected)
        except hotplate.HotplateError as error:
            assert "calibrate before the fork" in str(error)

    monkeypatch.setattr(Layer, "forward", waiting)
    with thread(lambda: models[1](rows())) as other:
        assert inside.wait(PATIENCE)
        with child(lambda: torch.testing.assert_close(models[1](rows()), expected)):
            in_child(calibrate_or_be_refused)
            forked.set()
            other.join(PATIENCE)  # so the child takes up what this thread has stored


def test_a_thread_that_the_fork_waits_for_may_need_another_librarys_lock(monkeypatch):
    theirs, ours, inside = threading.Lock(), forks.Lock(), threading.Event()
    hooks = {"before": theirs.acquire, "after_in_parent": theirs.release}
    os.register_at_fork(**hooks, after_in_child=theirs.release)
    monkeypatch.setitem(sys.modules, "that_library", os)
    monkeypatch.setattr(forks, "_BUSY_SECONDS", 10)

    def change():
        with ours:
            inside.set()
            while forks._forking is None:
                time.sleep(0.001)
            with theirs:
                pass

    with thread(change):
        assert inside.wait(PATIENCE)
        in_child(ours.acquire)


def test_a_child_deletes_no_folder_of_its_parents():
    with (folder := forks.TemporaryFolder()) as name:
        in_child(folder.cleanup)
        assert Path(name).is_dir()
    assert not Path(name).exists()


def test_a_child_that_cannot_have_its_own_is_told_so(monkeypatch):
    gpu = forks.Lock("cuda")
    in_child(lambda: is_refused(gpu.acquire, "had begun to use cuda"))

    plain, fast = model_pair(Stack(), memory="11KiB", compile=False)
    fast(rows())
    real = pages.mapper
    monkeypatch.setattr(pages, "mapper", lambda *a: real(*a) if a[-1] else lambda: os.close(-1))
    in_child(lambda: is_refused(lambda: fast(rows()), "without weights of its own"))
    assert_same_output(plain, fast)


@pytest.mark.slow
@pytest.mark.native
def test_a_child_builds_and_exits_while_its_parent_builds(tmp_path):
    script = """
        import os, sys, threading, time, psutil, torch, hotplate
        from helpers import Stack, assert_same_output, model_pair
        plain, fast = model_pair(Stack(), device="cpu", cache_dir=sys.argv[1])
        builder = threading.Thread(target=assert_same_output, args=(plain, fast))
        builder.start()
        while not psutil.Process().children():
            time.sleep(0.05)
        if (leaver := os.fork()) == 0:
            sys.exit()
        if (drawer := os.fork()) == 0:
            assert_same_output(plain, fast)
            sys.exit(bool(hotplate.report(fast).eager_blocks))
        builder.join()
        print(*(os.waitpid(pid, 0)[1] for pid in (leaver, drawer)))
        print(hotplate.report(fast).programs_built, hotplate.report(fast).eager_blocks)
    """
    assert output_of(python(script, tmp_path)) == "0 0\n1 {}"
