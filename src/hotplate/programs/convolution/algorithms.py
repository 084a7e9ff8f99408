"""Chooses how to convolve, from shapes alone, so that one seed always gives one image.

Each algorithm takes the weight in a form of its own. So choosing a form chooses the algorithm.
"""

import functools
import math
from collections.abc import Sequence

import torch

from hotplate.programs.convolution import direct, winograd
from hotplate.programs.convolution.strips import Geometry
from hotplate.programs.convolution.tiles import TILES, Tile
from hotplate.programs.convolution.transforms import LANES
from hotplate.torch_private import cpu_rounding
from hotplate.weights.derived import Derivation

# With fewer, the transforms take most of what the matmuls save.
_FEWEST_CHANNELS = 64

# Costs are in the multiply-adds that a matmul does in the same time, as measured with AVX2.
_READING_A_WEIGHT = 10
_TRANSFORMING_A_VALUE = 40
_TRANSFORMING_A_WEIGHT = 250
_CALLING_THE_KERNELS = 10_000_000
# A tile is worth its memory at these shares of the direct cost, and of a smaller tile's.
_OF_DIRECT, _OF_SMALLER_TILE = 0.7, 0.93


def usable_tiles(weight_shape: Sequence[int], dtype: torch.dtype, doubles: bool) -> list[Tile]:
    """Return the tiles that such a convolution may use at some size, smallest first."""
    is_wide = all(each >= _FEWEST_CHANNELS and each % LANES == 0 for each in weight_shape[:2])
    # The transforms magnify rounding errors, so matmuls with fewer digits would spoil the image.
    is_precise = dtype == torch.float32 and not cpu_rounding("conv")
    if not (is_wide and is_precise and direct.has_onednn(dtype)):
        return []
    return [tile for tile in TILES if tile.doubles == doubles]


def forms(
    weight_shape: tuple[int, ...],
    dtype: torch.dtype,
    image_shape: tuple[int, ...],
    padding: int,
    doubles: bool,
) -> list[Derivation]:
    """Return the forms of a weight that are worth having for such images, fastest first."""
    switches = torch.get_num_threads(), direct.has_onednn(dtype), cpu_rounding("conv")
    return _forms(weight_shape, dtype, image_shape, padding, doubles, switches)


@functools.lru_cache(1024)
def _forms(
    weight_shape: tuple[int, ...],
    dtype: torch.dtype,
    image_shape: tuple[int, ...],
    padding: int,
    doubles: bool,
    switches: object,  # what else the result depends on
) -> list[Derivation]:
    (outputs, inputs, *kernel_frames, _, _), is_video = weight_shape, len(image_shape) == 5
    batch, _, *frames, height, width = image_shape
    geometry = Geometry(frames[0] if is_video else batch, height, width, padding, doubles)
    read = batch * math.prod(frames)
    written = batch * (frames[0] - kernel_frames[0] + 1 if is_video else 1)
    pairs = outputs * inputs * math.prod(kernel_frames)  # the weights for each tap or point

    taps = 16 if doubles else 9
    pixels = (height + 1) * (width + 1) if doubles else math.prod(geometry.output_sides)
    best_if_not_kept = taps * pairs * (written * pixels + _READING_A_WEIGHT)
    most = _OF_DIRECT * best_if_not_kept
    how = image_shape, padding, doubles
    found = [
        Derivation(direct.prepared, how, taps * pairs * dtype.itemsize, is_optional=not doubles)
    ]
    for tile in usable_tiles(weight_shape, dtype, doubles):
        points, tiles = tile.points**2, math.prod(geometry.tiles(tile))
        cost = points * pairs * (written * tiles + _READING_A_WEIGHT) + _CALLING_THE_KERNELS
        cost += points * tiles * (read * inputs + written * outputs) * _TRANSFORMING_A_VALUE
        if cost < most:
            anew = cost + points * pairs * _TRANSFORMING_A_WEIGHT
            arguments = tile, *winograd.strip_shape(geometry, tile, max(inputs, outputs), is_video)
            nbytes, pays = points * pairs * dtype.itemsize, anew < best_if_not_kept
            found.append(Derivation(winograd.transformed, arguments, nbytes, pays_each_call=pays))
            most, best_if_not_kept = _OF_SMALLER_TILE * cost, min(anew, best_if_not_kept)
    return found[::-1]


def tile_of(weight: torch.Tensor, outputs: int, inputs: int) -> Tile | None:
    """Return the tile for which a weight was transformed, or None if it was not."""
    if weight.shape[-1] != 1:
        return None
    return next(t for t in TILES if winograd.rows_of(t, outputs, inputs) == weight.shape[0])
