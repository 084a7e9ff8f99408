"""Finding the attributes that a class sets in each call, such as a scheduler's timesteps.

They are not settings, and may hold the latents of the last image, so a bundle leaves them out.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

_CALLS = ["__call__", "forward", "encode", "decode"]
_CALLS += ["set_timesteps", "set_begin_index", "scale_model_input", "step"]
_LIBRARIES = ("diffusers.", "transformers.")


@functools.cache
def call_state(cls: type) -> frozenset[str]:
    """Return what the source of `cls` assigns in its calls, and in the methods that those use."""
    names: set[str] = set()
    seen, waiting = set(_CALLS), list(_CALLS)
    while waiting:
        for node in _nodes(cls, waiting.pop()):
            if (name := _own(node)) and name not in seen:
                seen.add(name)
                waiting.append(name)
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                # `self.table = self.table.to(device)` keeps what the user has put there.
                read = set(map(_own, ast.walk(node.value)))
                names |= {name for target in targets for name in _assigned(target)} - read
    return frozenset(names)


def _nodes(cls: type, method: str) -> Iterator[ast.AST]:
    """Yield the syntax nodes of each library definition of `method`."""
    for base in cls.__mro__:
        function: Any = vars(base).get(method)
        if base.__module__.startswith(_LIBRARIES) and inspect.isfunction(function):
            try:
                yield from ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
            except (OSError, SyntaxError):  # so its attributes are kept or refused
                continue


def _own(node: ast.AST) -> str | None:
    """Return `name` if the node is `self.name`."""
    match node:
        case ast.Attribute(ast.Name("self"), name):
            return name
    return None


def _assigned(target: ast.expr) -> Iterator[str]:
    if isinstance(target, ast.Tuple):
        for each in target.elts:
            yield from _assigned(each)
    elif name := _own(target.value if isinstance(target, ast.Subscript) else target):
        yield name
