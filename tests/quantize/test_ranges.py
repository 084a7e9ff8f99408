"""Calibrated ranges reach fp8 weights as data, and files without them still serve."""

import json
from pathlib import Path

import pytest
import torch
from helpers import Stack, rows

import hotplate
from hotplate.quantize import formats
from hotplate.quantize.calibration import store
from hotplate.weights import binding


def test_ranges_are_measured_stored_and_optional(monkeypatch, tmp_path):
    monkeypatch.setattr(formats, "has_fast_matmul", lambda format, device: True)

    def run():
        model, seen = Stack(depth=1), []

        def note(layer, args):
            with binding.capturing():  # or a hook gets the float weight
                seen.append(layer.up.weight.typical.item())

        model.layers[0].register_forward_pre_hook(note)
        wanted = hotplate.Quantize("fp8", quality_level=0, cache_dir=tmp_path)
        output = hotplate.accelerate(model, quantize=wanted, compile=False)(rows())
        (calibration,) = hotplate.report(model).calibration.values()
        return output, seen[-1], calibration

    expected, typical, calibration = run()
    assert typical == pytest.approx(Stack(depth=1).first(rows()).abs().amax(-1).median().item())
    assert run()[1] == typical

    file = Path(calibration.file)
    content = {
        k: v for k, v in json.loads(file.read_text()).items() if k not in ("ranges", "checksum")
    }
    file.write_text(json.dumps({"checksum": store._checksum(file, content), **content}))
    output, typical, calibration = run()
    assert (typical, calibration.seconds) == (0, None) and torch.equal(output, expected)
