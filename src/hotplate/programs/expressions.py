"""Arithmetic on sizes, parsed from text and evaluated without `eval`.

Size guards come from files that somebody else may have written. The grammar is what torch's
printer emits, with `n[i]` for the i-th size. No expression can take long or use much memory.
"""

import ast
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

Expression = Callable[[Sequence[int]], Any]

_MAX_LENGTH = 20_000
_MAX_DEPTH = 100
_MAX_DIGITS = 300


def _power(base: Any, exponent: Any) -> Any:
    if base and abs(exponent * math.log10(abs(base))) > _MAX_DIGITS:
        raise OverflowError("a power is too large")
    return base**exponent


def _round(number: Any, digits: int | None = None) -> Any:
    if digits is not None and abs(digits) > _MAX_DIGITS:
        raise OverflowError("too many digits")
    return round(number, digits)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_ANGLES = [form.format(f) for f in ("sin", "cos", "tan") for form in ("{}", "a{}", "{}h")]
_MATH = ["floor", "ceil", "trunc", "sqrt", "log2", *_ANGLES]
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"math.{name}": getattr(math, name) for name in _MATH},
    "abs": abs,
    "max": max,
    "min": min,
    "int": int,
    "float": float,
    "round": _round,
    "torch.sym_float": float,
    "torch._sym_sqrt": math.sqrt,
}


class NotArithmetic(ValueError):
    """The text is outside the grammar."""


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Expression:
    """Return the function from the sizes to the value of `text`."""
    if not isinstance(text, str) or len(text) > _MAX_LENGTH:
        raise NotArithmetic("it is not a short text")
    try:
        return _build(ast.parse(text, mode="eval").body, 0)
    except (SyntaxError, ValueError, KeyError, RecursionError, MemoryError) as error:
        raise NotArithmetic(f"{text[:80]!r} is not arithmetic on sizes") from error


def _build(node: ast.expr, depth: int) -> Expression:
    if depth > _MAX_DEPTH:
        raise NotArithmetic("it is nested too deeply")
    inner = functools.partial(_build, depth=depth + 1)
    match node:
        case ast.Constant(int(number) | float(number)):
            return lambda _: number
        case ast.Attribute(ast.Name("math"), "inf" | "nan"):
            return inner(ast.Constant(float(node.attr)))
        case ast.Subscript(ast.Name("n"), ast.Constant(int(index))):
            return operator.itemgetter(index)
        case ast.Compare(ast.Name("n"), [ast.Eq()], [ast.List(items)]):
            wanted = list(map(inner, items))
            return lambda n: list(n) == [size(n) for size in wanted]
        case ast.Compare(ast.Constant(0), [ast.NotIn()], [ast.Name("n")]):
            return lambda n: 0 not in n
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            apply, first, second = _OPERATORS[type(op)], inner(left), inner(right)
            return lambda n: apply(first(n), second(n))
        case ast.UnaryOp(sign, operand):
            apply, first = _OPERATORS[type(sign)], inner(operand)
            return lambda n: apply(first(n))
        case ast.BoolOp(joint, values):
            join, parts = all if isinstance(joint, ast.And) else any, list(map(inner, values))
            return lambda n: join(part(n) for part in parts)
        case ast.IfExp(test, body, otherwise):
            condition, first, second = inner(test), inner(body), inner(otherwise)
            return lambda n: first(n) if condition(n) else second(n)
        case ast.Call(ast.Name() | ast.Attribute(ast.Name()) as name, arguments, []):
            apply, parts = _FUNCTIONS[ast.unparse(name)], list(map(inner, arguments))
            return lambda n: apply(*[part(n) for part in parts])
    raise NotArithmetic(f"it has a {type(node).__name__}")
