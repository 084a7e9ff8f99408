"""What a quantized bundle cannot do is refused before any part of it has been done."""

import copy
from pathlib import Path

import diffusers
import numpy as np
import pytest
import tiny
import torch

import hotplate
from hotplate.quantize.stored import StoredWeight

SMALL = {"height": 32, "width": 32, "steps": 1}
PARTS = ["text_encoder", "transformer"]


@pytest.fixture
def pipe(tmp_path_factory):
    """FLUX in bf16 with a fused LoRA. Its first adapted layer is not quantized."""
    folder, pipe = tmp_path_factory.mktemp("refusals"), tiny.pipeline("flux")
    lora = tiny.write_lora(pipe, folder / "lora.safetensors", text_encoder=True)
    pipe.to(torch.bfloat16).load_lora_weights(lora)
    pipe.fuse_lora()
    settings = hotplate.Quantize("int8", quality_level=0, prompts=["a fox"])
    hotplate.accelerate(pipe, quantize=settings, compile=False)
    tiny.generate(pipe, **SMALL)
    pipe = hotplate.load(hotplate.save(pipe, folder / "bundle"))
    pipe.set_progress_bar_config(disable=True)
    layer = next(m for m in pipe.transformer.modules() if hasattr(m, "base_layer")).base_layer
    layer.weight = torch.nn.Parameter(torch.ones(layer.weight.shape, dtype=torch.bfloat16) / 64)
    return pipe


def state_of(pipe):
    state = {}
    for name, model in pipe.components.items():
        for path, module in model.named_modules() if isinstance(model, torch.nn.Module) else ():
            weights = [w for w in module.parameters(False) if not isinstance(w, StoredWeight)]
            settings = [repr(vars(module).get(key)) for key in ("scaling", "merged_adapters")]
            is_hooked = "_diffusers_hook" in vars(module)
            state[name, path] = [(w.dtype, w.tolist()) for w in weights], settings, is_hooked
    return state


def test_a_plain_pipeline_of_the_same_models_casts_none_of_them():
    pipe = hotplate.load(Path(__file__).with_name("version_1"), compile=False)
    with pytest.raises(hotplate.BundleError, match=r"casting.*dtype=torch\.float32"):
        diffusers.StableDiffusionImg2ImgPipeline.from_pipe(pipe, dtype=torch.bfloat16)
    assert {pipe.text_encoder.dtype, pipe.unet.dtype, pipe.vae.dtype} == {torch.float32}


@pytest.mark.slow
def test_a_refusal_leaves_everything_as_it_was(pipe, tmp_path):
    pipe.text_encoder = hotplate.accelerate(copy.deepcopy(pipe.text_encoder), compile=False)
    other = diffusers.FluxImg2ImgPipeline.from_pipe(pipe, dtype=torch.bfloat16)
    block = pipe.transformer.transformer_blocks[0]
    image, before = tiny.generate(pipe, **SMALL), state_of(pipe)
    zeros = {name: torch.zeros(weight.shape) for name, weight in block.named_parameters()}
    for what, refused in [
        ("casting.*dtype=torch.bfloat16", lambda: diffusers.FluxImg2ImgPipeline.from_pipe(pipe)),
        ("casting", lambda: other.to(torch.float16)),
        ("casting", block.float),
        ("load_state_dict", lambda: block.load_state_dict(zeros)),
        ("fusing", lambda: other.fuse_lora(PARTS)),
        ("fusing", lambda: pipe.transformer.fuse_lora(lora_scale=0.5)),
        ("unfusing", lambda: pipe.unfuse_lora(PARTS)),
        ("unfusing", lambda: other.unfuse_lora(PARTS)),
        ("unfusing", pipe.transformer.unfuse_lora),
        ("replacing", lambda: pipe.transformer.to_empty(device="cpu")),
        ("share_memory", pipe.transformer.share_memory),
        ("layerwise", pipe.transformer.enable_layerwise_casting),
        ("save_pretrained", lambda: other.save_pretrained(tmp_path / "plain")),
    ]:
        with pytest.raises(hotplate.BundleError, match=what):
            refused()
        assert state_of(pipe) == before, what
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    np.testing.assert_array_equal(tiny.generate(pipe, **SMALL), image)

    other.unfuse_lora(["text_encoder"])  # what needs no quantized weight still works
    pipe.vae.to(torch.float32)
    assert state_of(pipe) != before
