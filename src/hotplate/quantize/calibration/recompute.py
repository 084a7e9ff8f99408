"""Activation checkpointing that also releases a block's weights until the backward pass."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hotplate.torch_private import tree_flatten, tree_unflatten

Holding = Callable[[], contextlib.AbstractContextManager[None]]


def checkpointed(
    anchor: torch.Tensor, run: Callable[..., Any], holding: Holding, args: Any, kwargs: Any
) -> Any:
    """Run a block and keep only its inputs. The backward pass holds it and runs it again.

    `anchor` requires a gradient, so the block takes part even if none of its inputs does.
    """
    leaves, spec = tree_flatten((args, kwargs))
    shape: list[Any] = []

    def block(*tensors: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = tree_unflatten(_with_tensors(leaves, tensors), spec)
        results, result_spec = tree_flatten(run(*args, **kwargs))
        shape[:] = _without_tensors(results), result_spec
        return [result for result in results if isinstance(result, torch.Tensor)]

    inputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    leaves = _without_tensors(leaves)
    outputs = _Recomputed.apply(block, holding, anchor, *inputs)
    return tree_unflatten(_with_tensors(shape[0], outputs), shape[1])


def _without_tensors(leaves: Sequence[Any]) -> list[Any]:
    return [torch.Tensor if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]


def _with_tensors(leaves: Sequence[Any], tensors: Sequence[torch.Tensor]) -> list[Any]:
    remaining = iter(tensors)
    return [next(remaining) if leaf is torch.Tensor else leaf for leaf in leaves]


class _Recomputed(torch.autograd.Function):
    """Runs a block without a graph, and again with one in the backward pass."""

    @staticmethod
    def forward(ctx: Any, block: Any, holding: Holding, anchor: Any, *inputs: Any) -> Any:
        ctx.block, ctx.holding, ctx.anchor = block, holding, anchor
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        with holding():
            # Autograd refuses later writes to an output that is a view or an input.
            return tuple(output.clone() for output in block(*inputs))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        wanted = ctx.needs_input_grad[3:]
        inputs = [
            t.detach().requires_grad_(w) for t, w in zip(ctx.saved_tensors, wanted, strict=True)
        ]
        with ctx.holding(), torch.enable_grad():
            outputs = zip(ctx.block(*inputs), gradients, strict=True)
            pairs = [(o, g) for o, g in outputs if g is not None and o.requires_grad]
            sources = [ctx.anchor, *(tensor for tensor in inputs if tensor.requires_grad)]
            found = iter(
                torch.autograd.grad(
                    [o for o, _ in pairs], sources, [g for _, g in pairs], allow_unused=True
                )
            )
        return None, None, next(found), *(next(found) if w else None for w in wanted)
