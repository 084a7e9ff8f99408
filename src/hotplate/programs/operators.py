"""Our own operators, `torch.ops.hotplate.*`: Python functions that a traced graph holds whole."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from hotplate.programs.shared_kernel import SharedKernel
from hotplate.torch_private import OpOverload, bound_arguments

# Given a node's arguments by name, it returns every kernel that the call may use, at any size.
KernelsFor = Callable[[dict[str, Any]], Iterable[SharedKernel]]


class _Operator(NamedTuple):
    implementation: Callable[..., Any]
    kernels: KernelsFor


_library = torch.library.Library("hotplate", "FRAGMENT")
_operators: dict[Any, _Operator] = {}


def define(
    schema: str,
    implementation: Callable[..., Any],
    fake: Callable[..., Any],
    kernels: KernelsFor = lambda given: (),
) -> OpOverload:
    """Register an operator for the CPU, in the module that has its `implementation`.

    It must neither write into an input nor return an alias of one. Its inputs have the strides
    with which they were traced, and `fake` has to give those of its results.
    """
    name = schema.partition("(")[0]
    # `torch.library.custom_op` would add its checks of autograd and aliasing to every call.
    _library.define(schema, tags=[torch.Tag.needs_exact_strides])
    for key in ("CPU", "MkldnnCPU"):  # the latter is chosen when a weight is prepacked
        _library.impl(name, implementation, key)
    torch.library.register_fake(f"hotplate::{name}", fake, lib=_library)
    operator: OpOverload = getattr(torch.ops.hotplate, name).default
    _operators[operator] = _Operator(implementation, kernels)
    return operator


def implementation_of(operator: Any) -> Callable[..., Any] | None:
    """Return the function behind one of our operators, or None for any other."""
    return _operators[operator].implementation if operator in _operators else None


def kernels_in(graph: fx.Graph) -> tuple[str, ...]:
    """Name the shared kernels that `graph` needs."""
    needs = (operator.kernels(bound_arguments(node)) for node, operator in _uses(graph))
    return tuple(sorted({kernel.name for kernels in needs for kernel in kernels}))


def modules_for(graph: fx.Graph) -> tuple[str, ...]:
    """Name the modules that a worker has to import to know the operators in `graph`."""
    return tuple(sorted({operator.implementation.__module__ for _, operator in _uses(graph)}))


def _uses(graph: fx.Graph) -> Iterator[tuple[fx.Node, _Operator]]:
    return ((node, _operators[node.target]) for node in graph.nodes if node.target in _operators)
