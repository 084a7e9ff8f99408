"""Cuts a batch of images into strips whose tiles fit in the processor's cache."""

import functools
from typing import NamedTuple

import torch

from hotplate.programs.convolution.tiles import Tile

# Every strip reads all transformed weights, and makes three calls. These many tiles repay that.
_TILES = 128
_TILES_PER_THREAD = 16


class Geometry(NamedTuple):
    """The sizes of one convolution's input. A video's frames count as images."""

    images: int
    height: int
    width: int
    padding: int  # on each side, after any doubling
    doubles: bool

    @property
    def output_sides(self) -> tuple[int, int]:
        factor, margin = 1 + self.doubles, 2 * self.padding - 2
        return factor * self.height + margin, factor * self.width + margin

    def tiles(self, tile: Tile) -> tuple[int, int]:
        """Return the rows and columns of tiles that cover one output."""
        height, width = self.output_sides
        return -(-height // tile.size), -(-width // tile.size)


class Strip(NamedTuple):
    """Whole images, or some rows of tiles of one image or of all frames of a video."""

    images: slice
    output_rows: slice
    input_tables: tuple[torch.Tensor, ...]  # the last arguments of `transform_input`
    # For `transform_output`: the strip's rows among those of all images, and as many zeros.
    own_rows: torch.Tensor
    first_rows: torch.Tensor


def strip_size(geometry: Geometry, tile: Tile, is_video: bool) -> tuple[int, int]:
    """Return the images and the rows of tiles in the largest strip."""
    rows, columns = geometry.tiles(tile)
    wanted = max(_TILES, _TILES_PER_THREAD * torch.get_num_threads())
    if is_video:
        return geometry.images, _share(rows, wanted / (columns * geometry.images))
    if rows * columns > wanted:
        return 1, _share(rows, wanted / columns)
    return _share(geometry.images, wanted / (rows * columns)), rows


@functools.lru_cache(256)
def strips(geometry: Geometry, tile: Tile, images: int, tile_rows: int) -> list[Strip]:
    """Cover all images with strips of the given size."""
    (rows, columns), (height, _) = geometry.tiles(tile), geometry.output_sides
    # One more than the tiles read. Rows of even length would compete for the same cache sets.
    length = (tile.step * columns + 2) | 1
    sources, column_mask = _padded(-geometry.padding, length, geometry.width)
    found = []
    for first in range(0, rows, tile_rows):
        count = min(tile_rows, rows - first)
        start = tile.step * first - geometry.padding
        row_sources, row_mask = _padded(start, tile.step * count + 2, geometry.height)
        tiles = column_mask.new_empty(count, columns)
        tables = row_sources, sources, row_mask[:, None] * column_mask, tiles
        top, bottom = tile.size * first, min(tile.size * (first + count), height)
        for image in range(0, geometry.images, images):
            end = min(image + images, geometry.images)
            own = _range(image, end)[:, None] * height + _range(top, bottom)
            found.append(Strip(slice(image, end), slice(top, bottom), tables, own, own * 0))
    return found


def _share(total: int, wanted: float) -> int:
    """The size of the most nearly equal parts of `total` that are about `wanted` long."""
    return -(-total // max(1, round(total / wanted)))


def _padded(start: int, length: int, side: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return for each position the nearest one inside `side`, and 1 if it is inside."""
    positions = _range(start, start + length)
    inside = positions.clamp(0, side - 1)
    return inside, (inside == positions).float()


def _range(start: int, end: int) -> torch.Tensor:
    return torch.arange(start, end, device="cpu")
