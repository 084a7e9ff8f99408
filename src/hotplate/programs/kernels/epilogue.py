"""A 16-bit matmul with its activation and gate, whose wide intermediate never reaches memory."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from hotplate.programs.kernels import activation
from hotplate.programs.kernels.activation import Activation
from hotplate.programs.kernels.operands import MatmulOutput, blocks, dense, launch

_BLOCK_ROWS = 128
# These generations have the 144 KiB of shared memory that three stages of deep tiles take.
_ROOMY_GENERATIONS = (9, 10)


class LinearWeights(NamedTuple):
    """The weight and bias of a linear layer."""

    weight: torch.Tensor
    bias: torch.Tensor | None


def project(
    x: torch.Tensor,
    kind: str,
    layer: LinearWeights,
    factor: LinearWeights | None,
    prefix: torch.Tensor | None,
) -> torch.Tensor:
    """Return `prefix`, and after it in each row `kind(layer(x)) * factor(x)`."""
    batch, tokens, _ = x.shape
    width, depth = map(int, layer.weight.shape)
    start = 0 if prefix is None else int(prefix.shape[2])
    out = x.new_empty((batch, tokens, start + width))
    if prefix is not None:
        activation.write(Activation("none", MatmulOutput(prefix)), out)
    block_columns = 128 if factor else 256  # the accumulators fill the registers either way
    launch(
        "epilogue.epilogue_kernel",
        blocks(batch * tokens, _BLOCK_ROWS) * blocks(width, block_columns),
        out,
        *map(dense, (x, *layer, *(factor or (None, None)))),
        batch * tokens,
        KIND=kind,
        DEPTH=depth,
        WIDTH=width,
        OUT_START=start,
        BLOCK_ROWS=_BLOCK_ROWS,
        BLOCK_COLUMNS=block_columns,
        BLOCK_DEPTH=block_depth(x.device),
        BAND=8,
        num_warps=8,
        num_stages=3,
    )
    return out


def block_depth(device: torch.device) -> int:
    is_cuda = device.type == "cuda"
    return (
        64 if is_cuda and torch.cuda.get_device_capability(device)[0] in _ROOMY_GENERATIONS else 32
    )


def reference(
    x: torch.Tensor,
    kind: str,
    layer: LinearWeights,
    factor: LinearWeights | None,
    prefix: torch.Tensor | None,
) -> torch.Tensor:
    def matmul(layer: LinearWeights) -> MatmulOutput:
        return MatmulOutput(F.linear(x.float(), layer.weight.float()), bias=layer.bias)

    factors = matmul(factor) if factor else None
    return activation.reference(Activation(kind, matmul(layer), factors, prefix), x.dtype)
