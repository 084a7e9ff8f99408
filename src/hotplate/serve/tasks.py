"""One pipeline as the server calls it: what a request becomes, and how a batch is drawn."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from hotplate.serve.config import Model
from hotplate.serve.errors import ApiError
from hotplate.serve.images import Canvas, Pixels
from hotplate.serve.request import ImageRequest

_SETTINGS = ("num_inference_steps", "guidance_scale", "true_cfg_scale", "strength")


@dataclass(frozen=True)
class Drawing:
    """The arguments of one image. Images whose `shared` are equal can be drawn in one call."""

    shared: tuple[tuple[str, Any], ...]
    own: dict[str, Any]
    seed: int

    @property
    def picture_bytes(self) -> int:
        """Pillow keeps four bytes for a pixel in colour."""
        pictures = (each for each in self.own.values() if isinstance(each, Image.Image))
        return sum(each.width * each.height * (1 if each.mode == "L" else 4) for each in pictures)


class Task:
    """Text to image, image to image, or inpainting."""

    def __init__(self, pipe: Any) -> None:
        self.pipe = pipe
        parameters = inspect.signature(pipe.__call__).parameters
        self.defaults = {name: parameter.default for name, parameter in parameters.items()}

    def drawing(
        self, request: ImageRequest, model: Model, size: tuple[int, int], canvas: Canvas | None
    ) -> Drawing:
        """What the pipeline would refuse or ignore is refused here, before it waits."""
        given = model.model_dump(include=set(_SETTINGS), exclude_none=True)
        given |= request.model_dump(include={*_SETTINGS, "negative_prompt"}, exclude_none=True)
        for name in given.keys() - self.defaults.keys():
            raise ApiError(400, f"{request.model!r} takes no {name}; drop it", name)
        if "true_cfg_scale" in self.defaults:
            self._settle_guidance(given, request.model)
        if "strength" in self.defaults:
            _check_steps(self.defaults | given)
        own = {"prompt": request.prompt}
        if "negative_prompt" in given:
            own["negative_prompt"] = given.pop("negative_prompt")
        pictures = {"image": canvas.image, "mask_image": canvas.mask} if canvas else {}
        pictures = {name: picture for name, picture in pictures.items() if picture is not None}
        if "width" in self.defaults:  # the others go by the image
            given |= {"width": size[0], "height": size[1]}
        return Drawing(tuple(sorted(given.items())), own | pictures, request.seed)

    def _settle_guidance(self, given: dict[str, Any], model: str) -> None:
        """FLUX and Qwen-Image guide only when they have both a scale and a negative prompt."""
        if self.defaults.get("guidance_scale") is None and "guidance_scale" in given:
            given.setdefault("true_cfg_scale", given.pop("guidance_scale"))  # as in `generate`
        if given.get("true_cfg_scale", 0) > 1:
            given.setdefault("negative_prompt", " ")
        elif given.get("negative_prompt") and (self.defaults | given)["true_cfg_scale"] <= 1:
            message = f"{model!r} ignores negative_prompt unless true_cfg_scale is above 1"
            raise ApiError(400, f"{message}; raise that, or drop it", "negative_prompt")

    def can_batch(self, drawing: Drawing) -> bool:
        # An editor that has no strength takes a list of images as references for one picture.
        return "image" not in drawing.own or "strength" in self.defaults

    def draw(
        self, drawings: Sequence[Drawing], on_step: Callable[[float], None]
    ) -> list[Pixels | None]:
        """None stands for an image that is not finite. `on_step` gets the share that is done."""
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
        images = self.pipe(**shared, **own, output_type="pt")[0].float()
        finite = images.isfinite().flatten(1).all(1).tolist()
        pixels = (images.clamp(0, 1) * 255).round().to(torch.uint8).permute(0, 2, 3, 1)
        return [p if ok else None for p, ok in zip(pixels.cpu().numpy(), finite, strict=True)]


def _check_steps(arguments: dict[str, Any]) -> None:
    steps, strength = arguments["num_inference_steps"], arguments["strength"]
    if steps * strength < 1:
        message = f"strength={strength} leaves none of {steps} steps to run; raise either"
        raise ApiError(400, message, "strength")
