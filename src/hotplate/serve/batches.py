"""Running one batch of images in a pipeline call, and checking each image that comes out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from hotplate.hf import calling
from hotplate.serve.errors import ApiError
from hotplate.serve.images import Pixels


@dataclass(frozen=True)
class ImageCall:
    """The pipeline call that would draw one image on its own."""

    pipe: Any
    arguments: dict[str, Any]  # without a generator, since a failed batch runs again
    seed: int
    size: tuple[int, int]
    requires_size: bool  # the request or the model's settings named it

    @property
    def upload_bytes(self) -> int:
        """The memory of its decoded image and mask. Pillow keeps four bytes for a colour pixel."""
        images = (each for each in self.arguments.values() if isinstance(each, Image.Image))
        return sum(each.width * each.height * (1 if each.mode == "L" else 4) for each in images)


def run_batch(
    calls: Sequence[ImageCall], on_step: Callable[[float], None]
) -> list[Pixels | ApiError]:
    """Return each image, or what is wrong with it. `on_step` gets the share that is done."""
    pipe = calls[0].pipe
    arguments = calling.batch_arguments([c.arguments for c in calls], [c.seed for c in calls])
    output = pipe(**arguments, **calling.step_callback(pipe, arguments, on_step), output_type="pt")
    finite, flagged = (
        output[0].isfinite().flatten(1).all(1).tolist(),
        calling.flagged_images(output),
    )
    return [
        _fault(calls[index], pixels, finite[index], index in flagged) or pixels
        for index, pixels in enumerate(calling.to_uint8(output[0]))
    ]


def _fault(call: ImageCall, pixels: Pixels, is_finite: bool, is_flagged: bool) -> ApiError | None:
    height, width, _ = pixels.shape
    if is_flagged:
        message = "the model's safety checker refused the image; change the prompt or the seed"
        return ApiError(400, message, "prompt", "content_policy_violation")
    if not is_finite:
        advice = "lower the scales, or serve the model in bf16 or fp32"
        return ApiError(500, f"the image is not finite; {advice}", code="not_finite")
    if call.requires_size and call.size != (width, height):
        return ApiError(400, f"the model cannot draw that size; use size {width}x{height}", "size")
    return None
