"""`hotplate build`, and the other commands with a bundle."""

import diffusers
import numpy as np
import pytest
import tiny
import torch
from helpers import assert_same_image
from PIL import Image

import hotplate
from hotplate.bundle import files
from hotplate.cli import main

SIZE = ("--height", 32, "--width", 32)


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        return main(list(map(str, arguments))), "".join(capsys.readouterr())

    return run


@pytest.mark.slow
def test_after_build_nothing_is_left_to_build(command, tmp_path, new_machine):
    plain, folder = tiny.pipeline("flux"), tmp_path / "bundle"
    plain.save_pretrained(tmp_path / "model")
    how = ("--quantize", "int8", "--quality-level", 0, "--calibration-prompts", "a fox")
    status, said = command("build", "--model", tmp_path / "model", "--output", folder, *SIZE, *how)
    assert status == 0 and f"wrote {folder}" in said, said

    cache = new_machine()
    pipe = hotplate.load(folder)
    assert not pipe.get_list_adapters()
    tiny.generate(pipe, ["a", "b c", "d e f"], height=48, width=80, steps=1)
    editor = diffusers.AutoPipelineForImage2Image.from_pipe(pipe)
    tiny.generate(editor, image=torch.rand(1, 3, 64, 64), strength=0.5, steps=2)
    pipe.load_lora_weights(tiny.write_lora(plain, tmp_path / "lora.safetensors", rank=3))
    tiny.generate(pipe, steps=1)
    report = hotplate.report(pipe)
    assert report.quantized and not report.eager_blocks
    assert [folder.name for folder in cache.iterdir()] == ["checks"]


@pytest.mark.slow
def test_generate_keeps_the_options_of_a_bundle(command, small, tmp_path, new_machine):
    int4 = hotplate.Quantize("int4", quality_level=0)
    pipe = hotplate.accelerate(small.pipeline(), quantize=int4, compile=False)
    folder, file = hotplate.save(pipe, tmp_path / "bundle"), tmp_path / "a.png"
    new_machine()
    generate = ("generate", "--model", folder, "--seed", 0, "--steps", 2, "--output", file)
    status, said = command(*generate)
    assert status == 0 and "in int4" in said and "0 built" in said, said
    expected = (small.draw(pipe)[0].permute(1, 2, 0) * 255).round()
    np.testing.assert_array_equal(np.asarray(Image.open(file)), expected)
    for flags, message in {
        ("--quantize", "int8"): "float weights",
        ("--dtype", "bf16"): "drop --dtype",
        ("--variant", "fp16"): "drop --variant",
    }.items():
        status, said = command(*generate, *flags)
        assert status != 0 and message in said


@pytest.mark.slow
def test_the_loras_of_a_bundle_stay_on_beside_those_that_a_server_loads(command, tmp_path):
    from hotplate.serve.lora_cache import LoraCache
    from hotplate.serve.loras import LoraFolder

    plain = tiny.pipeline("flux")
    plain.save_pretrained(tmp_path / "model")
    for seed, name in enumerate(("own", "other")):
        file = tiny.write_lora(plain, tmp_path / f"{name}.safetensors", seed=seed)
        plain.load_lora_weights(file, adapter_name=name)
    how = ("--lora", f"{tmp_path}/own.safetensors:0.5", "--no-compile", *SIZE)
    assert command("build", "--model", tmp_path / "model", "--output", tmp_path / "b", *how)[0] == 0
    pipe = hotplate.load(tmp_path / "b")
    served, other = LoraCache(pipe, 2), LoraFolder(tmp_path).find("other")
    for asked, scales in ((((other, 0.8),), [0.5, 0.8]), ((), [0.5, 0])):
        served.activate(asked)
        plain.set_adapters(["own", "other"], scales)
        assert_same_image(plain, pipe, height=32, width=32)


def test_programs_alone_serve_another_checkpoint(command, small, tmp_path, new_machine):
    small.pipeline().save_pretrained(tmp_path / "model")
    build, folder = ("build", "--model", tmp_path / "model", "--output"), tmp_path / "programs"
    status, said = command(*build, tmp_path / "model")
    assert status == 1 and "is not a bundle" in said
    assert command(*build, folder, "--programs-only")[0] == 0
    before = files.listing(folder)
    assert {name.split("/")[0] for name in before} == {"manifest.json", "programs"}

    new_machine()
    pipe = hotplate.accelerate(small.pipeline(seed=1), cache_dir=folder)
    for batch in (1, 3):
        expected = small.draw(small.pipeline(seed=1), batch)
        torch.testing.assert_close(small.draw(pipe, batch), expected, rtol=0, atol=1e-3)
    assert hotplate.report(pipe).programs_built == 0 and files.listing(folder) == before
    with pytest.raises(hotplate.BundleError, match=r"only programs.*cache_dir"):
        hotplate.load(folder)
