"""What the server's settings may be, and their defaults. Imports no torch."""

import re
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationInfo,
    field_validator,
)

from hotplate.errors import OptionError
from hotplate.folders import checked_folder
from hotplate.options import OPTIONS, parse_dtype
from hotplate.sizes import Share, parse_size

_MODEL_NAME = re.compile(r"\w([\w ./:@+-]*[\w+])?")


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
    return parse_dtype(value, "dtype")


def _bytes(value: object, about: ValidationInfo) -> int:
    size = parse_size(value, f"limits.{about.field_name}")
    if isinstance(size, Share):
        raise ValueError('give a size such as "64MiB"')
    return size


def _host_names(value: object) -> object:
    """Return bare host names. Only those are compared, so a scheme or a port would never match."""
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise ValueError('give a list of names, such as ["images.example.com"]')
    hosts = " ".join(texts).replace(",", " ").split()
    if any("*" in host for host in hosts):
        raise ValueError("wildcards are not matched, so list each name, or set api_key")
    return [urlsplit(host if "//" in host else f"//{host}").hostname or host for host in hosts]


Size = Annotated[tuple[int, int] | None, BeforeValidator(_size)]  # width, height
Scale = Annotated[float, Field(ge=0, le=1000)]
Count = Annotated[int, Field(ge=1)]
_Dtype = Annotated[str | None, BeforeValidator(_dtype)]
_Bytes = Annotated[int, BeforeValidator(_bytes)]
_Word = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Strict(BaseModel):
    """A frozen record that refuses unknown fields."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Limits(Strict):
    """The table `[limits]`: the most that one request, or all open ones, may ask for."""

    body: _Bytes = 64 << 20
    uploads: _Bytes = 2 << 30
    pixels: Count = 2048 * 2048
    upload_pixels: Count = 120_000_000
    steps: Count = 200
    n: Count = 10
    prompt_length: Count = 32_000
    loras: Count = 8
    queue: Count = 256


class ModelConfig(Strict):
    """One served checkpoint, with its defaults for requests."""

    path: str
    variant: _Word | None = None
    dtype: _Dtype = None
    trust_programs: bool | None = None
    size: Size = None
    num_inference_steps: Count | None = None
    guidance_scale: Scale | None = None


class Config(Strict):
    """The server's checked settings. `settings.make_config` gathers them."""

    models: dict[str, ModelConfig]
    variant: _Word | None = None
    dtype: _Dtype = None
    trust_programs: bool = False
    lora_dir: Path | None = None
    host: _Word = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    api_key: str | None = Field(None, repr=False)
    no_auth: bool = False
    allowed_hosts: Annotated[list[str], BeforeValidator(_host_names)] = []
    max_batch: Count = 4
    max_wait: float = Field(10, ge=0)
    warm_up: bool = True
    replicas: Count | None = None
    models_per_replica: Count = 3
    limits: Limits = Limits()
    # The options of `accelerate` that were named. For the rest, a bundle's own hold.
    options: dict[str, Any] = {}

    @field_validator("models", mode="before")
    @classmethod
    def _named_models(cls, models: object) -> object:
        if not isinstance(models, dict) or not models:
            raise ValueError('give a table [models] with a line NAME = "PATH" for each')
        tables = {}
        for name, model in models.items():
            if not _MODEL_NAME.fullmatch(name):
                raise OptionError(f"{name!r} cannot name a model; use letters, digits and ._-/")
            is_setting = name.replace("-", "_") in (*cls.model_fields, *OPTIONS)
            if is_setting and not isinstance(model, dict):
                raise OptionError(f"{name!r} is a setting; move it above the first [table]")
            if not isinstance(model, str | dict):
                raise OptionError(f"the model {name!r} has no path; give one as text")
            tables[name] = {"path": model} if isinstance(model, str) else model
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
