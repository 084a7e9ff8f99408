"""A request's fields, and the checks that need no model."""

import secrets
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError

from hotplate.serve.config import Config, Count, Limits, Scale, Size, Strict
from hotplate.serve.errors import ApiError, first_fault, quoted, suggestion

SEEDS = 2**64
# OpenAI's clients send these by habit, and they mean nothing to a diffusers pipeline.
_IGNORED = frozenset(
    ("user", "safety_identifier", "quality", "style", "moderation", "input_fidelity")
)


def _format(value: object) -> object:
    return value.lower().replace("jpg", "jpeg") if isinstance(value, str) else value


def _listed(value: object) -> object:
    loras = value if isinstance(value, list) else [value]
    if not all(isinstance(lora, dict) for lora in loras):
        raise ValueError('give {"name": NAME, "scale": 1.0}, or a list of those')
    return loras


class LoraChoice(Strict):
    name: str
    scale: float = Field(1.0, ge=-100, le=100)


class ImageRequest(Strict):
    prompt: str
    model: str
    n: Count = 1
    size: Size = None
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Annotated[Literal["png", "jpeg", "webp"], BeforeValidator(_format)] = "png"
    output_compression: int = Field(95, ge=0, le=100)
    background: Literal["auto", "opaque"] = "auto"
    stream: bool = False
    partial_images: int = 0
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
    given = {name: v for name, v in fields.items() if v is not None and name not in _IGNORED}
    try:
        request = ImageRequest.model_validate({"model": next(iter(config.models))} | given)
    except ValidationError as error:
        name, message = first_fault(error, [*ImageRequest.model_fields, *LoraChoice.model_fields])
        raise ApiError(400, message, name.partition(".")[0][:100]) from error
    check_model(request.model, config)
    for name in ("stream", "partial_images"):
        if getattr(request, name):
            raise ApiError(400, f"partial images are not streamed; drop {name}", name)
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
