"""`version_1` was written by hotplate 0.1.0. Every release must open it, so never write it anew."""

from pathlib import Path

import numpy as np
import tiny
from helpers import distance

import hotplate
from hotplate.quantize import formats

FOLDER = Path(__file__).with_name("version_1")


def test_a_bundle_of_version_1_gives_its_image(monkeypatch):
    monkeypatch.setattr(formats, "has_products", lambda *_: False)  # the same on every processor
    pipe, expected = hotplate.load(FOLDER), np.load(FOLDER.with_suffix(".npy"))
    assert distance(tiny.generate(pipe, height=16, width=16), expected) < 1e-5
    assert pipe.get_active_adapters() == ["style"] and pipe.vae.use_slicing
    assert set(hotplate.report(pipe).quantized.values()) == {"int8"}
    pipe.unload_lora_weights()
    assert distance(tiny.generate(pipe, height=16, width=16), expected) > 1e-3
