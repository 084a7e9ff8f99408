"""The private names of diffusers, transformers, peft and accelerate."""

import importlib.util
import re
from pathlib import Path

from hotplate import hf_private


def source_of(module: str) -> str:
    """Read a library's module without importing the library."""
    package, *path = module.split(".")
    folder = Path(importlib.util.find_spec(package).origin).parent
    return folder.joinpath(*path).with_suffix(".py").read_text("utf-8")


def test_each_name_exists_in_the_installed_libraries():
    homes = hf_private.DEFINED_IN.items()
    assert not [name for name, home in homes if not re.search(rf"\b{name}\b", source_of(home))]
