"""Comparing the PNG files that different interfaces return."""

import base64
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hotplate.bench import quality


def files_in(answer: dict[str, Any]) -> list[bytes]:
    """The image files in an answer of the server."""
    return [base64.b64decode(item["b64_json"]) for item in answer["data"]]


def pixels(file: bytes) -> NDArray[Any]:
    return np.asarray(Image.open(io.BytesIO(file)))


def image_db(image: NDArray[Any], reference: NDArray[Any]) -> float:
    """The PSNR of two 8-bit images, or 0 if their sizes differ."""
    if image.shape != reference.shape:
        return 0
    return quality.psnr(image.ravel() / 255, reference.ravel() / 255)["psnr_db"]
