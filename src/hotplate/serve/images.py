"""Decoding uploaded images and masks, and encoding the images that go back."""

import base64
import contextlib
import io
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from hotplate.serve.errors import ApiError

Pixels = NDArray[np.uint8]  # height, width, channels

_FORMATS = ("PNG", "JPEG", "WEBP")
_SHORTEST_SIDE = 64
_HALF = 128
_LONGEST_SIDES = {"webp": 16383, "jpeg": 65500}


@dataclass(frozen=True)
class Canvas:
    """What an edit starts from. The mask is white where it may paint."""

    image: Image.Image
    mask: Image.Image | None

    def fitted(self, size: tuple[int, int]) -> "Canvas":
        """Scale to cover `size`, and crop the rest."""
        image = ImageOps.fit(self.image, size, Image.Resampling.LANCZOS)
        return Canvas(image, self.mask and ImageOps.fit(self.mask, size, Image.Resampling.BILINEAR))


def read_canvas(image_file: bytes, mask_file: bytes | None, max_pixels: int) -> Canvas:
    """Decode an edit's files. As at OpenAI, the mask's or else the image's transparency counts."""
    image = _decode(image_file, "image", max_pixels)
    if mask_file is None:
        mask = _transparent_part(image)
    else:
        drawn = _decode(mask_file, "mask", max_pixels)
        if not math.isclose(drawn.width / drawn.height, image.width / image.height, rel_tol=0.02):
            shapes = f"{drawn.width}x{drawn.height} and the image {image.width}x{image.height}"
            raise ApiError(400, f"the mask is {shapes}; give them the same shape", "mask")
        mask = _transparent_part(drawn) or _white_part(drawn)
    if image.mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return Canvas(image, mask)


def _decode(file: bytes, name: str, max_pixels: int) -> Image.Image:
    too_large = ApiError(413, f"the {name} has more than {max_pixels} pixels; scale it down", name)
    try:
        image: Image.Image = Image.open(io.BytesIO(file), formats=_FORMATS)
        if image.width * image.height > max_pixels:  # known from the header alone
            raise too_large
        image.load()
        with contextlib.suppress(Exception):  # viewers show a picture whose EXIF is damaged
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("RGBA" if image.has_transparency_data else "RGB")
    except ApiError:
        raise
    except Image.DecompressionBombError as error:
        raise too_large from error
    except Exception as error:  # each decoder has errors of its own
        message = f"the {name} is damaged or of another format; upload a PNG, JPEG or WebP file"
        raise ApiError(400, message, name, "invalid_image") from error


def _transparent_part(image: Image.Image) -> Image.Image | None:
    if image.mode != "RGBA":
        return None
    part = image.getchannel("A").point(lambda alpha: 255 * (alpha < _HALF))
    return part if part.getbbox() else None


def _white_part(mask: Image.Image) -> Image.Image:
    """Return the white part of an opaque mask, which is diffusers' convention."""
    sample = np.asarray(mask.resize((64, 64), Image.Resampling.NEAREST))[..., :3]
    is_coloured = np.ptp(sample, axis=-1).max() > _HALF // 2
    part = mask.convert("L").point(lambda grey: 255 * (grey >= _HALF))
    if is_coloured or not part.getbbox():
        advice = "make that part transparent, or white on black"
        raise ApiError(400, f"the mask marks nothing to paint; {advice}", "mask")
    return part


def nearest_size(size: tuple[int, int], multiple: int, max_pixels: int) -> tuple[int, int]:
    """Return a size that a model can draw, as near to an upload's as `max_pixels` allows."""
    scale = max(1, _SHORTEST_SIDE / min(size))
    scale = min(scale, math.sqrt(max_pixels / math.prod(size)))
    width, height = (max(1, round(side * scale) // multiple) * multiple for side in size)
    return width, height


def check_encodable(size: tuple[int, int], format: str) -> None:
    if max(size) > (longest := _LONGEST_SIDES.get(format, math.inf)):
        message = f"{format} holds sides of at most {longest} pixels; ask for png"
        raise ApiError(400, message, "output_format")


def encode(pixels: Pixels, format: str, quality: int) -> str:
    """Return an image's file in base64."""
    file = io.BytesIO()
    # Generated images are noisy: zlib's default level takes far longer and saves little.
    Image.fromarray(pixels).save(file, format, quality=quality, compress_level=1)
    return base64.b64encode(file.getbuffer()).decode()
