"""What Inductor writes for full-size blocks on an H100, which `paper_gpu.py` stands in for."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import rows

from hotplate.torch_private.gpu_passes import gpu_options
from hotplate.weights import eight_bit

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not importlib.util.find_spec("triton"), reason="needs Triton"
)

# For each case, the kernels that only move values and cannot be spared, by an operation in them.
# Text and image are joined for attention and split after it, and fp8 convolutions gather patches.
PATCHES = ["as_strided"] * 2
USUAL = {
    "flux single/bf16": [],
    "flux single/fp8": [],
    "flux double/bf16": ["cat", "split", "split"],
    "flux double/fp8": [],
    "resnet/bf16": [],
    "resnet/fp8": PATCHES,
}
FURTHER = {
    "qwen/bf16": ["cat", "slice", "slice"],
    "unet attention/bf16": [],
    "unet attention/fp8": [],
    "resnet with shortcut/bf16": [],
    "upsampler/bf16": [],
    "vae attention/bf16": [],
}


def generate(cases, folder):
    script = Path(__file__).parent.parent / "paper_gpu.py"
    environment = {"CUDA_VISIBLE_DEVICES": "", "TORCHINDUCTOR_CACHE_DIR": str(folder)}
    environment["SYMPY_CACHE_SIZE"] = "none"  # unbounded, since the same sizes recur
    done = subprocess.run(
        [sys.executable, script, *cases],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=1500,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def names(program, kind):
    return [launch["name"] for launch in program["launches"] if launch["kind"] == kind]


def assert_lean(programs, needed_copies):
    for case, needed in needed_copies.items():
        program = programs[case]
        copies = names(program, "copy")
        assert len(copies) == len(needed), (case, copies)
        assert all(word in name for word, name in zip(needed, copies, strict=True)), (case, copies)
        is_fp8 = case.endswith("fp8")
        assert (names(program, "library").count("_scaled_mm") > 1) == is_fp8, case
        assert len(names(program, "fill")) == is_fp8, case  # one scale for all of its matmuls
        assert names(program, "fused") and not names(program, "ours"), case
        assert all(program["accepts"]), case


def test_default_programs_have_no_needless_copy_and_take_any_size(tmp_path):
    assert_lean(generate(USUAL, tmp_path), USUAL)


@pytest.mark.slow
def test_so_have_those_of_other_blocks(tmp_path):
    assert_lean(generate(FURTHER, tmp_path), FURTHER)


@pytest.mark.slow
def test_inductor_left_to_itself_has_those_copies(tmp_path):
    """Or the tests above pass for nothing, and `gpu_passes.py` can go."""
    cases = ["flux single/bf16/bare", "resnet/bf16/bare", "resnet/fp8/bare"]
    single, resnet, fp8 = generate(cases, tmp_path).values()
    assert len(names(single, "copy")) == len(names(resnet, "copy")) == 2
    assert len(names(fp8, "fill")) == names(fp8, "library").count("_scaled_mm") == 3


@pytest.mark.slow
def test_the_smoke_tests_block_takes_any_size(tmp_path):
    (program,) = generate(["smoke test/bf16"], tmp_path).values()
    assert all(program["accepts"]) and "convolution" in names(program, "library")


class Joined(torch.nn.Module):
    """It has something for each of the passes."""

    def forward(self, text, image, filters, weight, codes):
        pixels = torch.conv2d(image.relu(), filters, padding=1)
        tokens = torch.cat([text, pixels.flatten(2).mT], 1).tanh()
        rounded = tokens.to(eight_bit.FLOAT8)
        sums = [eight_bit.multiply(rounded, each, torch.float32) for each in codes]
        return tokens @ weight, tokens + sums[0] * sums[1], pixels


@pytest.mark.slow
@pytest.mark.native
def test_the_passes_change_no_value(tmp_path):
    """They do not depend on the device, so a CPU can run what comes of them."""

    def inputs(batch, tokens, side):
        generator = torch.Generator().manual_seed(0)
        image, filters = (  # whole numbers, whose sums round alike in any order
            torch.randint(-1, 2, shape, generator=generator)
            .float()
            .contiguous(memory_format=torch.channels_last)
            for shape in [(batch, 32, side, 5), (32, 32, 3, 3)]
        )
        codes = [rows(32, 32, seed=seed).to(eight_bit.FLOAT8) for seed in range(2)]
        return rows(batch, tokens, 32), image, filters, rows(32, 32), codes

    open_size, example = torch.export.Dim.DYNAMIC, inputs(2, 7, 6)
    sizes = {0: open_size, 1: open_size}, {0: open_size, 2: open_size}, None, None, [None] * 2
    options = gpu_options([example[2]])
    assert options["force_layout_optimization"]
    package = torch._inductor.aoti_compile_and_package(
        torch.export.export(Joined(), example, dynamic_shapes=sizes),
        package_path=str(tmp_path / "joined.pt2"),
        inductor_configs=options | {"aot_inductor.precompile_headers": False},
    )
    program = torch._inductor.aoti_load_package(package)
    for given in (example, inputs(3, 11, 9)):
        torch.testing.assert_close(program(*given), Joined()(*given), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_our_kernels_lower_at_full_size(tmp_path):
    cases = ["flux single/bf16/max", "flux double/fp8/max", "resnet/bf16/max"]
    for case, program in generate(cases, tmp_path).items():
        assert names(program, "ours") and all(program["accepts"]), case
        assert len(names(program, "fill")) <= 1, case
