"""Damaged and foreign bundles, and saves that go wrong."""

import errno
import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
import torch

import hotplate
from hotplate import loading
from hotplate.bundle import atomic, files, manifest, values, weight_file


def flip(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    "damage", [Path.unlink, flip, lambda file: os.truncate(file, file.stat().st_size // 2)]
)
def test_each_damaged_file_is_named(damage, bundle):
    folder, _ = bundle
    listed = [manifest.NAME, *manifest.read(folder)["files"]]
    programs = list(filter(manifest.is_program, listed))
    for name in sorted({*listed} - {*programs[2:]}):
        whole = (folder / name).read_bytes()
        damage(folder / name)
        with pytest.raises(hotplate.BundleError, match=re.escape(name)):
            hotplate.load(folder)
        (folder / name).write_bytes(whole)


def unet_class(name):
    return "unet/model.json", lambda record: record.update({"class": name})


def scheduler_class(name):
    return manifest.NAME, lambda content: content["parts"]["scheduler"].update({"class": name})


def quantized_to(name):
    return manifest.NAME, lambda m: m["options"].update(quantize=values.encode({"format": name}))


def graft(change):
    return "unet/model.json", lambda record: record["changes"].update(conv_act=change)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ((manifest.NAME, lambda m: m.update(version=2)), "version 2.*upgrade hotplate"),
        (quantized_to("int3"), "'int3' is not a format.*upgrade hotplate"),
        ((manifest.NAME, lambda m: m["files"].update({"../x": {}})), "outside the bundle"),
        ((manifest.NAME, lambda m: m["files"].update({"/x": {}})), "outside the bundle"),
        ((manifest.NAME, lambda m: m["parts"]["unet"].update(model="..")), "does not list"),
        ((manifest.NAME, lambda m: m["parts"]["scheduler"].update(folder="..")), "lists no file"),
        ((manifest.NAME, lambda m: m["pipeline"].update({"class": "pathlib.Path"})), "pathlib"),
        (scheduler_class("diffusers.AutoModel"), "not a class that belongs"),
        (scheduler_class("diffusers.AutoPipelineForText2Image"), "not a class that belongs"),
        (unet_class("diffusers.models.modeling_utils.Path"), "not a class that belongs"),
        (unet_class("diffusers.DDPMScheduler"), "not a class that belongs"),
        (graft({"class": "peft.PeftModel"}), "not a class of diffusers or transformers"),
        (graft({"attributes": {"_modules": None}}), "not a setting"),
        (("unet/model.json", lambda r: r["weights"].pop("conv_in.bias")), "no weight for"),
    ],
)
def test_a_bundle_with_good_checksums_is_still_checked(edit, message, bundle, reseal):
    reseal(bundle[0], *edit)
    with pytest.raises(hotplate.BundleError, match=message):
        hotplate.load(bundle[0])


def test_links_and_further_files_are_not_followed(bundle, tmp_path):
    folder, _ = bundle
    (folder / "scheduler/more.json").write_text("{}")
    with pytest.raises(hotplate.BundleError, match=r"more\.json is not part"):
        hotplate.load(folder)
    (folder / "unet/config.json").rename(tmp_path / "outside.json")
    (folder / "unet/config.json").symlink_to(tmp_path / "outside.json")
    with pytest.raises(hotplate.BundleError, match=r"config\.json is a link"):
        hotplate.load(folder)


def test_a_tokenizer_reads_no_file_outside(reseal, tmp_path):
    pipe = hotplate.accelerate(tiny.pipeline("sd15"), compile=False)
    outside = {"fast_tokenizer_files": ["../../tokenizer.4.0.json"]}
    pipe.tokenizer.init_kwargs.update(outside)
    folder = hotplate.save(pipe, tmp_path / "bundle")
    assert hotplate.load(folder).tokenizer.get_vocab() == pipe.tokenizer.get_vocab()
    (tmp_path / "tokenizer.4.0.json").write_text((folder / "tokenizer/tokenizer.json").read_text())
    reseal(folder, "tokenizer/tokenizer_config.json", lambda settings: settings.update(outside))
    with pytest.raises(hotplate.BundleError, match=r"tokenizer_config\.json sets fast_tok"):
        hotplate.load(folder)


@pytest.fixture
def other(small):
    return hotplate.accelerate(small.pipeline(seed=1), compile=False)


def test_what_is_not_a_bundle_is_never_replaced(other, small, tmp_path, monkeypatch):
    other.save_pretrained(tmp_path / "plain")
    (tmp_path / "app").mkdir()
    (tmp_path / "app/manifest.json").write_text('{"files": {}}')
    (tmp_path / "empty").mkdir()
    before = files.listing(tmp_path)
    monkeypatch.chdir(tmp_path / "empty")
    for name, message in {
        "plain": "not a bundle",
        "app": "not a bundle",
        "app/manifest.json": "is a file",
        "app/manifest.json/inside": "cannot be written",
        "empty": "current folder",
    }.items():
        with pytest.raises(hotplate.HotplateError, match=message):
            hotplate.save(other, tmp_path / name)
    with pytest.raises(hotplate.HotplateError, match="not been accelerated"):
        hotplate.save(small.pipeline(), tmp_path / "new")
    with pytest.raises(hotplate.OptionError, match="programs_only='false' is not understood"):
        hotplate.save(other, tmp_path / "new", programs_only="false")
    assert files.listing(tmp_path) == before
    for source, message in {"plain": "not a bundle", "nothing": "does not exist"}.items():
        with pytest.raises(hotplate.BundleError, match=message):
            hotplate.load(tmp_path / source)


def test_paths_as_people_type_them_and_files_of_their_own(other, small, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = hotplate.save(other, " ~/my models/first/\r")
    (folder / "README.md").write_text("mine")
    (tmp_path / "link").symlink_to(folder)
    hotplate.save(other, "~/link")
    assert (tmp_path / "link").is_symlink() and (folder / "README.md").read_text() == "mine"
    assert torch.equal(small.draw(hotplate.load("~/link/")), small.draw(other))
    assert list(folder.parent.iterdir()) == [folder]


def test_paths_that_cannot_be_reached_are_named(bundle, other, tmp_path, monkeypatch):
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    for path in ("~no-such-user/bundle", str(tmp_path / ("x" * 300)), str(tmp_path / "loop")):
        for use in (
            hotplate.load,
            lambda path: hotplate.save(other, path),
            lambda path: loading.load_pipeline(path, dtype=torch.float32),
        ):
            with pytest.raises(hotplate.HotplateError, match=re.escape(path)):
                use(path)
    (config := bundle[0] / "unet/config.json").unlink()
    config.symlink_to(config)
    with pytest.raises(hotplate.BundleError, match=r"config\.json cannot be read"):
        hotplate.load(bundle[0])

    def refuse(*_):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    monkeypatch.setattr(atomic, "_swap", refuse)
    with pytest.raises(hotplate.BundleError, match="its parent writable"):
        hotplate.save(other, tmp_path / "new")


def test_a_full_disk_leaves_the_old_bundle(bundle, other, monkeypatch):
    def fill(path, groups):
        path.write_bytes(b"part")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = files.listing(bundle[0].parent)
    monkeypatch.setattr(weight_file, "write", fill)
    with pytest.raises(hotplate.BundleError, match="No space left"):
        hotplate.save(other, bundle[0])
    assert files.listing(bundle[0].parent) == before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_kill_at_any_point_leaves_one_bundle_whole(
    can_exchange, other, small, tmp_path, monkeypatch
):
    if not can_exchange:
        monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
    old, folder = hotplate.accelerate(small.pipeline(), compile=False), tmp_path / "bundle"
    images, outcomes = [small.draw(old), small.draw(other)], []
    steps = [(weight_file, "write"), (manifest, "write"), (atomic, "_swap")]
    for owner, step in steps + [(Path, "rename")] * (not can_exchange):
        hotplate.save(old, folder)
        assert list(tmp_path.iterdir()) == [folder]  # what the last kill left is gone
        if (child := os.fork()) == 0:
            real = getattr(owner, step)
            setattr(owner, step, lambda *a, f=real: (f(*a), os.kill(os.getpid(), signal.SIGKILL)))
            try:
                hotplate.save(other, folder)
            finally:
                os._exit(1)
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
        image = small.draw(hotplate.load(folder))
        outcomes.append([torch.equal(image, each) for each in images].index(True))
    assert outcomes == [0, 0, 1, 0][: len(outcomes)]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"in_channels": 4}, r"conv_in.weight has the shape \[32, 3, 3, 3\].* \[32, 4, 3, 3\]"),
        ({"layers_per_block": 2}, "no weight for unet.down_blocks.0.resnets.1"),
        ({"mid_block_type": None}, "unet.mid_block.*for a layer that the model lacks"),
    ],
)
def test_a_configuration_that_does_not_fit_the_weights_is_refused(config, message, bundle, reseal):
    reseal(bundle[0], "unet/config.json", lambda content: content.update(config))
    with pytest.raises(hotplate.BundleError, match=message):
        hotplate.load(bundle[0])


@pytest.mark.slow
def test_loads_in_many_threads_leave_torch_as_it_was(bundle, small):
    def patched():
        return torch.nn.Module.register_parameter, torch.nn.init.kaiming_uniform_

    before, interval = patched(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            pipes = list(pool.map(hotplate.load, [bundle[0]] * 16))
    finally:
        sys.setswitchinterval(interval)
    assert patched() == before
    assert torch.equal(small.draw(pipes[-1]), bundle[1])


def test_a_manifest_may_be_saved_again_on_windows_and_other_files_may_not(bundle, small):
    folder, image = bundle
    for name, encoding in ((manifest.NAME, "utf-8-sig"), ("unet/config.json", "utf-8")):
        assert torch.equal(small.draw(hotplate.load(folder)), image)
        (folder / name).write_text((folder / name).read_text(), encoding, newline="\r\n")
    with pytest.raises(hotplate.BundleError, match=r"config\.json is cut or altered.*line endings"):
        hotplate.load(folder)
