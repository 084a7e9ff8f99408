"""The server's settings, from a TOML file, flags or Ray's arguments. Imports no torch."""

import dataclasses
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
)

from hotplate.errors import OptionError
from hotplate.folders import checked_folder
from hotplate.options import DTYPES, Options
from hotplate.quantize_options import Quantize
from hotplate.serve.errors import first_fault, suggestion
from hotplate.sizes import Share, parse_size

_MODEL_NAME = re.compile(r"\w([\w ./:@+-]*[\w+])?")
_OPTIONS = [field.name for field in dataclasses.fields(Options)]


def _size(value: object) -> object:
    if not isinstance(value, str):
        raise ValueError('give WIDTHxHEIGHT as text, such as "1024x768"')
    if value.strip().lower() in ("auto", ""):
        return None
    match = re.fullmatch(r"\s*([1-9]\d{0,8})\s*[xX\u00d7*]\s*([1-9]\d{0,8})\s*", value)
    if match is None:
        raise ValueError('give WIDTHxHEIGHT, such as "1024x768", or "auto"')
    return int(match[1]), int(match[2])


def _dtype(value: object) -> str:
    name = DTYPES.get(str(value).lower(), str(value).lower())
    if name not in DTYPES.values():
        raise ValueError(f"use {', '.join(DTYPES)}")
    return name


def _bytes(value: object) -> int:
    size = parse_size(value, "limits.body")
    if isinstance(size, Share):
        raise ValueError('give a size such as "64MiB"')
    return size


Size = Annotated[tuple[int, int] | None, BeforeValidator(_size)]  # width, height
Scale = Annotated[float, Field(ge=0, le=1000)]
Count = Annotated[int, Field(ge=1)]
_Dtype = Annotated[str | None, BeforeValidator(_dtype)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Limits(Strict):
    body: Annotated[int, BeforeValidator(_bytes)] = 64 << 20
    pixels: Count = 2048 * 2048
    upload_pixels: Count = 120_000_000
    steps: Count = 200
    n: Count = 10
    prompt_length: Count = 32_000
    loras: Count = 8
    queue: Count = 256


class Model(Strict):
    """A checkpoint, and what it does where a request does not say."""

    path: str
    variant: str | None = None
    dtype: _Dtype = None
    size: Size = None
    num_inference_steps: Count | None = None
    guidance_scale: Scale | None = None


class Config(Strict):
    models: dict[str, Model]
    variant: str | None = None
    dtype: _Dtype = None
    trust_programs: bool = False
    lora_dir: Path | None = None
    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=0, le=65535)
    api_key: str | None = Field(None, repr=False)
    no_auth: bool = False
    allowed_hosts: list[str] = []
    max_batch: Count = 4
    max_wait: float = Field(10, ge=0)
    warm_up: bool = True
    limits: Limits = Limits()
    # Only those that were named: for the rest, a bundle keeps what it was saved with.
    options: dict[str, Any] = {}

    @field_validator("models", mode="before")
    @classmethod
    def _named_models(cls, models: object) -> object:
        if not isinstance(models, dict) or not models:
            raise ValueError('give a table [models] with a line NAME = "PATH" for each')
        tables = {}
        for name, model in models.items():
            if not _MODEL_NAME.fullmatch(str(name)):
                raise OptionError(f"{name!r} cannot name a model; use letters, digits and ._-/")
            is_setting = str(name).replace("-", "_") in (*cls.model_fields, *_OPTIONS)
            if is_setting and not isinstance(model, dict):
                raise OptionError(f"{name!r} is a setting; move it above the first [table]")
            if not isinstance(model, str | dict):
                raise OptionError(f"the model {name!r} has no path; give one as text")
            tables[name] = {"path": model} if isinstance(model, str) else _snake_case(model)
            if "path" not in tables[name]:
                raise OptionError(
                    f"the model {name!r} has no path; add one, and in TOML put a name that has "
                    'a dot in quotes, as in "sd1.5" = "PATH"'
                )
        return tables

    @field_validator("lora_dir", mode="before")
    @classmethod
    def _existing_folder(cls, value: object) -> Path:
        folder = checked_folder(value, "lora_dir")
        if not folder.exists():
            raise OptionError(f"lora_dir={str(folder)!r} does not exist; give a folder of LoRAs")
        return folder

    @field_validator("api_key", mode="before")
    @classmethod
    def _usable_key(cls, key: object) -> str:
        if not isinstance(key, str) or not re.fullmatch(r"[!-~]+", key.strip()):
            raise OptionError("api_key cannot be sent in a header; give ASCII text with no spaces")
        return key.strip()


def make_config(file: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> Config:
    """Check the settings in `file`, with `given` in their place and its models after theirs."""
    stored = {} if file is None else _read(Path(file).expanduser())
    given = _snake_case(given)
    settings = stored | given
    for name in ("models", "limits"):
        if isinstance(stored.get(name), dict) and isinstance(given.get(name), dict):
            settings[name] = stored[name] | given[name]
    if isinstance(settings.get("limits"), dict):
        settings["limits"] = _snake_case(settings["limits"])
    if key := os.environ.get("HOTPLATE_API_KEY"):
        settings.setdefault("api_key", key)
    known = [*(Config.model_fields.keys() - {"options"}), *_OPTIONS]
    for name in settings.keys() - known:
        raise OptionError(f"{name!r} is not a setting; {suggestion(name, known)}")
    if "models" not in settings:
        raise OptionError("there is no model to serve; pass --model NAME=PATH, or list [models]")
    settings["options"] = _options({n: settings.pop(n) for n in _OPTIONS if n in settings})
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        name, message = first_fault(error, [*Limits.model_fields, *Model.model_fields])
        if "." in name and name.rpartition(".")[2] in known and "is not known" in message:
            message = f"{name!r} is not known; move it above the first [table]"
        raise OptionError(message) from error


def _options(given: dict[str, Any]) -> dict[str, Any]:
    if isinstance(given.get("quantize"), dict):
        fields = _snake_case(given["quantize"])
        known = [field.name for field in dataclasses.fields(Quantize)]
        for name in fields.keys() - known:
            raise OptionError(f"quantize.{name} is not known; {suggestion(name, known)}")
        given["quantize"] = Quantize(**fields)
    checked = Options().updated(**given)
    return {name: getattr(checked, name) for name in given}


def _snake_case(table: Mapping[str, Any]) -> dict[str, Any]:
    """Settings may be spelt as their flags are."""
    return {str(name).replace("-", "_"): value for name, value in table.items()}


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
        if re.search("[\u00a0\u2018\u201c]", text):
            advice = "it has no-break spaces or curly quotes, so type those again"
        raise OptionError(f"{file} is not TOML: {error}; {advice}") from error
    _anchor_paths(settings, file.absolute().parent)
    return settings


def _anchor_paths(settings: dict[str, Any], folder: Path) -> None:
    """A file's paths are relative to the file, wherever the server starts."""

    def anchor(table: object, key: str, may_be_hub_id: bool = False) -> None:
        if isinstance(table, dict) and isinstance(table.get(key), str) and table[key]:
            path = folder / Path(table[key]).expanduser()
            table[key] = table[key] if may_be_hub_id and not path.exists() else str(path)

    anchor(settings, "lora_dir")
    anchor(settings, "cache_dir")
    anchor(settings.get("quantize"), "cache_dir")
    if isinstance(models := settings.get("models"), dict):
        for name, model in models.items():
            anchor(models, name, may_be_hub_id=True)
            anchor(model, "path", may_be_hub_id=True)
