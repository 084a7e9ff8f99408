"""Writing into a file changes no weight that a running process has mapped from it."""

import errno
import gc
import os
import shutil
import subprocess

import diffusers
import pytest
import standin
import torch

import hotplate
from hotplate.bundle import files, reader, restoring
from hotplate.weights import leases

WEIGHTS = "unet/weights.safetensors"
pytestmark = pytest.mark.skipif(not leases._BREAK_SECONDS.exists(), reason="needs Linux's leases")


@pytest.fixture
def saved(small, tmp_path):
    """Two bundles of different weights, and the first one's image."""
    pipes = [hotplate.accelerate(small.pipeline(seed), compile=False) for seed in range(2)]
    old, new = (hotplate.save(pipe, tmp_path / str(i)) for i, pipe in enumerate(pipes))
    return old, new, small.draw(pipes[0])


@pytest.fixture
def without_leases(monkeypatch):
    return lambda: monkeypatch.setattr(leases, "file_system_of", lambda path: "nfs")


def copy_over(new, old):
    subprocess.run(["cp", "-R", f"{new}/.", old], check=True, timeout=30)


@pytest.mark.parametrize("way", ["leased", "copied to RAM", "copied to disk"])
def test_a_bundle_that_is_overwritten_and_cut(way, saved, small, without_leases, monkeypatch):
    old, new, image = saved
    monkeypatch.setattr(leases, "_CHUNK_BYTES", 1 << 16)
    if way != "leased":
        without_leases()
    if way == "copied to disk":
        monkeypatch.setattr(leases, "spare_ram", lambda: 0)
    pipe, plain = hotplate.load(old, memory="300KiB"), small.pipeline()
    for each in (pipe, plain):
        each.unet.mid_block.resnets[0].conv1.bias.data[3] += 1
    copy_over(new, old)
    assert not torch.equal(small.draw(hotplate.load(old, memory="300KiB")), image)
    os.truncate(old / WEIGHTS, 0)
    torch.testing.assert_close(small.draw(pipe), small.draw(plain), rtol=0, atol=1e-5)
    torch.testing.assert_close(pipe.unet.state_dict(), plain.unet.state_dict(), rtol=0, atol=0)


def test_in_the_middle_of_a_pass_and_before_the_checksums_are_known(saved, small, monkeypatch):
    old, _, image = saved
    monkeypatch.setattr(reader, "CHECKED_AT_ONCE", 0)
    monkeypatch.setattr(files, "_verify_chunks", lambda work: None)
    pipe = hotplate.load(old)
    pipe.unet.mid_block.register_forward_pre_hook(lambda *_: os.truncate(old / WEIGHTS, 0))
    assert torch.equal(small.draw(pipe), image)


def test_an_edit_while_the_weights_are_being_copied_is_kept(saved, monkeypatch):
    pipe, write, writes = hotplate.load(saved[0]), os.pwrite, []

    def write_and_edit(*args):
        writes.append(write(*args))
        pipe.unet.conv_in.bias.data.fill_(7)
        return writes[-1]

    monkeypatch.setattr(os, "pwrite", write_and_edit)
    copy_over(saved[1], saved[0])
    assert len(writes) == 2 and pipe.unet.conv_in.bias.unique().tolist() == [7]


def test_a_bundle_that_is_overwritten_while_it_loads_is_refused(saved, monkeypatch):
    old, new, _ = saved
    restore = restoring.restore

    def late(opened, *args):
        opened.open(WEIGHTS).verify()
        shutil.copyfile(new / WEIGHTS, old / WEIGHTS)
        return restore(opened, *args)

    monkeypatch.setattr(restoring, "restore", late)
    with pytest.raises(hotplate.BundleError, match="has been altered"):
        hotplate.load(old)


def test_touching_a_file_is_harmless_and_a_dropped_model_leaves_nothing(saved, small):
    old, new, image = saved
    pipe = hotplate.load(old)
    subprocess.run(["touch", old / WEIGHTS], check=True)
    assert torch.equal(small.draw(pipe), image)
    pipe = hotplate.load(new)
    file = leases._watcher._files[-1]
    del pipe
    gc.collect()
    assert file.is_safe_for_good and not file.attend()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_keeps_its_weights(saved, small):
    old, new, image = saved
    pipe = hotplate.load(old)
    if (child := os.fork()) == 0:
        try:
            copy_over(new, old)
            os._exit(0 if torch.equal(small.draw(pipe), image) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0 and torch.equal(small.draw(pipe), image)


@pytest.fixture
def checkpoint(small, tmp_path):
    small.pipeline().save_pretrained(tmp_path)
    return diffusers.DDPMPipeline.from_pretrained(tmp_path), *tmp_path.glob("unet/*.safetensors")


@pytest.mark.parametrize("device", ["cpu", standin.DEVICE])
def test_a_checkpoint_that_from_pretrained_has_left_mapped(device, checkpoint, small):
    pipe, file = checkpoint
    hotplate.accelerate(pipe, device=device, compile=False)
    file.write_bytes(b"")
    torch.testing.assert_close(small.draw(pipe), small.draw(small.pipeline()), rtol=0, atol=1e-4)


def test_a_checkpoint_can_be_saved_over_itself(checkpoint, small, tmp_path):
    hotplate.accelerate(checkpoint[0], compile=False).save_pretrained(tmp_path)
    image = small.draw(diffusers.DDPMPipeline.from_pretrained(tmp_path))
    torch.testing.assert_close(small.draw(checkpoint[0]), image, rtol=0, atol=1e-4)


def test_what_can_be_neither_leased_nor_copied_is_an_error(
    saved, checkpoint, small, without_leases, monkeypatch
):
    def no_room(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    without_leases()
    monkeypatch.setattr(os, "pwrite", no_room)
    for pipe, file in ((hotplate.load(saved[0]), saved[0] / WEIGHTS), checkpoint):
        hotplate.accelerate(pipe, compile=False)
        os.truncate(file, 0)
        with pytest.raises(hotplate.HotplateError, match=f"{file.name} was overwritten"):
            small.draw(pipe)
