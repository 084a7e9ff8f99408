"""Scripts: CPU programs whose host code is straight-line Python, and whose loops are a library.

    script.txt    `def run(args):`, which calls operators and `loops.NAME`
    loops.so      Inductor's C++, if the script has any

AOTInductor's C++ wrapper takes longer to compile than all else in a program, and saves a CPU only
microseconds. A script can name nothing but operators, loops and arithmetic, and loading one runs
none of it.
"""

import ast
import contextlib
import ctypes
import functools
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from hotplate.programs import allocation, operators
from hotplate.torch_private import (
    PROGRAM_FILES,
    WRAPPER_FUNCTIONS,
    OpOverload,
    OpOverloadPacket,
    bare_operator,
    load_native,
    loading_folder,
    run_as_native,
)

LOOPS = "loops"
_SCRIPT, _LIBRARY = PROGRAM_FILES / "script.txt", PROGRAM_FILES / "loops.so"

_Run = Callable[[list[torch.Tensor]], list[torch.Tensor]]

_SYNTAX = (
    *(ast.Assign, ast.Delete, ast.Expr, ast.Return, ast.Pass),
    *(ast.Call, ast.keyword, ast.Subscript, ast.Constant, ast.Tuple, ast.List),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp),
    *(ast.operator, ast.unaryop, ast.boolop, ast.cmpop, ast.expr_context),
)
_METHODS = {"clear", "size", "stride", "data_ptr", "item", "copy_", "fill_", "view", "clone"}
_NAMES: dict[str, Any] = {
    **{each.__name__: each for each in (abs, min, max, round, int, float, bool)},
    **{f"math.{name}": value for name, value in vars(math).items() if name[0] != "_"},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("float", "min", "max")},
    "inf": math.inf,
    "nan": math.nan,
    "device": torch.device,
    "empty_strided_cpu": allocation.empty_strided,
    **WRAPPER_FUNCTIONS,
}


class NotAScript(RuntimeError):
    """The code does something that a script cannot."""


def text_of(body: list[ast.stmt]) -> str:
    """Return the script with these statements, which take their inputs from the list `args`."""
    text = "\n    ".join(["def run(args):", *map(ast.unparse, body)])
    _bind(text, lambda name, count: None)
    return text


def write(folder: Path, text: str, library: Path | None = None) -> None:
    (folder / PROGRAM_FILES).mkdir(parents=True, exist_ok=True)
    (folder / _SCRIPT).write_text(text, "utf-8")
    if library:
        shutil.copy(library, folder / _LIBRARY)


def load_program(folder: Path, device: torch.device) -> _Run:
    """Load a script, or else AOTInductor's code. Either empties the list that it is given."""
    if not (folder / _SCRIPT).exists():
        return load_native(folder, device)
    try:
        text = (folder / _SCRIPT).read_text("utf-8")
        if not (folder / _LIBRARY).exists():
            return function_of(text)
        with _loadable(folder) as file:
            # Unlike CDLL it keeps the GIL, which a busy thread would take 5 ms to give back.
            return function_of(text, ctypes.PyDLL(str(file)))
    except OSError as error:
        raise RuntimeError(str(error)) from error


def function_of(text: str, library: ctypes.PyDLL | None = None) -> _Run:
    def loop(name: str, count: int) -> Any:
        if (function := getattr(library, name, None)) is None:
            raise NotAScript(f"its library lacks {name}")
        function.argtypes, function.errcheck = [ctypes.c_int64] * count, _raise_if_failed
        return function

    module, names = _bind(text, loop)
    exec(compile(module, "<hotplate program>", "exec"), names := names | {"__builtins__": {}})
    return functools.partial(run_as_native, names.pop("run"))


@contextlib.contextmanager
def _loadable(folder: Path) -> Iterator[Path]:
    """Yield the library where all native code is mapped from, which is checked to allow that."""
    if loading_folder(folder) == folder:
        yield (folder / _LIBRARY).absolute()
        return
    with tempfile.TemporaryDirectory(dir=loading_folder(folder)) as temporary:
        yield Path(shutil.copy(folder / _LIBRARY, temporary))


def _raise_if_failed(status: int, function: Any, arguments: Any) -> None:
    if status:
        raise RuntimeError("a compiled loop failed, as for an integer division by zero")


def _bind(text: str, loop: Callable[[str, int], Any]) -> tuple[ast.Module, dict[str, Any]]:
    """Parse a script. Return it with a plain name for each thing that it refers to, and those."""
    try:
        module = ast.parse(text)
    except SyntaxError as error:
        raise NotAScript(f"its script cannot be parsed: {error}") from error
    frame = ast.parse("def run(args): pass")
    match module.body, frame.body:
        case [ast.FunctionDef(body=body)], [ast.FunctionDef() as function]:
            binder = _Binder(loop)
            function.body = list(map(binder.visit, body))
            return frame, binder.names
    raise NotAScript("its script is not one function")


class _Binder(ast.NodeTransformer):
    """Refuses all but straight-line code, and looks its global names up once and for all."""

    def __init__(self, loop: Callable[[str, int], Any]) -> None:
        self.names: dict[str, Any] = {}
        self._locals, self._loop = {"args"}, loop

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if not isinstance(node, _SYNTAX):
            raise NotAScript(f"its script has a {type(node).__name__}")
        return super().generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node.func:
            case ast.Attribute(ast.Name(root), name) if root == LOOPS:
                node.func = self._bound(self._loop(name, len(node.args)), node.func)
                node.args = list(map(self.visit, node.args))
                return node
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if isinstance(node.ctx, ast.Store):
            self._locals.add(node.id)
        return node if node.id in self._locals else self._bound(_resolve(node.id), node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        root, path = node.value, [node.attr]
        while isinstance(root, ast.Attribute):
            path.insert(0, root.attr)
            root = root.value
        if isinstance(root, ast.Name) and root.id not in self._locals:
            return self._bound(_resolve(".".join([root.id, *path])), node)
        if node.attr not in _METHODS:
            raise NotAScript(f"its script reads .{node.attr}")
        node.value = self.visit(node.value)
        return node

    def _bound(self, value: Any, node: ast.expr) -> ast.expr:
        self.names[name := f"<{len(self.names)}>"] = value  # no local can have such a name
        return ast.copy_location(ast.Name(name, ast.Load()), node)


def _resolve(name: str) -> Any:
    if name in _NAMES:
        return _NAMES[name]
    with contextlib.suppress(AttributeError):
        match name.split("."):
            case ["torch", "ops", *path] | (["aten", *_] as path) if len(path) in (2, 3):
                operator = attrgetter(".".join(path))(torch.ops)
                if isinstance(operator, OpOverload | OpOverloadPacket):
                    return operators.implementation_of(operator) or bare_operator(operator)
            case ["torch", constant]:
                value = vars(torch).get(constant)
                if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
                    return value
    raise NotAScript(f"its script refers to {name}")
