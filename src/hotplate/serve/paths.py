"""The paths in the server's settings, as people type them."""

import os
import re
from pathlib import Path
from typing import Any

from hotplate.errors import OptionError

_MISTAKES = {
    r"[\x00-\x1f]": "a control character, as a backslash makes in double quotes; use / instead",
    r"\\": "backslashes, which do not separate folders here; use /",
    "^[\"'\u2018\u201c]": "quotes as part of it; drop them",
}


def is_on_disk(path: str) -> bool:
    """Unlike pathlib's methods, these raise for no name, unknown ~user or forbidden folder."""
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111


def locate_paths(settings: dict[str, Any], folder: str = "") -> None:
    """Check the paths in place, and make them relative to `folder` if there is one."""

    def locate(table: object, key: str, name: str, may_be_hub_id: bool = False) -> None:
        if isinstance(table, dict) and isinstance(table.get(key), str):
            table[key] = _located(table[key], name, folder, may_be_hub_id)

    for name in ("lora_dir", "cache_dir"):
        locate(settings, name, name)
    locate(settings.get("quantize"), "cache_dir", "quantize.cache_dir")
    if isinstance(models := settings.get("models"), dict):
        for name, model in models.items():
            locate(models, name, f"models.{name}", may_be_hub_id=True)
            locate(model, "path", f"models.{name}", may_be_hub_id=True)


def _located(text: str, name: str, folder: str, may_be_hub_id: bool) -> str:
    if not text.strip():
        raise OptionError(f"{name} is empty; give a path")

    def placed(text: str) -> str:
        return str(Path(folder, text)) if folder and not text.startswith("~") else text

    if found := next(filter(is_on_disk, map(placed, (text, text.strip()))), None):
        return found
    text = text.strip(" \u00a0")
    for pattern, mistake in _MISTAKES.items():
        if re.search(pattern, text.replace(os.sep, "/")):
            raise OptionError(f"{name}={text!r} does not exist, and has {mistake}")
    return text if may_be_hub_id and not text.startswith(".") else placed(text)
