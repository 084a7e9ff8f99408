"""oneDNN's int8 matmul, and what it knows of 16-bit arithmetic."""

import torch


def pack_int8(weight: torch.Tensor, rows: int) -> torch.Tensor:
    return torch.ops.onednn.qlinear_prepack(weight, [rows, weight.shape[1]])


def packed_int8_matmul(codes: torch.Tensor, packed: torch.Tensor) -> torch.Tensor:
    """Multiply uint8 rows by a result of `pack_int8`. Return the sums in float32."""
    scale = torch.ones(packed.shape[1], dtype=torch.float32, device="cpu")
    zero = torch.zeros(packed.shape[1], dtype=torch.int64, device="cpu")
    return torch.ops.onednn.qlinear_pointwise(
        codes, 1.0, 0, packed, scale, zero, None, 1.0, 0, torch.float32, "none", [], ""
    )


def onednn_computes_in(dtype: torch.dtype) -> bool:
    """Whether oneDNN has kernels for this 16-bit float here. They may only emulate it."""
    mkldnn = torch.ops.mkldnn
    is_bf16 = dtype == torch.bfloat16
    return mkldnn._is_mkldnn_bf16_supported() if is_bf16 else mkldnn._is_mkldnn_fp16_supported()
