"""The loops on either side of Winograd's matmuls, for a strip of whole rows of tiles.

Each transforms the two sides of a tile one after the other, which needs few registers and is quick
to build. Tables say which pixels to read, so that one kernel serves any batch, size and padding.
Channels come last, in blocks of `LANES`, which tells the compiler that no vector is partly filled.
"""

import torch

from hotplate.programs.convolution.tiles import Terms, Tile
from hotplate.torch_private import gather_unchecked

LANES = 16

# A minimax fit of tanh(x) / x as a ratio of polynomials in x², within 2e-8 up to the limit, where
# tanh is 1 in float32. torch's exponential is a call, around which every register is saved.
TANH_LIMIT = 9.0
_NUMERATOR = 1.31842e-08, 2.04718118e-05, 0.00348658068, 0.133731966, 0.999999906
_DENOMINATOR = 7.70265327e-07, 0.000327138346, 0.0258419745, 0.467064935, 1.0


def transform_input(
    tile: Tile,
    pixels: torch.Tensor,
    scale: torch.Tensor,
    shift: torch.Tensor,
    limit: torch.Tensor,
    rows: torch.Tensor,
    columns: torch.Tensor,
    mask: torch.Tensor,
    tiles: torch.Tensor,
) -> torch.Tensor:
    """Return the values at the points, as (images, rows, columns of tiles, points², channels).

    Args:
        pixels: Whole images.
        scale, shift: For each image and channel. A tile that doubles ignores them.
        limit: `TANH_LIMIT` to read SiLU of twice the scaled and shifted pixels, and 0 for no SiLU.
        rows, columns: Where each row and column of the padded strip is read.
        mask: 0 for its padding, and 1 elsewhere.
        tiles: Its shape is that of the strip in tiles.
    """
    padded = gather_unchecked(pixels, None, rows[:, None], columns)
    if not tile.doubles:
        padded = _silu_of_twice(padded * scale[:, None, None] + shift[:, None, None], limit)
    padded = padded * mask[..., None, None]
    vertical = tile.transform_input(_windows(tile, padded, 1, tiles.shape[0]))
    horizontal = tile.transform_input(_windows(tile, torch.stack(vertical, 2), 3, tiles.shape[1]))
    return torch.stack([each.transpose(2, 3) for each in horizontal], 4)


def transform_output(
    tile: Tile,
    products: torch.Tensor,
    bias: torch.Tensor,
    residual: torch.Tensor,
    residual_rows: torch.Tensor,
    rows: torch.Tensor,
    *results: torch.Tensor,
) -> None:
    """Write the strip's pixels into the result, with the bias and the residual added.

    Args:
        products: Laid out as the result of `transform_input`.
        bias: For each image and channel.
        residual_rows, rows: Where to read and write, by image, row of tiles and row in a tile.
        results: The rows of all images, once for each row in a tile. The compiler would give each
            write to one tensor a loop of its own.
    """
    horizontal = torch.stack(tile.transform_output(products.unbind(4)), 3).flatten(2, 3)
    columns = torch.arange(residual.shape[1], device="cpu")  # a slice would guard on its length
    points = [gather_unchecked(each, None, None, columns) for each in horizontal.unbind(3)]
    for index, pixels in enumerate(tile.transform_output(points)):
        added = gather_unchecked(residual, residual_rows[:, :, index])
        results[index].index_put_((rows[:, :, index],), pixels + bias[:, None, None] + added)


def _windows(tile: Tile, values: torch.Tensor, dim: int, count: int) -> Terms:
    """Split `dim` into `count` overlapping windows. Return a tensor for each place in a window."""
    shape, strides = list(values.shape), list(values.stride())
    shape[dim : dim + 1] = count, tile.window
    strides.insert(dim, tile.step * strides[dim])
    return values.as_strided(shape, strides).unbind(dim + 1)


def _silu_of_twice(half: torch.Tensor, limit: torch.Tensor) -> torch.Tensor:
    """SiLU(2h) is h + |h| tanh |h|."""
    size = half.abs()
    bounded = torch.where(size < limit, size, limit)
    square = bounded * bounded
    tanh = bounded * _polynomial(_NUMERATOR, square) / _polynomial(_DENOMINATOR, square)
    return half + size * tanh


def _polynomial(coefficients: tuple[float, ...], x: torch.Tensor) -> torch.Tensor:
    value = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        value = value * x + coefficient
    return value
