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


@pytest.fixture
def workspace(monkeypatch):
    monkeypatch.setattr(allocation, "_LARGE_BYTES", 1)
    monkeypatch.setattr(allocation, "_IDLE_BYTES", 10_000)
    allocation._free.clear()


def test_memory_is_used_again_only_when_no_view_is_left(workspace):
    first = allocation.empty(1000).fill_(1)
    address, array = first.data_ptr(), first[10:].detach().numpy()
    del first
    second = allocation.empty(1000).fill_(2)
    assert second.data_ptr() != address and (array == 1).all()
    del array
    assert allocation.empty(900).data_ptr() == address


def test_little_is_kept_when_idle(workspace):
    others = sum(allocation._in_use.values())
    tensors = [allocation.empty(1000 + 2 * others) for _ in range(20)]
    tensors.clear()
    assert sum(map(len, allocation._free.values())) <= 10_000 + 2 * others
