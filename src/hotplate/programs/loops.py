"""Splits Inductor's Python wrapper into a script and one C++ file with all of its loops."""

import ast
import re

from hotplate.programs import script
from hotplate.programs.script import NotAScript

_ENTRY_POINT = re.compile(r'extern "C"\s+void\s+kernel\(')
# An exception, such as that for an integer division by zero, must not unwind through ctypes.
_CATCHING = """
extern "C" int {name}({parameters}) try {{
    {name}_body({arguments});
    return 0;
}} catch (...) {{
    return 1;
}}
"""


def split(wrapper: str) -> tuple[str, str]:
    """Return the script and the C++, which may be empty. Raise `NotAScript` if there is none."""
    calls, sources, body = _Calls(), list[str](), None
    for statement in ast.parse(wrapper).body:
        match statement:
            case ast.Assign(
                [ast.Name(name)],
                ast.Call(ast.Attribute(_, "cpp_pybinding"), [listed, ast.Constant(str(source))]),
            ):
                types, short_name = ast.literal_eval(listed), f"loop_{len(sources)}"
                calls.loops[name] = short_name, types
                sources.append(_exported(short_name, types, source))
            case ast.FunctionDef("call"):
                body = statement.body
    if body is None:
        raise NotAScript("the wrapper has no function")
    return script.text_of(list(map(calls.visit, body))), "".join(sources)


def _exported(name: str, types: list[str], source: str) -> str:
    source, count = _ENTRY_POINT.subn(f"static void {name}_body(", source)
    if count != 1 or not all(each.endswith(("*", "int64_t")) for each in types):
        raise NotAScript("a loop has an unknown signature")
    names = [f"a{index}" for index in range(len(types))]
    parameters = ", ".join(map(" ".join, zip(types, names, strict=True)))
    return source + _CATCHING.format(name=name, parameters=parameters, arguments=", ".join(names))


class _Calls(ast.NodeTransformer):
    """Has loops take addresses in the place of tensors, and the wrapper return a list."""

    def __init__(self) -> None:
        self.loops: dict[str, tuple[str, list[str]]] = {}  # the new name, and the parameters' types

    def visit_Call(self, node: ast.Call) -> ast.Call:
        if not (isinstance(node.func, ast.Name) and node.func.id in self.loops):
            return node
        name, types = self.loops[node.func.id]
        arguments = [
            ast.Call(ast.Attribute(given, "data_ptr"), [], []) if kind.endswith("*") else given
            for given, kind in zip(node.args, types, strict=True)
        ]
        return ast.Call(ast.Attribute(ast.Name(script.LOOPS), name), arguments, [])

    def visit_Return(self, node: ast.Return) -> ast.Return:
        if not isinstance(node.value, ast.Tuple):
            raise NotAScript("the wrapper returns no tuple")
        return ast.Return(ast.List(node.value.elts))
