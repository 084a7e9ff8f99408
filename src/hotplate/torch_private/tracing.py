"""Symbolic sizes, and recording operations as a graph."""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._ops import OpOverload
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._pytree import tree_map
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRangeError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_keeps_whole = contextvars.ContextVar("keeps_whole", default=False)


class Sizes(ShapeEnv):
    """Symbolic sizes that remember what was assumed about them."""

    def __init__(self) -> None:
        super().__init__(duck_shape=False)
        self.symbols: dict[Any, str] = {}
        self.model_branches: list[Any] = []

    def dynamic(self, name: str, example: int) -> Any:
        symbol = self.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
        self.symbols[symbol] = name
        return self.create_symintnode(symbol, hint=example)

    def evaluate_expr(self, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
        asker = _who_asks()
        with self.suppress_guards() if asker == "cpu convolution" else contextlib.nullcontext():
            try:
                result = super().evaluate_expr(orig_expr, *args, **kwargs)
            except ValueRangeError:
                # Inductor (2.13) asks whether one padded stride divides another, which sympy turns
                # into a negative power. It names the answer that is safe when none is known.
                if kwargs.get("fallback_value") is None:
                    raise
                return kwargs["fallback_value"]
        # torch takes every size to be 2 or more, and answers `size == 1` without a guard.
        if asker == "model":
            self.model_branches.append(orig_expr if result else ~orig_expr)
        return result

    def assumptions(self) -> list[Any]:
        found = [guard.expr for guard in self.guards] + self.model_branches
        found += [
            check.expr for checks in self.deferred_runtime_asserts.values() for check in checks
        ]
        for symbol in self.symbols:
            found.append(sympy.Eq(symbol, self.replace(symbol), evaluate=False))
        return [expr for expr in found if expr.free_symbols and len(set(expr.args)) != 1]


def _who_asks() -> str:
    frame: Any = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("torch"):
        name, frame = frame.f_code.co_name, frame.f_back
        if name == "__bool__" and not frame.f_globals.get("__name__", "").startswith("torch."):
            return "model"
        if frame.f_code.co_name == "conv" and frame.f_code.co_filename.endswith("fake_impls.py"):
            # oneDNN and the fallback kernel are chosen by size, and lay their outputs out alike.
            on_cpu = frame.f_locals["new_kwargs"]["input"].device.type == "cpu"
            if on_cpu and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled:
                return "cpu convolution"
    return "torch"


def size_expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def as_python(expression: Any) -> str:
    return PythonPrinter().doprint(expression)


def trace_operations(
    function: Callable[..., Any], inputs: Sequence[Any], replacements: Any, keep_whole: bool = False
) -> torch.fx.GraphModule:
    """Record the ATen operations that `function` performs on fake `inputs`."""
    token = _keeps_whole.set(keep_whole)
    try:
        return make_fx(function, replacements, tracing_mode="symbolic")(*inputs)
    finally:
        _keeps_whole.reset(token)


def whole(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """A trace with `keep_whole` records a call of `function` as one node, for rewrites to find.

    It must be pure, and return a tensor or a tuple. Unlike a custom operator it stays plain Python
    everywhere else, so eager code, a fake run and the compiler all see the operations inside.
    """

    @functools.wraps(function)
    def recorded(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        mode: Any = proxy_tensor.get_proxy_mode() if _keeps_whole.get() else None
        if mode is None:
            return function(*args, **kwargs)
        given = tree_map(mode.tracer.unwrap_proxy, (args, kwargs))
        proxy = mode.tracer.create_proxy("call_function", recorded, *given)
        with proxy_tensor.disable_proxy_modes_tracing():
            result = function(*args, **kwargs)
        outputs = tuple(result) if isinstance(result, tuple) else result
        proxy_tensor.track_tensor_tree(outputs, proxy, constant=None, tracer=mode.tracer)
        return result

    return recorded


def writes_in_place(node: torch.fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def bound_arguments(node: torch.fx.Node) -> dict[str, Any]:
    """A node's arguments by their names in the operation's schema, defaults included."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = {argument.name: value for argument, value in zip(schema, node.args, strict=False)}
    return {argument.name: argument.default_value for argument in schema} | given | node.kwargs
