"""hotplate 0.1.0 wrote these bundles. Every release must open them, so never write them anew."""

from pathlib import Path

import numpy as np
import tiny
import torch
from helpers import distance
from safetensors.torch import load_file

import hotplate
from hotplate.quantize import formats

FOLDER = Path(__file__).with_name("version_1")
TRANSFORMER = FOLDER.with_name("version_1_transformer")


def test_a_bundle_of_version_1_gives_its_image(monkeypatch):
    monkeypatch.setattr(formats, "has_fast_matmul", lambda *_: False)  # the same on every processor
    pipe, expected = hotplate.load(FOLDER), np.load(FOLDER.with_suffix(".npy"))
    assert distance(tiny.generate(pipe, height=16, width=16), expected) < 1e-5
    assert pipe.get_active_adapters() == ["style"] and pipe.vae.use_slicing
    assert set(hotplate.report(pipe).quantized.values()) == {"int8"}
    pipe.unload_lora_weights()
    assert distance(tiny.generate(pipe, height=16, width=16), expected) > 1e-3


@torch.no_grad()
def test_a_lone_transformer_of_version_1_has_its_torchao_weights_and_loras():
    from torchao.quantization import Int8Tensor

    # The outputs are plain diffusers', from before the model was accelerated.
    inputs = load_file(TRANSFORMER.with_suffix(".safetensors"))
    expected = {name: inputs.pop(f"with_{name}") for name in ("style", "detail", "none")}
    model = hotplate.load(TRANSFORMER)
    assert sum(isinstance(weight, Int8Tensor) for weight in model.parameters()) == 3
    assert (model.peft_config["style"].lora_alpha, model.peft_config["detail"].r) == (3, 3)
    torch.testing.assert_close(model(**inputs).sample, expected["style"])
    model.set_adapters(["detail"])  # a DoRA, which was saved switched off
    torch.testing.assert_close(model(**inputs).sample, expected["detail"])
    model.unload_lora()
    torch.testing.assert_close(model(**inputs).sample, expected["none"])
