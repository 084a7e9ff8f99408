"""Turning a request into the keyword arguments of a pipeline's call, and calls into a batch.

Pipelines silently ignore or round much of what they are given. That is refused here instead.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import torch
from PIL import Image

from hotplate import hf_private
from hotplate.errors import HotplateError, OptionError
from hotplate.hf.calling import guidance, image_sizes
from hotplate.hf.calling.pipelines import BATCH_SIZES, FRAME_COUNTS, REQUIRED, defaults_of, takes


class GenerationRequest(TypedDict, total=False):
    """What a user asks for, in the same words for every family. None keeps the default."""

    prompt: str | None
    negative_prompt: str | None
    seed: int | None
    steps: int | None
    width: int | None
    height: int | None
    frames: int | None
    batch_size: int | None
    guidance_scale: float | None  # goes to whichever scale the model is guided by
    true_cfg_scale: float | None
    image: Image.Image | None  # of the size to draw
    mask: Image.Image | None
    strength: float | None


# The parameters that a field may go to, where it is not the one of its own name.
_PARAMETERS = {
    "seed": ("generator",),
    "steps": ("num_inference_steps",),
    "frames": FRAME_COUNTS,
    "batch_size": BATCH_SIZES,
    "mask": ("mask_image",),
}
# Pipelines take a list of these, with an item for each image of a batch.
_PER_IMAGE = ("prompt", "negative_prompt", "image", "mask_image", "generator")
_FLAGS = {
    "generator": "--seed",
    "num_inference_steps": "--steps",
    **dict.fromkeys(FRAME_COUNTS, "--frames"),
    **dict.fromkeys(BATCH_SIZES, "--batch"),
}


class RequestError(OptionError):
    """The model cannot honour a request. `field` is the part at fault, in the user's wording."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class Wording:
    """Names things in errors as the command line does. The server overrides it for its API."""

    def model(self, pipe: Any) -> str:
        return f"this {type(pipe).__name__}"

    def field(self, pipe: Any, parameter: str) -> str | None:
        """Return what sets this parameter of the pipeline, or None if the user cannot."""
        if parameter in guidance.SCALES:
            return "--guidance-scale" if parameter == guidance.scale_name(pipe) else None
        return _FLAGS.get(parameter, f"--{parameter.replace('_', '-')}")

    def size(self, sides: Mapping[str, int]) -> str:
        return " ".join(f"--{name} {side}" for name, side in sides.items())


_COMMAND_LINE = Wording()


def call_arguments(
    pipe: Any,
    *,
    defaults: GenerationRequest | None = None,
    max_pixels: int | None = None,
    wording: Wording = _COMMAND_LINE,
    **request: Unpack[GenerationRequest],
) -> dict[str, Any]:
    """Return the keyword arguments for one call of `pipe`, or raise `RequestError`.

    A seed becomes a generator, which one call uses up.

    Args:
        defaults: Fields that hold where the request has none.
        max_pixels: Keeps a pipeline from enlarging its input image past this.
    """
    translator = _Translator(pipe, wording)
    arguments = translator.renamed(defaults or {}) | translator.renamed(request)
    sides: dict[str, int] = {n: arguments.pop(n) for n in ("width", "height") if n in arguments}
    has_sized_image = "image" in arguments and not takes(pipe, "width")
    translator.check_parameters(arguments | ({} if has_sized_image else sides))
    arguments = translator.with_guidance(arguments)
    translator.check_strength(arguments)
    translator.check_sides(sides)
    if not has_sized_image:
        arguments |= image_sizes.size_arguments(pipe, sides)
    is_limited = max_pixels is not None and max_pixels < image_sizes.USUAL_SIDE**2
    if is_limited and takes(pipe, hf_private.AUTO_RESIZE):  # Kontext's input becomes a megapixel
        arguments[hf_private.AUTO_RESIZE] = False
    if "generator" in arguments:
        arguments["generator"] = _generator(arguments["generator"])
    return arguments


def can_batch(pipe: Any, arguments: Mapping[str, Any]) -> bool:
    """Whether such calls can be joined. An editor with no strength reads a list as references."""
    return "image" not in arguments or takes(pipe, "strength")


def batch_key(arguments: Mapping[str, Any]) -> Hashable:
    """Return what the calls of one pipeline must have in common to be joined."""
    return tuple(
        (name, None if name in _PER_IMAGE else arguments[name]) for name in sorted(arguments)
    )


def batch_arguments(
    calls: Sequence[Mapping[str, Any]], seeds: Sequence[int] | None = None
) -> dict[str, Any]:
    """Join calls of one `batch_key` into one. Seeds given here get new generators each time."""
    if seeds is not None:
        calls = [{**call, "generator": _generator(s)} for call, s in zip(calls, seeds, strict=True)]
    first = dict(calls[0])
    if len(calls) == 1:
        return first
    return first | {name: [call[name] for call in calls] for name in _PER_IMAGE if name in first}


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)


class _Translator:
    """The steps of `call_arguments` that can refuse, for one pipeline and one wording."""

    def __init__(self, pipe: Any, wording: Wording) -> None:
        self._pipe, self._wording, self._defaults = pipe, wording, defaults_of(pipe)

    def renamed(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields that are set, under the pipeline's names for them."""
        given = {field: value for field, value in request.items() if value is not None}
        if (scale := given.pop("guidance_scale", None)) is not None:
            name = guidance.scale_name(self._pipe)
            if given.setdefault(name, scale) != scale:
                raise self._refusal(f"takes guidance_scale as {name}; drop one", "guidance_scale")
        return {self._parameter(field): value for field, value in given.items()}

    def check_parameters(self, arguments: Mapping[str, Any]) -> None:
        if "prompt" in self._defaults and "prompt" not in arguments:
            raise self._refusal(f"needs a prompt; pass {self._field('prompt')}", "prompt")
        for name in arguments:
            if name not in self._defaults:
                raise self._refusal(f"takes no {self._field(name) or name}; drop it", name)
        for name, default in self._defaults.items():
            if default is REQUIRED and name not in arguments:
                raise HotplateError(
                    f"{self._wording.model(self._pipe)} needs {name!r}, which cannot be given "
                    "here; call it from Python after hotplate.accelerate(pipe)"
                )

    def with_guidance(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return guidance.guidance_arguments(self._pipe, arguments)
        except guidance.IgnoredArgument as error:
            field = self._field(error.argument)
            if error.unless and (scale := self._field(error.unless)):
                fault = f"ignores {field} without guidance; raise {scale}, or drop it"
            else:
                fault = f"is distilled and ignores {field}; drop it"
            raise self._refusal(fault, error.argument) from None

    def check_strength(self, arguments: Mapping[str, Any]) -> None:
        values = self._defaults | dict(arguments)
        steps, strength = values.get("num_inference_steps"), values.get("strength")
        if steps and strength is not None and steps * strength < 1:
            message = f"strength={strength} leaves none of {steps} steps to run; raise either"
            raise RequestError(message, self._field("strength"))

    def check_sides(self, sides: Mapping[str, int]) -> None:
        if not hasattr(self._pipe, "vae_scale_factor") or image_sizes.resizes_its_output(
            self._pipe
        ):
            return
        multiple = image_sizes.size_multiple(self._pipe)
        for name in (name for name, side in sides.items() if side % multiple):
            nearest = {n: max(1, round(side / multiple)) * multiple for n, side in sides.items()}
            remedy = f"use {self._wording.size(nearest)}"
            raise self._refusal(f"draws sides that are multiples of {multiple}; {remedy}", name)

    def _parameter(self, field: str) -> str:
        names = _PARAMETERS.get(field, (field,))
        return next((name for name in names if name in self._defaults), names[0])

    def _field(self, parameter: str) -> str | None:
        return self._wording.field(self._pipe, parameter)

    def _refusal(self, fault: str, parameter: str) -> RequestError:
        return RequestError(f"{self._wording.model(self._pipe)} {fault}", self._field(parameter))
