"""Winograd's convolution: for each strip, a transform, a matmul at each point, and a transform.

The matmuls are one grouped convolution of oneDNN's, whose pixels are the tiles. Unlike `torch.bmm`
it takes prepacked weights, and uses AVX-512 on AMD's processors too. A video's frames are its rows,
so it sums over the kernel's frames as well.
"""

import math
from typing import NamedTuple

import torch

from hotplate.programs import allocation
from hotplate.programs.convolution.direct import NO_EPILOGUE, UNPADDED
from hotplate.programs.convolution.kernels import INPUT_KERNELS, OUTPUT_KERNELS
from hotplate.programs.convolution.strips import Geometry, strip_size, strips
from hotplate.programs.convolution.tiles import Tile
from hotplate.programs.convolution.transforms import LANES, TANH_LIMIT
from hotplate.torch_private import cpu_rounding, onednn

# With more inputs in a group, oneDNN's kernel for AVX2 falls to a third of its speed.
_MOST_INPUTS = 2048
_COLUMNS_AT_ONCE = 2048  # whose products in float64 stay in the cache
_LIMITS = {
    activates: torch.full((1,), TANH_LIMIT * activates, dtype=torch.float32, device="cpu")
    for activates in (False, True)
}


class Prologue(NamedTuple):
    """What happens to the pixels before the convolution."""

    scale: torch.Tensor | None  # this and the next have a value for each image and channel
    shift: torch.Tensor | None
    activates: bool  # SiLU follows


def transformed(weight: torch.Tensor, tile: Tile, frames: int, tiles: int) -> torch.Tensor:
    """Return `weight` at the tile's points, prepacked for strips of so many frames and tiles."""
    outputs, inputs, parts = *weight.shape[:2], _parts(weight.shape[1])
    taps = weight.reshape(outputs, parts, -1, 9).transpose(0, 1).reshape(-1, 9)
    groups = tile.points**2 * parts
    values = _product(tile.kernel_matrix, taps.T).view(groups * outputs, inputs // parts, -1, 1)
    image = 1, tile.points**2 * inputs, frames, tiles
    return onednn.pack_convolution(values, *UNPADDED, groups, image)


def _product(matrix: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Multiply with all of float32's digits, whatever `torch.set_float32_matmul_precision` says."""
    result = allocation.empty(len(matrix), columns.shape[1])
    if not cpu_rounding("matmul"):
        return torch.mm(matrix, columns, out=result)
    for part, into in zip(*(t.split(_COLUMNS_AT_ONCE, 1) for t in (columns, result)), strict=True):
        into.copy_(torch.mm(matrix.double(), part.double()))
    return result


def strip_shape(geometry: Geometry, tile: Tile, channels: int, is_video: bool) -> tuple[int, int]:
    """Return the frames and tiles for which a weight should be `transformed`."""
    images, rows = strip_size(geometry, tile, channels, is_video)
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
    shape: tuple[int, ...],
) -> torch.Tensor:
    """Return the result, whose memory has `shape`, as (batch, channels, ...).

    `pixels` is dense, with its channels last. `bias` has a value for each channel, or for each
    image and channel. `weight` is `transformed`.
    """
    *_, images, height, width, inputs = pixels.shape  # a video's frames count as images
    is_video, limit = pixels.ndim == 5, _LIMITS[prologue.activates]
    geometry = Geometry(images, height, width, padding, tile.doubles)
    size = strip_size(geometry, tile, max(inputs, shape[-1]), is_video)
    scale, shift = map(_in_blocks, _halved(prologue, pixels))
    bias = _in_blocks(bias.expand(shape[-4], -1).contiguous())
    row = shape[-2], shape[-1] // LANES, LANES
    result = allocation.empty(math.prod(shape[:-2]) + 1, *row)  # the last row takes any overhang
    if residual is None:  # every row reads the same zeros, which stay in the cache
        added = result.new_zeros(1, *row)
    else:
        added = residual.movedim(1, -1).contiguous().view(-1, *row)

    for index, source in enumerate(_in_blocks(pixels) if is_video else [_in_blocks(pixels)]):
        results = [result[index * shape[-4] * shape[-3] :]] * tile.size
        for own, tables, rows, zeros in strips(geometry, tile, *size):
            (values,) = INPUT_KERNELS[tile](source[own], scale[own], shift[own], limit, *tables)
            values = _multiply(values, weight, is_video)
            if is_video:  # fewer frames come out than go in
                rows, zeros = rows[: len(values)], zeros[: len(values)]
            read = zeros if residual is None else rows
            OUTPUT_KERNELS[tile](values, bias[own], added, read, rows, *results)
            del values  # before the next strip's are allocated
    return result[:-1].view(shape).movedim(-1, 1)


def _multiply(values: torch.Tensor, weight: torch.Tensor, is_video: bool) -> torch.Tensor:
    """Take a strip from the input transform to the output transform."""
    images, *tiles, points, _, blocks, _ = values.shape
    parts = _parts(blocks * LANES)
    image = values.view(1, images if is_video else 1, -1, points**2 * blocks * LANES)
    how = *UNPADDED, points**2 * parts, *NO_EPILOGUE
    allocation.expect_large_blocks()
    products = onednn.convolution(image.permute(0, 3, 1, 2), weight, None, *how).permute(0, 2, 3, 1)
    images = products.shape[1] if is_video else images
    products = products.view(images, *tiles, points, points, -1, LANES)
    return products if parts == 1 else products.unflatten(5, (parts, -1)).sum(5)


def _halved(prologue: Prologue, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the scale and shift as the input transform takes them."""
    scale, shift, activates = prologue
    if scale is None or shift is None:
        shift = pixels.new_zeros(pixels.shape[-4], pixels.shape[-1])
        scale = shift + 1
    scale, shift = scale.flatten(1), shift.flatten(1)
    return (scale * 0.5, shift * 0.5) if activates else (scale, shift)


def _parts(inputs: int) -> int:
    """Into how many groups the inputs at one point are split."""
    parts = 1
    while inputs // parts > _MOST_INPUTS and inputs % (2 * parts * LANES) == 0:
        parts *= 2
    return parts


def _in_blocks(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(*tensor.shape[:-1], -1, LANES)
