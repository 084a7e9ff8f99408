"""Rules about the repository's layout that no linter checks."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE, TESTS = ROOT / "src" / "hotplate", ROOT / "tests"


def test_no_class_name_is_used_twice_in_the_wheel():
    """A name in a traceback or a search must lead to one place."""
    places = defaultdict(list)
    for file in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(str(file.relative_to(PACKAGE)))
    assert {name: files for name, files in places.items() if len(files) > 1} == {}


def test_each_folder_of_tests_is_named_after_a_package():
    folders = {file.parent.relative_to(TESTS) for file in TESTS.rglob("test_*.py")}
    others = {str(folder) for folder in folders if not (PACKAGE / folder).is_dir()}
    assert others == {"benchmarks", "together"}


def module_name(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def imports_of(file, modules):
    """The wheel's modules that `file` imports anywhere: in functions and for type checking too."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in modules)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from {name if name in modules else node.module for name in names} & modules


def test_no_modules_import_one_another_in_a_circle():
    files = {module_name(file): file for file in PACKAGE.rglob("*.py")}
    graph = {name: set(imports_of(file, set(files))) - {name} for name, file in files.items()}
    graphlib.TopologicalSorter(graph).prepare()  # its error lists the circle
