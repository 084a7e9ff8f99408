"""Gathering a `Config` from a TOML file, flags or Ray's arguments. Imports no torch."""

import contextlib
import dataclasses
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from hotplate.errors import OptionError
from hotplate.options import Options
from hotplate.quantize_options import Quantize
from hotplate.serve.config import OPTIONS, Config, Limits, Model
from hotplate.serve.errors import first_fault, suggestion
from hotplate.serve.paths import locate_paths


def make_config(file: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> Config:
    """Check the settings in `file`, with `given` in their place and its models after theirs."""
    stored = {} if file is None else _read(Path(os.path.expanduser(file)))  # noqa: PTH111
    given = snake_case(given)
    locate_paths(given)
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
        name, message = first_fault(error, [*Limits.model_fields, *Model.model_fields])
        if "." in name and name.rpartition(".")[2] in known and "is not known" in message:
            message = f"{name!r} is not known; move it above the first [table]"
        raise OptionError(message) from error


def _options(given: dict[str, Any]) -> dict[str, Any]:
    for field in dataclasses.fields(Options):
        # Ray may give every argument as text. What is not read here is explained below.
        kind: Any = field.type
        if (kind is int or field.name == "compile") and isinstance(given.get(field.name), str):
            text = given[field.name].strip().lower()
            with contextlib.suppress(ValidationError):
                given[field.name] = TypeAdapter(kind).validate_python(text)
    if isinstance(fields := given.get("quantize"), dict):
        known = [field.name for field in dataclasses.fields(Quantize)]
        for name in fields.keys() - known:
            raise OptionError(f"quantize.{name} is not known; {suggestion(name, known)}")
        given["quantize"] = Quantize(**fields)
    checked = Options().updated(**given)
    return {name: getattr(checked, name) for name in given}


def snake_case(table: Mapping[str, Any], are_models: bool = False) -> dict[str, Any]:
    """A deep copy in which settings may have been spelt as their flags are. Models keep theirs."""
    copy: dict[str, Any] = {}
    for key, value in table.items():
        name = str(key) if are_models else str(key).replace("-", "_")
        if name in copy:
            raise OptionError(f"{name!r} is set twice, in two spellings; drop one")
        holds_models = name == "models" and not are_models
        copy[name] = snake_case(value, holds_models) if isinstance(value, dict) else value
    return copy


def _read(file: Path) -> dict[str, Any]:
    try:
        text = file.read_text("utf-8-sig")
        settings = snake_case(tomllib.loads(text))
    except OSError as error:
        raise OptionError(f"cannot read {file}: {error.strerror}; give a TOML file") from error
    except UnicodeDecodeError as error:
        raise OptionError(f"{file} is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        advice = "write NAME = VALUE, with text in quotes: 'single' ones if it has backslashes"
        if re.search("[\u00a0\u2018\u2019\u201c-\u201e]", re.sub("#.*", "", text)):
            advice = "it has no-break spaces or curly quotes, so type those again"
        raise OptionError(f"{file} is not TOML: {error}; {advice}") from error
    locate_paths(settings, str(file.absolute().parent))
    return settings
