"""Inductor settings and a graph pass that keep needless kernels out of GPU programs.

None changes a value. `tests/programs/test_cuda_code.py` shows what each one removes.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from hotplate.torch_private.tracing import size_expression

aten = torch.ops.aten
_MATMULS = (aten.mm, aten.addmm, aten._scaled_mm, aten._int_mm)


def gpu_options(inputs: Sequence[torch.Tensor]) -> dict[str, Any]:
    """Inductor's options for a program with these inputs, of which weights have fixed sizes."""
    filters = [x for x in inputs if x.ndim == 4 and all(isinstance(n, int) for n in x.shape)]
    is_channels_last = [x.is_contiguous(memory_format=torch.channels_last) for x in filters]
    return {
        # With dynamic sizes Inductor writes a convolution's input channels first, and then
        # transposes it. Filters in another layout would be transposed on each call instead.
        "force_layout_optimization": bool(filters) and all(is_channels_last),
        "post_grad_custom_post_pass": _prepare_matmuls,
    }


def _prepare_matmuls(graph: fx.Graph) -> None:
    _store_joined_rows(graph)
    _share_unit_scales(graph)


def _store_joined_rows(graph: fx.Graph) -> None:
    """Write (batch, text + image, width) to memory before it is flattened for a matmul.

    Inductor cannot prove that flattening a sum of sizes is a view of a tensor that it has yet to
    write, so it writes the tensor and then a copy of it.
    """
    for matmul in _calls(graph, *_MATMULS):
        for operand in matmul.all_input_nodes:
            view, source = None, operand
            while _is_call(source, aten.reshape):
                view, source = source, source.all_input_nodes[0]
            if view is not None and source.target is not _stored and _has_joined_rows(source):
                view.replace_input_with(source, _insert_stored(source, before=view))


def _has_joined_rows(node: fx.Node) -> bool:
    value = node.meta["val"]
    shape, strides = (list(map(size_expression, each)) for each in (value.shape, value.stride()))
    return strides[-1:] == [1] and any(getattr(size, "is_Add", False) for size in shape)


def _share_unit_scales(graph: fx.Graph) -> None:
    """Make the scale 1 of fp8 matmuls once for the program, and not before each of them."""
    shared = None
    for node in list(_calls(graph, aten.full)):
        is_scale = all(_is_call(user, aten._scaled_mm) for user in node.users)
        if is_scale and node.args == ([], 1) and node.meta["val"].dtype == torch.float32:
            shared = shared or _insert_stored(node, before=node.next)
            for user in list(node.users):
                if user is not shared:
                    user.replace_input_with(node, shared)
            if not node.users:
                graph.erase_node(node)


def _stored(tensor: Any) -> Any:
    """Given Inductor's own description of a tensor, have it written to memory, contiguous."""
    from torch._inductor.ir import ExternKernel

    tensor.realize()  # or each reader would get a copy of its own
    return ExternKernel.require_contiguous(tensor)


# Inductor calls a function with this mark as it stands, where others name an operation to lower.
vars(_stored)["_inductor_lowering_function"] = True


def _insert_stored(node: fx.Node, before: fx.Node) -> fx.Node:
    with node.graph.inserting_before(before):
        stored = node.graph.call_function(_stored, (node,))
    stored.meta["val"] = node.meta["val"]
    return stored


def _is_call(node: fx.Node, *operations: Any) -> bool:
    return getattr(node.target, "overloadpacket", None) in operations


def _calls(graph: fx.Graph, *operations: Any) -> Iterator[fx.Node]:
    return (node for node in graph.nodes if _is_call(node, *operations))
