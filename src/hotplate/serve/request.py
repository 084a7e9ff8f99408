"""A request's fields, and the checks that need no model."""

import secrets
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from hotplate.serve.config import Config, Count, Limits, Scale, Size, Strict
from hotplate.serve.errors import ApiError, first_fault, quoted, suggestion

SEEDS = 2**64
# OpenAI's clients send these by habit, and they mean nothing to a diffusers pipeline.
_IGNORED = frozenset(
    ("user", "safety_identifier", "quality", "complexity", "style", "moderation", "input_fidelity")
)
# The other fields of OpenAI's clients, and why each is refused unless it is switched off.
_UNSUPPORTED = {
    **dict.fromkeys(("stream", "partial_images"), "partial images are not streamed"),
    **dict.fromkeys(("store", "previous_request_id", "encrypted_edit_state"), "nothing is stored"),
    **dict.fromkeys(("frame_count", "frame_duration_ms", "svg"), "GIF and SVG are not drawn"),
    **dict.fromkeys(("images", "markup"), "an edit takes the files image and mask alone"),
}


def _keyword(value: object) -> object:
    return value.strip().lower().replace("jpg", "jpeg") if isinstance(value, str) else value


def _listed(value: object) -> object:
    loras = value if isinstance(value, list) else [value]
    if not all(isinstance(lora, dict) for lora in loras):
        raise ValueError('give {"name": NAME, "scale": 1.0}, or a list of those')
    return loras


class LoraChoice(Strict):
    """A LoRA that a request names."""

    name: str
    scale: float = Field(1.0, ge=-100, le=100)


class ImageRequest(Strict):
    """The fields of a generation or an edit."""

    prompt: str
    model: str
    n: Count = 1
    size: Size = None
    response_format: Annotated[Literal["b64_json", "url"], BeforeValidator(_keyword)] = "b64_json"
    output_format: Annotated[Literal["png", "jpeg", "webp"], BeforeValidator(_keyword)] = "png"
    output_compression: int = Field(95, ge=0, le=100)
    background: Annotated[Literal["auto", "opaque"], BeforeValidator(_keyword)] = "auto"
    negative_prompt: str | None = None
    num_inference_steps: Count | None = None
    guidance_scale: Scale | None = None
    true_cfg_scale: Scale | None = None
    strength: float | None = Field(None, gt=0, le=1)
    # 32 bits survive JavaScript's numbers.
    seed: int = Field(default_factory=lambda: secrets.randbits(32), ge=0, lt=SEEDS)
    lora: Annotated[tuple[LoraChoice, ...], BeforeValidator(_listed)] = ()
    image: bytes | None = Field(None, repr=False)
    mask: bytes | None = Field(None, repr=False)


def checked_request(fields: dict[str, Any], config: Config) -> ImageRequest:
    """Check a body's fields against the API and the server's limits, or raise `ApiError`."""
    given = {name: v for name, v in fields.items() if v is not None and name not in _IGNORED}
    for key in list(given):
        name = key.partition("[")[0]  # a form writes an object as svg[model]
        if name in _UNSUPPORTED and str(given.pop(key)).lower() not in ("false", "0"):
            raise ApiError(400, f"{_UNSUPPORTED[name]}; drop {name}", name)
    try:
        request = ImageRequest.model_validate({"model": next(iter(config.models))} | given)
    except ValidationError as error:
        name, message = first_fault(error, [*ImageRequest.model_fields, *LoraChoice.model_fields])
        raise ApiError(400, message, name.partition(".")[0][:100]) from error
    check_model(request.model, config)
    if len({lora.name for lora in request.lora}) < len(request.lora):
        raise ApiError(400, "a LoRA is named twice; name it once, with the summed scale", "lora")
    limits = config.limits
    for name, amount, unit, limit in (
        ("n", request.n, "images", limits.n),
        ("num_inference_steps", request.num_inference_steps or 0, "steps", limits.steps),
        ("prompt", len(request.prompt), "characters", limits.prompt_length),
        ("negative_prompt", len(request.negative_prompt or ""), "characters", limits.prompt_length),
        ("lora", len(request.lora), "LoRAs", limits.loras),
    ):
        _check_limit(name, amount, unit, limit)
    if request.size:
        check_pixels(request.size, limits)
    return request


def check_model(name: str, config: Config) -> None:
    if name not in config.models:
        advice = suggestion(name, config.models, "/v1/models lists those that are")
        raise ApiError(404, f"{quoted(name)} is not served; {advice}", "model", "model_not_found")


def check_pixels(size: tuple[int, int], limits: Limits) -> None:
    _check_limit("size", size[0] * size[1], "pixels", limits.pixels)


def _check_limit(name: str, amount: int, unit: str, limit: int) -> None:
    if amount > limit:
        message = f"{name} comes to {quoted(amount)} {unit}; this server takes at most {limit}"
        raise ApiError(400, message, name, "limit_exceeded")
