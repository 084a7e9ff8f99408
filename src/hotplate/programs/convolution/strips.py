"""Cuts a batch of images into strips whose tiles fit in the processor's cache."""

import functools
from typing import NamedTuple

import torch

from hotplate.programs.allocation import LARGEST_HEAP_BLOCK
from hotplate.programs.convolution.tiles import Tile

_MOST_TILES = 176
_MOST_TILES_PER_THREAD = 24  # if that is more
# Each strip reads all transformed weights and makes three calls, which is worth so many tiles.
_COST_OF_A_STRIP = 8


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
    input_tables: tuple[torch.Tensor, ...]  # the last arguments of `transform_input`
    # For `transform_output`: the rows among those of all images, with -1 for those that overhang.
    rows: torch.Tensor
    zeros: torch.Tensor  # as many


def strip_size(geometry: Geometry, tile: Tile, channels: int, is_video: bool) -> tuple[int, int]:
    """Return the images and the rows of tiles in each strip."""
    rows, columns = geometry.tiles(tile)
    # With more channels there are more weights to read for each strip, and they need more tiles.
    most = max(channels, _MOST_TILES, _MOST_TILES_PER_THREAD * torch.get_num_threads())
    # oneDNN allocates the products itself.
    most = min(most, LARGEST_HEAP_BLOCK // (4 * channels * tile.points**2))
    if is_video:
        return geometry.images, _cheapest_part(rows, columns * geometry.images, most)
    if rows * columns > most:
        return 1, _cheapest_part(rows, columns, most)
    return _cheapest_part(geometry.images, rows * columns, most), rows


@functools.lru_cache(256)
def strips(geometry: Geometry, tile: Tile, images: int, tile_rows: int) -> list[Strip]:
    """Cover all images with strips of the given size. The last overlaps the one before it.

    oneDNN lays a weight out for one size of strip. For another it may convert it in every call,
    which takes twenty times as long as the strip.
    """
    (rows, columns), (height, _) = geometry.tiles(tile), geometry.output_sides
    # One more than the tiles read. Rows of even length would compete for the same cache sets.
    length = (tile.step * columns + 2) | 1
    sources, column_mask = _padded(-geometry.padding, length, geometry.width)
    found = []
    for first in _starts(rows, tile_rows):
        start = tile.step * first - geometry.padding
        row_sources, row_mask = _padded(start, tile.step * tile_rows + 2, geometry.height)
        tiles = column_mask.new_empty(tile_rows, columns)
        tables = row_sources, sources, row_mask[:, None] * column_mask, tiles
        own = _range(tile.size * first, tile.size * (first + tile_rows)).view(tile_rows, tile.size)
        for image in _starts(geometry.images, images):
            among_all = _range(image, image + images)[:, None, None] * height + own
            written = torch.where(own < height, among_all, -1)
            found.append(Strip(slice(image, image + images), tables, written, written * 0))
    return found


@functools.lru_cache(256)
def _cheapest_part(total: int, tiles_in_one: int, most_tiles: int) -> int:
    """Return how many of `total` rows or images to put in a strip."""
    return min(
        range(1, max(1, min(total, most_tiles // tiles_in_one)) + 1),
        key=lambda part: -(-total // part) * (part * tiles_in_one + _COST_OF_A_STRIP),
    )


def _starts(total: int, part: int) -> list[int]:
    return [min(start, total - part) for start in range(0, total, part)]


def _padded(start: int, length: int, side: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return for each position the nearest one inside `side`, and 1 if it is inside."""
    positions = _range(start, start + length)
    inside = positions.clamp(0, side - 1)
    return inside, (inside == positions).float()


def _range(start: int, end: int) -> torch.Tensor:
    return torch.arange(start, end, device="cpu")
