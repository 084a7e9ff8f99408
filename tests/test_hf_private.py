"""The private names of diffusers, transformers, peft and accelerate stand in one file."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

from hotplate import hf_private

PACKAGE = Path(hf_private.__file__).parent
LIBRARIES = ("diffusers", "transformers", "peft", "accelerate")
PRIVATE = re.compile(r"_[A-Za-z]\w*")
# Names with an underscore that belong to none of those libraries.
OTHERS = {
    *("_asdict", "_replace", "_exit", "_getframe", "_reconstructor", "_tuplegetter"),  # Python's
    "_ActionsContainer",  # argparse's
    "_blocking",  # Ray's
    "_quantization_metadata",  # a key in ComfyUI's files
    "_plain_class",  # ours
}


def source_of(module):
    """Read a library's module without importing the library."""
    package, *path = module.split(".")
    folder = Path(importlib.util.find_spec(package).origin).parent
    return folder.joinpath(*path).with_suffix(".py").read_text("utf-8")


def defined_in(tree):
    """Yield the names that a file of ours defines."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def fragments_in(node):
    """Return the texts in `node` that are only a part of a name, such as a suffix."""
    match node:
        case ast.JoinedStr(parts):
            return parts
        case ast.Call(ast.Attribute(_, "startswith" | "endswith" | "removesuffix"), arguments):
            return [part for argument in arguments for part in ast.walk(argument)]
    return []


def used_in(tree):
    """Yield each attribute, text and keyword, and each name that is imported from the libraries."""
    fragments = {id(part) for node in ast.walk(tree) for part in fragments_in(node)}
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("self" | "cls")):
                pass
            case ast.Constant(text) if id(node) in fragments and text not in hf_private.DEFINED_IN:
                pass
            case ast.Attribute(_, name) | ast.Constant(str(name)) | ast.keyword(str(name)):
                yield name
            case ast.ImportFrom(str(module), names) if module.startswith(LIBRARIES):
                yield from (*module.split("."), *(each.name for each in names))
            case ast.alias(name) if name.startswith(LIBRARIES):
                yield from name.split(".")


def foreign_names(tree, ours):
    """Return the private names in `tree` that are the libraries', or that nobody accounts for."""
    private = {name for name in used_in(tree) if PRIVATE.fullmatch(name)}
    unknown = {name for name in private - ours - OTHERS if not name.startswith("_hotplate")}
    return unknown | (private & hf_private.DEFINED_IN.keys())


def test_each_name_exists_in_the_installed_libraries():
    homes = hf_private.DEFINED_IN.items()
    assert not [name for name, home in homes if not re.search(rf"\b{name}\b", source_of(home))]


def test_no_other_file_uses_one():
    trees = {file: ast.parse(file.read_bytes()) for file in PACKAGE.rglob("*.py")}
    ours = {name for tree in trees.values() for name in defined_in(tree)}
    found = {}
    for file, tree in trees.items():
        names = foreign_names(tree, ours)
        if "torch_private" in file.parts:
            names &= hf_private.DEFINED_IN.keys()
        if names and file.name != "hf_private.py":
            found[str(file.relative_to(PACKAGE))] = names
    assert not found, "declare these in hf_private.py, or in OTHERS if they are another library's"


@pytest.mark.parametrize(
    "source",
    [
        "model._new",
        "vars(model).get('_new')",
        "vars(model).update(_new=1)",
        "from diffusers.utils import _new",
        "from peft._new import name",
        "import transformers._new",
    ],
)
def test_each_way_to_use_one_is_noticed(source):
    assert foreign_names(ast.parse(source), set()) == {"_new"}
