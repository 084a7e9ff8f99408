"""Gathering a `Config` from a TOML file, flags or Ray's arguments. Imports no torch."""

import dataclasses
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from hotplate.errors import OptionError
from hotplate.options import OPTIONS
from hotplate.quantize_options import Quantize
from hotplate.serve.config import Config, Limits, ModelConfig
from hotplate.serve.errors import first_fault, suggestion

_PATH_MISTAKES = {
    r"[\x00-\x1f]": "a control character, as a backslash makes in double quotes; use / instead",
    r"\\": "backslashes, which do not separate folders here; use /",
    "^[\"'\u2018\u201c]": "quotes as part of it; drop them",
}


def make_config(file: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> Config:
    """Check the settings in `file`, with `given` in their place and its models after theirs."""
    stored = {} if file is None else _read(Path(os.path.expanduser(file)))  # noqa: PTH111
    given = _snake_case(given)
    _locate_paths(given)
    settings = stored | given
    for name in ("models", "limits"):
        if isinstance(stored.get(name), dict) and isinstance(given.get(name), dict):
            settings[name] = stored[name] | given[name]
    if key := os.environ.get("HOTPLATE_API_KEY"):
        settings.setdefault("api_key", key)
    known = [*(Config.model_fields.keys() - {"options"}), *OPTIONS]
    for name in settings.keys() - known:
        raise OptionError(f"{name!r} is not a setting; {suggestion(name, known)}")
    if "models" not in settings:
        raise OptionError("there is no model to serve; pass --model NAME=PATH, or list [models]")
    settings["options"] = _options({n: settings.pop(n) for n in OPTIONS if n in settings})
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        name, message = first_fault(error, [*Limits.model_fields, *ModelConfig.model_fields])
        if "." in name and name.rpartition(".")[2] in known and "is not known" in message:
            message = f"{name!r} is not known; move it above the first [table]"
        raise OptionError(message) from error


def _options(given: dict[str, Any]) -> dict[str, Any]:
    """Check the options of `accelerate`. Ray may give any of them as text."""
    given = {n: OPTIONS[n].from_text(v) if isinstance(v, str) else v for n, v in given.items()}
    if isinstance(fields := given.get("quantize"), dict):
        known = [field.name for field in dataclasses.fields(Quantize)]
        for name in fields.keys() - known:
            raise OptionError(f"quantize.{name} is not known; {suggestion(name, known)}")
        given["quantize"] = Quantize(**fields)
    return {name: OPTIONS[name].checked(value, name) for name, value in given.items()}


def _snake_case(table: Mapping[str, Any], are_models: bool = False) -> dict[str, Any]:
    """Return a deep copy with `max-batch` spelt `max_batch`. Models' names stay as they are."""
    copy: dict[str, Any] = {}
    for key, value in table.items():
        name = str(key) if are_models else str(key).replace("-", "_")
        if name in copy:
            raise OptionError(f"{name!r} is set twice, in two spellings; drop one")
        holds_models = name == "models" and not are_models
        copy[name] = _snake_case(value, holds_models) if isinstance(value, dict) else value
    return copy


def _read(file: Path) -> dict[str, Any]:
    try:
        text = file.read_text("utf-8-sig")
        settings = _snake_case(tomllib.loads(text))
    except OSError as error:
        raise OptionError(f"cannot read {file}: {error.strerror}; give a TOML file") from error
    except UnicodeDecodeError as error:
        raise OptionError(f"{file} is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        advice = "write NAME = VALUE, with text in quotes: 'single' ones if it has backslashes"
        if re.search("[\u00a0\u2018\u2019\u201c-\u201e]", re.sub("#.*", "", text)):
            advice = "it has no-break spaces or curly quotes, so type those again"
        raise OptionError(f"{file} is not TOML: {error}; {advice}") from error
    _locate_paths(settings, str(file.absolute().parent))
    return settings


def is_on_disk(path: str) -> bool:
    """Whether `path` exists. pathlib would raise for an unknown ~user or a forbidden folder."""
    return os.path.exists(os.path.expanduser(path))  # noqa: PTH110, PTH111


def _locate_paths(settings: dict[str, Any], folder: str = "") -> None:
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
    for pattern, mistake in _PATH_MISTAKES.items():
        if re.search(pattern, text.replace(os.sep, "/")):
            raise OptionError(f"{name}={text!r} does not exist, and has {mistake}")
    return text if may_be_hub_id and not text.startswith(".") else placed(text)
