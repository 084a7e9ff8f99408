"""Metrics for how close an output is to its reference. Each returns the figures of a row."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotplate.bench.results import Figures
from hotplate.bench.settings import Settings

EQUAL_DB = 100  # the PSNR of equal images, which would be infinite


def error(output: NDArray[Any], reference: NDArray[Any], name: str = "error") -> Figures:
    """The distance between the two, relative to the reference's norm."""
    return {name: float(np.linalg.norm(output - reference) / np.linalg.norm(reference))}


def most_error(settings: Settings) -> float:
    """The largest `error` that another order of rounding explains."""
    if settings.weights != "float":
        return 0.25  # torchao's float8 rounds the activations too
    # A GPU's float32 convolutions round as 16 bits do.
    return 1e-4 if settings.dtype.itemsize == 4 and settings.device.type == "cpu" else 0.1


def strength(output: NDArray[Any], reference: NDArray[Any]) -> Figures:
    """How much of the reference is in the output. Unrelated noise does not count."""
    return {"strength": float(np.vdot(output, reference) / np.vdot(reference, reference))}


def psnr(images: NDArray[Any], reference: NDArray[Any]) -> Figures:
    """The mean and the lowest PSNR. The last axis holds one image's values, from 0 to 1."""
    squared = np.square(images - reference).mean(-1).clip(min=10 ** (-EQUAL_DB / 10))
    decibels = -10 * np.log10(squared)
    return {"psnr_db": float(decibels.mean()), "worst_psnr_db": float(decibels.min())}


def rms_error(outputs: NDArray[Any], reference: NDArray[Any]) -> Figures:
    """The root mean square of each input's relative error, which is what calibration bounds.

    The last two axes are inputs and values. Any before them is averaged over.
    """
    squared = np.square(outputs - reference).sum(-1) / np.square(reference).sum(-1)
    return {"error": float(np.sqrt(squared.mean(-1)).mean())}
