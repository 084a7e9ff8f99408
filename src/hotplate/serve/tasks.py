"""One pipeline as the server calls it: what a request becomes, and how a batch is drawn."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from hotplate.hf import loading
from hotplate.hf.loading import guidance, image_sizes
from hotplate.serve.config import Model
from hotplate.serve.errors import ApiError
from hotplate.serve.images import Canvas, Pixels
from hotplate.serve.request import ImageRequest

_SETTINGS = {
    "num_inference_steps",
    "guidance_scale",
    "true_cfg_scale",
    "strength",
    "negative_prompt",
}


@dataclass(frozen=True)
class Drawing:
    """The arguments of one image. Images whose `shared` are equal can be drawn in one call."""

    shared: tuple[tuple[str, Any], ...]
    own: dict[str, Any]
    seed: int
    size: tuple[int, int] | None  # the width and height that were asked for

    @property
    def picture_bytes(self) -> int:
        """Pillow keeps four bytes for a pixel in colour."""
        pictures = (each for each in self.own.values() if isinstance(each, Image.Image))
        return sum(each.width * each.height * (1 if each.mode == "L" else 4) for each in pictures)


class Task:
    """Text to image, image to image, or inpainting."""

    def __init__(self, pipe: Any, most_pixels: int) -> None:
        self.pipe, self._most_pixels = pipe, most_pixels
        self.defaults = loading.defaults_of(pipe)

    def drawing(
        self, request: ImageRequest, model: Model, size: tuple[int, int], canvas: Canvas | None
    ) -> Drawing:
        """What the pipeline would refuse or ignore is refused here, before it waits."""
        given = self._arguments(model, request.model) | self._arguments(request, request.model)
        try:
            given = guidance.guidance_arguments(self.pipe, given)
        except guidance.Ignored as error:
            message = f"{request.model!r} is distilled and ignores {error.argument}; drop it"
            if error.unless:
                message = (
                    f"{request.model!r} ignores {error.argument} without guidance; "
                    f"raise {error.unless}, or drop it"
                )
            raise ApiError(400, message, error.argument) from None
        if "strength" in self.defaults:
            _check_steps(self.defaults | given)
        own = {"prompt": request.prompt}
        if "negative_prompt" in given:
            own["negative_prompt"] = given.pop("negative_prompt")
        pictures = {"image": canvas.image, "mask_image": canvas.mask} if canvas else {}
        pictures = {name: picture for name, picture in pictures.items() if picture is not None}
        if "width" in self.defaults:  # the others go by the image
            given |= image_sizes.size_arguments(self.pipe, *size)
        if "_auto_resize" in self.defaults and self._most_pixels < image_sizes.USUAL_SIDE**2:
            given["_auto_resize"] = False  # or Kontext would enlarge the upload past the limit
        asked = size if request.size or model.size else None
        return Drawing(tuple(sorted(given.items())), own | pictures, request.seed, asked)

    def _arguments(self, source: ImageRequest | Model, model: str) -> dict[str, Any]:
        """The settings in `source`, under the pipeline's names for them."""
        given = source.model_dump(include=_SETTINGS, exclude_none=True)
        if (scale := given.pop("guidance_scale", None)) is not None:
            name = guidance.scale_name(self.pipe)
            if given.setdefault(name, scale) != scale:
                message = f"for {model!r}, guidance_scale stands for {name}; drop one"
                raise ApiError(400, message, "guidance_scale")
        for name in given.keys() - self.defaults.keys():
            raise ApiError(400, f"{model!r} takes no {name}; drop it", name)
        return given

    def can_batch(self, drawing: Drawing) -> bool:
        # An editor that has no strength takes a list of images as references for one picture.
        return "image" not in drawing.own or "strength" in self.defaults

    def draw(
        self, drawings: Sequence[Drawing], on_step: Callable[[float], None]
    ) -> list[Pixels | ApiError]:
        """Return each image, or what is wrong with it. `on_step` gets the share that is done."""
        rows = [d.own | {"generator": torch.Generator().manual_seed(d.seed)} for d in drawings]
        own = rows[0] if len(rows) == 1 else {name: [row[name] for row in rows] for name in rows[0]}
        shared = dict(drawings[0].shared)
        steps = (self.defaults | shared).get("num_inference_steps") or 1

        def stepped(step: int, *_: Any) -> None:
            on_step((step + 1) / (getattr(self.pipe, "num_timesteps", None) or steps))

        def on_step_end(pipe: Any, step: int, timestep: Any, tensors: Any) -> Any:
            stepped(step)
            return tensors

        if "callback_on_step_end" in self.defaults:
            shared["callback_on_step_end"] = on_step_end
        elif "callback" in self.defaults:
            shared["callback"] = stepped
        output = self.pipe(**shared, **own, output_type="pt")
        images, flagged = output[0].float(), loading.flagged_images(output)
        finite = images.isfinite().flatten(1).all(1).tolist()
        pixels = (images.clamp(0, 1) * 255).round().to(torch.uint8).permute(0, 2, 3, 1)
        return [
            _fault(drawings[index], each, finite[index], index in flagged) or each
            for index, each in enumerate(pixels.cpu().numpy())
        ]


def _fault(drawing: Drawing, pixels: Pixels, is_finite: bool, is_flagged: bool) -> ApiError | None:
    height, width, _ = pixels.shape
    if is_flagged:
        message = "the model's safety checker refused the image; change the prompt or the seed"
        return ApiError(400, message, "prompt", "content_policy_violation")
    if not is_finite:
        advice = "lower the scales, or serve the model in bf16 or fp32"
        return ApiError(500, f"the image is not finite; {advice}", code="not_finite")
    if drawing.size not in (None, (width, height)):
        return ApiError(400, f"the model cannot draw that size; use size {width}x{height}", "size")
    return None


def _check_steps(arguments: dict[str, Any]) -> None:
    steps, strength = arguments["num_inference_steps"], arguments["strength"]
    if steps * strength < 1:
        message = f"strength={strength} leaves none of {steps} steps to run; raise either"
        raise ApiError(400, message, "strength")
