"""torchao's int8 matmuls on a GPU.

Run eagerly, they catch cuBLAS's refusal of a shape and compute in another way. A trace records the
bare matmul, which would fail for a time embedding's few rows.
"""

import torch
from torch import fx

from hotplate.programs.failures import Uncompilable
from hotplate.programs.rewrites.patterns import aten, value, width
from hotplate.torch_private import HigherOrderOperator
from hotplate.weights.eight_bit import padded_int8_matmul

_WIDTH_ALIGNMENT = 8


def pad_integer_matmuls(graph: fx.Graph) -> None:
    for node in filter(_is_integer_matmul, graph.nodes):
        operands = node.args[2:]
        if any(width(operand) % _WIDTH_ALIGNMENT for operand in operands):
            raise Uncompilable("it has an int8 layer whose widths are not multiples of 8")
        node.target, node.args = padded_int8_matmul, operands


def _is_integer_matmul(node: fx.Node) -> bool:
    """`out_dtype(mm, int32, rows, columns)`."""
    return (
        isinstance(node.target, HigherOrderOperator)
        and node.target.name() == "out_dtype"
        and node.args[:2] == (aten.mm.default, torch.int32)
        and all(value(operand).dtype == torch.int8 for operand in node.args[2:])
    )
