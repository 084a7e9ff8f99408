"""Whose programs run, and what happens where they do not fit."""

import shutil
import tempfile

import diffusers
import huggingface_hub
import pytest
import torch
import transformers
from helpers import Stack, output_of, python, rows

import hotplate
from hotplate.bundle import files, manifest
from hotplate.programs import program_cache
from hotplate.programs.disk_cache import DiskCache
from hotplate.runtime.calls import finding_all_programs


def test_a_bundle_holds_its_own_programs_and_no_others(small, tmp_path):
    options = {"cache_dir": tmp_path / "cache"}
    hotplate.accelerate(Stack(), **options)(rows())
    first, second = (hotplate.accelerate(small.pipeline(seed), **options) for seed in range(2))
    small.draw(first), small.draw(second)
    held = DiskCache(hotplate.save(second, tmp_path / "bundle")).usage()[0]
    assert held == hotplate.report(first).programs_built < DiskCache(tmp_path / "cache").usage()[0]


def test_a_warm_cache_can_give_the_programs_for_other_paddings(tmp_path, new_machine):
    def programs_saved(name):
        program_cache.program_cache_for.cache_clear()  # as in a new process
        sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 8}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.Qwen2Config(num_hidden_layers=1, **sizes, **heads)
        model = hotplate.accelerate(transformers.Qwen2Model(config).eval().requires_grad_(False))
        ids = torch.ones(2, 4, dtype=torch.long)
        model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
        return DiskCache(hotplate.save(model, tmp_path / name, programs_only=True)).usage()[0]

    new_machine()
    cold, warm = programs_saved("cold"), programs_saved("warm")
    with finding_all_programs():
        assert warm < cold == programs_saved("all")


@pytest.mark.slow
@pytest.mark.parametrize("has_temporary_folder", [True, False])
def test_missing_programs_go_to_the_cache(
    has_temporary_folder, bundle, small, new_machine, monkeypatch, tmp_path
):
    folder, image = bundle
    before, cache = files.listing(folder), new_machine()
    if not has_temporary_folder:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    pipe = hotplate.load(folder)
    assert torch.equal(small.draw(pipe), image) and DiskCache(cache).usage() == (0, 0)
    assert any(each.name != "checks" for each in cache.iterdir()) != has_temporary_folder
    with torch.autocast("cpu"):
        small.draw(pipe)
    assert hotplate.report(pipe).programs_built == DiskCache(cache).usage()[0] > 0
    assert files.listing(folder) == before


def test_on_another_target_programs_are_rebuilt_or_run_eagerly(
    bundle, small, new_machine, monkeypatch
):
    folder, image = bundle
    monkeypatch.setattr(program_cache, "target", lambda device: "another")
    pipe = hotplate.load(folder)
    torch.testing.assert_close(small.draw(pipe), image)
    assert hotplate.report(pipe).programs_loaded == 0 < hotplate.report(pipe).programs_built

    def no_compiler(*_):
        raise hotplate.ToolchainError("there is no compiler")

    new_machine()
    for name in ("CompilePool", "build_environment"):
        monkeypatch.setattr(program_cache, name, no_compiler)
    with pytest.warns(hotplate.HotplateWarning, match="runs eagerly: there is no compiler"):
        eager = small.draw(hotplate.load(folder))
    torch.testing.assert_close(eager, image, rtol=0, atol=1e-3)


def test_programs_from_the_hub_run_only_when_trusted(bundle, small, tmp_path, monkeypatch):
    from hotplate.loading import load_pipeline

    folder, image = bundle
    repository, commit = tmp_path / "hub/models--someone--bundle", "a" * 40
    for index, name in enumerate([manifest.NAME, *manifest.read(folder)["files"]]):
        blob, link = repository / f"blobs/{index}", repository / "snapshots" / commit / name
        for path in (blob, link):
            path.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(shutil.copy(folder / name, blob))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(diffusers.pipelines.pipeline_utils, "HF_HUB_OFFLINE", True, raising=False)

    own = hotplate.load("someone/bundle")
    assert torch.equal(small.draw(own), image) and hotplate.report(own).programs_built == 0
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another user"))
    trusted = load_pipeline("someone/bundle", dtype=torch.float16, trust_programs=True)
    assert torch.equal(small.draw(trusted), image)
    assert hotplate.report(trusted).programs_built == 0
    with pytest.warns(hotplate.HotplateWarning, match="trust_programs=True"):
        pipe = hotplate.load("someone/bundle")
    assert torch.equal(small.draw(pipe), image)
    assert hotplate.report(pipe).programs_loaded == 0 < hotplate.report(pipe).programs_built
    again = hotplate.save(hotplate.load(folder, trust_programs=True), tmp_path / "again")
    assert DiskCache(again).usage()[0] > 0
    with pytest.raises(hotplate.BundleError, match="not downloaded"):
        hotplate.load("someone/other")


@pytest.mark.native
def test_a_new_process_needs_no_compiler(tmp_path):
    with torch.random.fork_rng(devices=[]):
        model = diffusers.T2IAdapter(3, [16], num_res_blocks=2, downscale_factor=2).eval()
    hotplate.accelerate(model.requires_grad_(False))
    torch.save((pixels := rows(2, 3, 8, 8), model(pixels)), tmp_path / "call.pt")
    assert hotplate.report(model).compiled_blocks == 2
    script = """
        import gc, sys, hotplate
        assert hotplate.load and "torch" not in sys.modules  # the disk need not wait for it
        import torch
        model, (pixels, expected) = hotplate.load(sys.argv[1]), torch.load(sys.argv[2])
        torch.testing.assert_close(model(pixels), expected, rtol=0, atol=0)
        assert gc.isenabled() and not gc.get_freeze_count()
        report = hotplate.report(model)
        compilers = {"torch._inductor.compile_fx", "torch._inductor.codecache"} & sys.modules.keys()
        print(report.programs_built, report.compiled_blocks, compilers)
    """
    folder = hotplate.save(model, tmp_path / "bundle")
    environment = {"PATH": "", "HOTPLATE_CACHE": str(tmp_path / "cache")}
    environment["PYTHONPATH"] = hotplate.__path__[0] + "/.."
    assert output_of(python(script, folder, tmp_path / "call.pt", **environment)) == "0 2 set()"
    assert [folder.name for folder in (tmp_path / "cache").iterdir()] == ["checks"]
