"""What must hold for a program to be right. AOTInductor itself checks nothing."""

import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

from hotplate.programs.arguments import Uncompilable
from hotplate.programs.state import State
from hotplate.torch_private import Sizes, as_python


@dataclass(frozen=True)
class Guards:
    reads: dict[str, str]  # the attributes that tracing read, and their values then
    sizes: list[str]  # Python conditions on n[i], the i-th size of the tensor arguments

    @staticmethod
    def exactly(sizes: Sequence[int], reads: dict[str, str] | None = None) -> "Guards":
        """For a failure that may lie in these sizes, and so says nothing about others."""
        return Guards(reads or {}, [f"n == {list(sizes)}"])

    def accept(self, state: State, sizes: Sequence[int]) -> bool:
        return self.accept_sizes(sizes) and state.agrees_with(self.reads)

    def accept_sizes(self, sizes: Sequence[int]) -> bool:
        try:
            return all(evaluated(self.sizes, sizes))
        except ZeroDivisionError:
            return False


def evaluated(texts: Sequence[str], sizes: Sequence[int]) -> Iterator[Any]:
    names = {"__builtins__": {}, "math": math, "torch": torch, "n": sizes}
    names |= {function.__name__: function for function in (abs, max, min, round, int, float)}
    return (eval(_compiled(text), names) for text in texts)


@functools.lru_cache(maxsize=4096)
def _compiled(text: str) -> CodeType:
    return compile(text, "<guard>", "eval")


def size_guards(sizes: Sizes, more: Sequence[Any] = ()) -> list[str]:
    """What was assumed about `sizes`."""
    return list(dict.fromkeys(written(sizes, [*sizes.assumptions(), *more])))


def written(sizes: Sizes, expressions: Sequence[Any]) -> list[str]:
    """Write expressions in `sizes`, whose symbols are named n[i], as Python."""
    names = {str(symbol): name for symbol, name in sizes.symbols.items()}
    texts = []
    for expression in expressions:
        if getattr(expression, "free_symbols", set()) - sizes.symbols.keys():
            raise Uncompilable("its sizes depend on its data")
        texts.append(re.sub(r"\bs\d+\b", lambda found: names[found[0]], as_python(expression)))
    return texts
