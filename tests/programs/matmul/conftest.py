import pytest
import torch

from hotplate.programs.convolution.direct import has_onednn
from hotplate.programs.matmul import speeds


@pytest.fixture(autouse=True)
def _on_x86():
    if not has_onednn(torch.float32):
        pytest.skip("needs oneDNN on x86")


@pytest.fixture
def measured(monkeypatch):
    """The speeds of a CPU with AVX2 alone, for a test to change."""
    found = {"bfloat16": 0.0, "float16": 0.0, "int8": 1.7, "strassen": 8 / 7}
    monkeypatch.setattr(speeds, "speed", found.__getitem__)
    return found
