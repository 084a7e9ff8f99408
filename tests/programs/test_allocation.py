"""Large temporaries are laid out as torch's own would be."""

import pytest
import torch

from hotplate.programs import allocation
from hotplate.weights.layout import ALIGNMENT


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64])
@pytest.mark.parametrize("stride", [(35, 7, 1), (35, 1, 5), (64, 8, 1)])
def test_any_dtype_and_strides(monkeypatch, dtype, stride):
    monkeypatch.setattr(allocation, "_LARGE_BYTES", 1)
    tensor = allocation.empty_strided((3, 5, 7), stride, dtype)
    expected = torch.empty_strided((3, 5, 7), stride, dtype=dtype)
    assert (tensor.dtype, tensor.shape, tensor.stride()) == (dtype, expected.shape, stride)
    assert tensor.untyped_storage().nbytes() == expected.untyped_storage().nbytes()
    assert tensor.data_ptr() % ALIGNMENT == 0 == tensor.storage_offset()
