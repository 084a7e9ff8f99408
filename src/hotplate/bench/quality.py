"""How close an output is to its reference."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotplate.bench.results import Figures
from hotplate.bench.settings import Settings

EQUAL_DB = 100


def same_image_db(settings: Settings) -> int:
    """In 16 bits, another batch size or kernel rounds every product differently."""
    return 50 if settings.dtype.itemsize == 4 else 25


def distance(output: NDArray[Any], reference: NDArray[Any]) -> float:
    """Relative to the reference's norm."""
    return float(np.linalg.norm(output - reference) / np.linalg.norm(reference))


def strength(output: NDArray[Any], reference: NDArray[Any]) -> float:
    """How much of the reference is in the output. Unrelated noise does not count."""
    return float(np.vdot(output, reference) / np.vdot(reference, reference))


def image_db(image: NDArray[Any], reference: NDArray[Any]) -> float:
    """The PSNR of two 8-bit images, or 0 if their sizes differ."""
    if image.shape != reference.shape:
        return 0
    return psnr(*(each.reshape(1, 1, -1) / 255 for each in (image, reference)))["psnr_db"]


def psnr(images: NDArray[Any], reference: NDArray[Any]) -> Figures:
    """Both have the shape (draws, images, values), with values from 0 to 1."""
    squared = np.square(images - reference).mean(2).clip(min=10 ** (-EQUAL_DB / 10))
    decibels = -10 * np.log10(squared)
    return {"psnr_db": float(decibels.mean()), "worst_psnr_db": float(decibels.min())}


def relative_error(outputs: NDArray[Any], reference: NDArray[Any]) -> Figures:
    """The root mean square over inputs, as calibration counts it, and then the mean over draws."""
    squared = np.square(outputs - reference).sum(2) / np.square(reference).sum(2)
    return {"error": float(np.sqrt(squared.mean(1)).mean())}
