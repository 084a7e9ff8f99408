"""Rules about the repository's layout that no linter checks."""

import ast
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
