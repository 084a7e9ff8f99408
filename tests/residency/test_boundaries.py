"""What the rest of the wheel may know about residency, checked on its source."""

import ast
import functools
from pathlib import Path

import pytest

import hotplate

SOURCE = Path(hotplate.__file__).parent


@functools.cache
def nodes(pattern="**/*.py"):
    paths = sorted(SOURCE.glob(pattern))
    assert paths, pattern
    return [
        (path.relative_to(SOURCE).as_posix(), node)
        for path in paths
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    ]


def name_of(node):
    """The identifier that a node reads, writes, defines or imports."""
    return next((getattr(node, key) for key in ("attr", "id", "name") if hasattr(node, key)), "")


def test_only_a_backend_knows_its_kind():
    kinds = {"CpuBackend", "CudaBackend", "AcceleratorBackend", "PlainBackend"}
    kinds |= {"BorrowingLoader", "MappingLoader", "UploadLoader", "PlainLoader"}
    found = [
        f"{path}:{node.lineno}"
        for path, node in nodes()
        if name_of(node) == "is_host"
        or (name_of(node) in kinds and not path.startswith("residency/backends/"))
    ]
    assert found == []


def test_the_manager_and_the_executor_name_no_device():
    names = {"cpu", "cuda", "is_cpu", "is_cuda", "in_place"}
    found = [
        f"{path}:{node.lineno}"
        for path, node in nodes("residency/*.py")
        if (node.value if isinstance(node, ast.Constant) else name_of(node)) in names
    ]
    assert found == []


@pytest.mark.parametrize("module", ["plan", "budget", "planner", "budget_errors"])
def test_planning_imports_nothing_that_has_state(module):
    allowed = {
        "collections.abc",
        "dataclasses",
        "sys",
        "typing",
        "hotplate.errors",
        "hotplate.sizes",
    }
    allowed |= {"hotplate.residency.budget", "hotplate.residency.plan"}
    for _, node in nodes(f"residency/{module}.py"):
        if isinstance(node, ast.ImportFrom):
            assert node.module in allowed
        elif isinstance(node, ast.Import):
            assert {alias.name for alias in node.names} <= allowed


def test_no_other_package_writes_into_an_executor():
    found = [
        f"{path}:{node.lineno}"
        for path, node in nodes()
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and any(name_of(owner).endswith("executor") for owner in ast.walk(node.value))
        and not path.startswith("residency/")
    ]
    assert found == []
