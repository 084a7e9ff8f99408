"""What must hold for a program to be right. AOTInductor itself checks nothing."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hotplate.programs.expressions import NotArithmetic, parse
from hotplate.programs.failures import Uncompilable
from hotplate.programs.state import State
from hotplate.torch_private import Sizes, as_python


@dataclass(frozen=True)
class Guards:
    """The conditions under which a program, or a failure, holds for a call."""

    reads: dict[str, str]  # the attributes that tracing read, and their values then
    sizes: list[str]  # conditions on n[i], the i-th size of the tensor arguments

    @staticmethod
    def exactly(sizes: Sequence[int], reads: dict[str, str] | None = None) -> "Guards":
        """Return guards for just these sizes, as for a failure that may lie in them."""
        return Guards(reads or {}, [f"n == {list(sizes)}"])

    def with_sizes(self, more: Sequence[str]) -> "Guards":
        """Return these guards with further conditions on sizes."""
        return Guards(self.reads, list(dict.fromkeys([*self.sizes, *more])))

    def accept(self, state: State, sizes: Sequence[int]) -> bool:
        return self.accept_sizes(sizes) and state.agrees_with(self.reads)

    def accept_sizes(self, sizes: Sequence[int]) -> bool:
        try:
            return all(evaluated(self.sizes, sizes))
        except (ArithmeticError, IndexError, TypeError, ValueError):  # so it promises nothing
            return False


def evaluated(texts: Sequence[str], sizes: Sequence[int]) -> Iterator[Any]:
    """Evaluate expressions that `written` gave, for a call with `sizes`."""
    return (parse(text)(sizes) for text in texts)


def size_guards(sizes: Sizes, more: Sequence[Any] = ()) -> list[str]:
    """Return what tracing or compiling has assumed about `sizes`, and `more`, as guards."""
    return list(dict.fromkeys(written(sizes, [*sizes.assumptions(), *more])))


def written(sizes: Sizes, expressions: Sequence[Any]) -> list[str]:
    """Write expressions in `sizes`, whose symbols are named n[i], as Python."""
    names = {str(symbol): name for symbol, name in sizes.symbols.items()}
    texts = []
    for expression in expressions:
        if getattr(expression, "free_symbols", set()) - sizes.symbols.keys():
            raise Uncompilable("its sizes depend on its data")
        texts.append(re.sub(r"\bs\d+\b", lambda found: names[found[0]], as_python(expression)))
        try:
            parse(texts[-1])
        except NotArithmetic as error:
            raise Uncompilable(f"a condition on its sizes cannot be checked: {error}") from error
    return texts
