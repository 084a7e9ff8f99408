"""The cache's key follows what native code depends on, and nothing else."""

import ast
import types
from pathlib import Path

import pytest
import torch

from hotplate.programs import target

SOURCE = '''"""A module."""

def gain(x):
    """What it does."""
    return x * 2, "# kept", """

    kept too"""
'''


class WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node):
        return None if isinstance(getattr(node.value, "value", None), str) else node


def test_comments_and_docstrings_are_no_part_of_the_key():
    reworded = SOURCE.replace("What it does.", 'Doubles "x".\n\n    Isn\'t it?').replace(
        "A mod", ""
    )
    commented = SOURCE.replace("(x):", "(x):  # it's \"").replace(
        "    ret", "\n    # Why.\n    ret"
    )
    assert {*map(target.bare_code, [reworded, commented])} == {target.bare_code(SOURCE)}
    for old, new in [("2", "3"), ("# kept", "# other"), ("\n\n    kept", "\n    kept")]:
        assert target.bare_code(SOURCE.replace(old, new)) != target.bare_code(SOURCE)


def test_all_of_our_code_is_part_of_the_key():
    for file in Path(target.__file__).parent.rglob("*.py"):
        tree = WithoutDocstrings().visit(ast.parse(source := file.read_text()))
        if all(getattr(node, "body", True) for node in ast.walk(tree)):  # or it would not parse
            assert ast.dump(ast.parse(target.bare_code(source))) == ast.dump(tree), file


@pytest.mark.parametrize(
    ("device", "flag", "matters"),
    [("cpu", "avx512f", True), ("cpu", "md_clear", False), ("cuda", "avx512f", False)],
)
def test_only_flags_that_the_code_needs_are_part_of_the_key(monkeypatch, device, flag, matters):
    gpu = types.SimpleNamespace(major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(target, "GPU_PROGRAMS_ARE_PORTABLE", True)
    keys = set()
    for flags in ("sse2 avx2", f"sse2 avx2 {flag}"):
        monkeypatch.setattr(target, "_cpu_info", lambda field, flags=flags: flags)
        keys.add(target.target.__wrapped__(torch.device(device)))
    assert len(keys) == 1 + matters
