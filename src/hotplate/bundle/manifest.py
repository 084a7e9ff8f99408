"""Reading and writing the manifest, which lists a bundle's components and checksums."""

import importlib.metadata
import json
from pathlib import Path
from typing import Any

import xxhash

from hotplate.errors import BundleError
from hotplate.version import __version__

NAME, WEIGHTS = "manifest.json", "weights.safetensors"
FORMAT, VERSION = "hotplate-bundle", 1
REMEDY = "copy or build the bundle again"
DISTRUSTED = (
    "came with native programs that this user's key has not signed, so they are built again; "
    "if you trust the bundle's maker, pass trust_programs=True or --trust-programs"
)
_LIBRARIES = ("diffusers", "transformers", "peft", "torch")

Manifest = dict[str, Any]


def is_in(folder: Path) -> bool:
    """Whether `folder` is meant as a bundle, even a damaged one."""
    if (folder / "model_index.json").exists():
        return False
    return (folder / NAME).is_file() or any(folder.glob("*/model.json"))


def is_program(name: str) -> bool:
    return name.startswith("programs/")


def write(folder: Path, content: Manifest) -> None:
    """Write the manifest, with a header and its own checksum added to `content`."""
    # The libraries name the layers, so a later reader may need to know which renamings apply.
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    header = {"format": FORMAT, "version": VERSION, "hotplate": __version__}
    content = {**header, "libraries": libraries, **content}
    text = json.dumps({**content, "checksum": _checksum(content)}, indent=1)
    (folder / NAME).write_text(text + "\n", encoding="utf-8")


def parse(folder: Path) -> Manifest:
    """Return a manifest of any version, unchecked."""
    file = folder / NAME
    try:
        content = json.loads(file.read_bytes())
    except FileNotFoundError as error:
        raise BundleError(
            f"{file} is missing, so {folder} is not a bundle; give a folder that hotplate.save "
            "or `hotplate build` wrote"
        ) from error
    except OSError as error:
        raise BundleError(f"{file} cannot be read ({error.strerror}); {REMEDY}") from error
    except (ValueError, RecursionError) as error:
        raise BundleError(f"{file} is cut or damaged; {REMEDY}") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise BundleError(
            f"{file} is not the manifest of a bundle; give a folder that hotplate.save or "
            "`hotplate build` wrote"
        )
    return content


def read(folder: Path) -> Manifest:
    """Return the manifest, after checking its version, its checksum and its paths."""
    file, content = folder / NAME, parse(folder)
    version = content.get("version")
    # Asked first, since a later version may be sealed in another way.
    if isinstance(version, int) and version > VERSION:
        raise BundleError(
            f"{file} has format version {version}, and hotplate {__version__} reads up "
            f"to version {VERSION}; upgrade hotplate"
        )
    is_sealed = content.pop("checksum", None) == _checksum(content)
    if not is_sealed or version != VERSION or not isinstance(content.get("files"), dict):
        raise BundleError(f"{file} has been altered; {REMEDY}")
    for name, record in content["files"].items():
        if {"", ".", ".."} & set(name.split("/")) or set(name) & set("\\:\0"):
            raise BundleError(f"{file} names {name!r}, which is outside the bundle; {REMEDY}")
        if not isinstance(record, dict) or not isinstance(record.get("xxh3_128"), list):
            raise BundleError(f"{file} has no checksums for {name!r}; {REMEDY}")
    return content


def _checksum(content: Manifest) -> str:
    canonical = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_128_hexdigest(canonical.encode())
