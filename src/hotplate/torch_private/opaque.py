"""oneDNN's opaque tensors, whose bytes torch shows through no storage."""

import ctypes
import functools
import sys
from typing import Any

import torch

_BYTES = "_hotplate_bytes"


def bytes_of(opaque: torch.Tensor) -> torch.Tensor:
    """Return a view of the bytes of `opaque`, which is valid only while that lives."""
    address, nbytes = torch.ops.mkldnn.data_ptr(opaque), torch.ops.mkldnn._nbytes(opaque)
    return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8)


def layout_of(opaque: torch.Tensor) -> bytes:
    """Return oneDNN's description of how the elements of `opaque` lie in its bytes."""
    return bytes(torch.ops.mkldnn._get_mkldnn_serialized_md(opaque).numpy())


def on_bytes(data: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Return an opaque tensor with the layout of `like`, whose memory is `data`.

    Only torch's stable C interface can make one. AOTInductor loads its constants that way.
    """
    shim, layout, handle = _shim(), layout_of(like), ctypes.c_void_p()
    sizes = ctypes.c_int64 * like.ndim
    error = shim.aoti_torch_create_tensor_from_blob_v2(
        ctypes.c_void_p(data.data_ptr()),
        ctypes.c_int64(like.ndim),
        sizes(*like.shape),
        sizes(),  # strides, which it has none of
        ctypes.c_int64(0),
        getattr(shim, f"aoti_torch_dtype_{str(like.dtype).removeprefix('torch.')}")(),
        shim.aoti_torch_device_type_cpu(),
        -1,
        ctypes.byref(handle),
        shim.aoti_torch_layout__mkldnn(),
        layout,
        ctypes.c_int64(len(layout)),
    )
    if error:
        raise RuntimeError("oneDNN cannot take a weight in memory of ours")
    # Despite its name, the function for a single handle never frees it, and `data` would stay too.
    steal = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs
    (tensor,) = steal([_capsule()(handle, None, None)])
    vars(tensor)[_BYTES] = data  # it does not own them
    return tensor


@functools.cache
def _shim() -> Any:
    # Elsewhere than on Windows, a library's handle also finds the names of those that it needs.
    return ctypes.PyDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)


@functools.cache
def _capsule() -> Any:
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    return prototype(("PyCapsule_New", ctypes.pythonapi))
