"""Winograd's convolution: for each strip, a transform, a matmul at each point, and a transform.

The matmuls are one grouped convolution of oneDNN's, whose pixels are the tiles. Unlike `torch.bmm`
it takes prepacked weights, and uses AVX-512 on AMD's processors too. A video's frames are its rows,
so it sums over the kernel's frames as well.
"""

from typing import NamedTuple

import torch

from hotplate.programs.convolution.direct import NO_EPILOGUE
from hotplate.programs.convolution.kernels import INPUT_KERNELS, OUTPUT_KERNELS
from hotplate.programs.convolution.strips import Geometry, strip_size, strips
from hotplate.programs.convolution.tiles import Tile
from hotplate.programs.convolution.transforms import LANES, TANH_LIMIT
from hotplate.torch_private import onednn

_UNPADDED = (0, 0), (1, 1), (1, 1)  # padding, stride and dilation
# With more inputs in a group, oneDNN's kernel for AVX2 falls to a third of its speed.
_MOST_INPUTS = 2048
_LIMITS = {
    activates: torch.full((1,), TANH_LIMIT * activates, dtype=torch.float32, device="cpu")
    for activates in (False, True)
}


class Prologue(NamedTuple):
    """What happens to the pixels before the convolution."""

    scale: torch.Tensor | None  # this and the next are (images, channels), or both None
    shift: torch.Tensor | None
    activates: bool  # SiLU follows


def transformed(weight: torch.Tensor, tile: Tile, frames: int, tiles: int) -> torch.Tensor:
    """Return `weight` at the tile's points, prepacked for strips of so many frames and tiles."""
    outputs, inputs, parts = *weight.shape[:2], _parts(weight.shape[1])
    taps = weight.reshape(outputs, parts, -1, 9).transpose(0, 1).reshape(-1, 9)
    groups = tile.points**2 * parts
    values = (tile.kernel_matrix @ taps.T).view(groups * outputs, inputs // parts, -1, 1)
    image = 1, tile.points**2 * inputs, frames, tiles
    return onednn.pack_convolution(values, *_UNPADDED, groups, image)


def strip_shape(geometry: Geometry, tile: Tile, is_video: bool) -> tuple[int, int]:
    """Return the frames and tiles for which a weight should be `transformed`."""
    images, rows = strip_size(geometry, tile, is_video)
    tiles = rows * geometry.tiles(tile)[1]
    return (images, tiles) if is_video else (1, images * tiles)


def rows_of(tile: Tile, outputs: int, inputs: int) -> int:
    """Return the length of a `transformed` weight, by which its tile can be told."""
    return tile.points**2 * _parts(inputs) * outputs


def convolve(
    pixels: torch.Tensor,
    prologue: Prologue,
    weight: torch.Tensor,
    tile: Tile,
    padding: int,
    bias: torch.Tensor,
    residual: torch.Tensor | None,
    result: torch.Tensor,
    is_video: bool,
) -> None:
    """Fill `result`. Images are dense (images or frames, height, width, channels).

    `bias` is (images, channels), and `weight` is `transformed`.
    """
    images, height, width, inputs = pixels.shape
    geometry = Geometry(images, height, width, padding, tile.doubles)
    points, parts = tile.points, _parts(inputs)
    scale, shift = map(_in_blocks, _halved(prologue, pixels))
    pixels, bias, result = _in_blocks(pixels), _in_blocks(bias), _in_blocks(result)
    # Without a residual every row reads the same zeros, which stay in the cache.
    added = result.new_zeros(1, *result.shape[2:]) if residual is None else residual
    added = added.view(-1, *result.shape[2:])
    spread, gather, limit = INPUT_KERNELS[tile], OUTPUT_KERNELS[tile], _LIMITS[prologue.activates]
    how = *_UNPADDED, points**2 * parts, *NO_EPILOGUE

    for strip in strips(geometry, tile, *strip_size(geometry, tile, is_video)):
        own, tables = strip.images, strip.input_tables
        (values,) = spread(pixels[own], scale[own], shift[own], limit, *tables)
        values = values.view(1, images if is_video else 1, -1, points * points * inputs)
        values = onednn.convolution(values.movedim(3, 1), weight, None, *how)
        values = values.movedim(1, 3).view(
            -1, *tables[-1].shape, points, points, parts, *bias.shape[1:]
        )
        values = values.squeeze(5) if parts == 1 else values.sum(5)
        rows = strip.first_rows if residual is None else strip.own_rows
        if is_video:  # some rows of several frames are not one dense tensor
            for frame in range(len(values)):
                one = slice(frame, frame + 1)
                gather(values[one], bias[one], added, rows[one], result[one, strip.output_rows])
        else:
            gather(values, bias[own], added, rows, result[own, strip.output_rows])


def _halved(prologue: Prologue, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the scale and shift as the input transform takes them."""
    scale, shift, activates = prologue
    if scale is None or shift is None:
        shift = pixels.new_zeros(len(pixels), pixels.shape[3])
        scale = shift + 1
    return (scale * 0.5, shift * 0.5) if activates else (scale, shift)


def _parts(inputs: int) -> int:
    """Into how many groups the inputs at one point are split."""
    parts = 1
    while inputs // parts > _MOST_INPUTS and inputs % (2 * parts * LANES) == 0:
        parts *= 2
    return parts


def _in_blocks(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(*tensor.shape[:-1], -1, LANES)
