"""The transforms as shared kernels: two programs for each tile, which serve every convolution."""

import functools
from typing import Any

import torch

from hotplate.programs.convolution import tiles, transforms
from hotplate.programs.convolution.strips import Geometry, strips
from hotplate.programs.convolution.tiles import Tile
from hotplate.programs.convolution.transforms import LANES
from hotplate.programs.job import Argument
from hotplate.programs.shared_kernel import SharedKernel

_OPTIONS = {
    "assert_indirect_indexing": False,
    "cpp.enable_floating_point_contract_flag": "fast",  # fused multiply-adds
    # All terms of a transform belong in one loop, where they share their loads and sums.
    "max_fusion_size": 1000,
    "cpp.max_horizontal_fusion_size": 1000,
    "realize_reads_threshold": 1000,
    "realize_acc_reads_threshold": 1000,
    "realize_opcount_threshold": 10_000,
}
_CHANNELS = "blocks", LANES
# Small, so that the compiler shares several loops among the threads, not the outermost alone.
_EXAMPLES = {"images": 2, "tile rows": 2, "tile columns": 23, "blocks": 8, "width": 90}
_SAMPLE = Geometry(images=2, height=7, width=9, padding=1, doubles=False)
_SAMPLE_CHANNELS = 3, LANES


def _input_kernel(tile: Tile) -> SharedKernel:
    factors = _floats("images", *_CHANNELS)
    arguments = [
        _floats("images", "height", "width", *_CHANNELS),
        *(factors, factors, _floats(1)),
        *(_indices("rows"), _indices("columns"), _floats("rows", "columns")),
        _floats("tile rows", "tile columns"),
    ]
    examples = _EXAMPLES | {"height": 90, "rows": 14, "columns": 141}
    function = functools.partial(transforms.transform_input, tile)
    sample = functools.partial(_input_sample, tile)
    return SharedKernel(f"winograd-{tile}-input", function, arguments, examples, sample, _OPTIONS)


def _output_kernel(tile: Tile) -> SharedKernel:
    arguments = [
        _floats("images", "tile rows", "tile columns", tile.points, tile.points, *_CHANNELS),
        _floats("images", *_CHANNELS),
        _floats("residual rows", "width", *_CHANNELS),
        *[_indices("images", "tile rows", tile.size)] * 2,
        *[_floats("result rows", "width", *_CHANNELS)] * tile.size,
    ]
    examples = _EXAMPLES | {"residual rows": 90, "result rows": 91}
    function = functools.partial(transforms.transform_output, tile)
    sample = functools.partial(_output_sample, tile)
    return SharedKernel(f"winograd-{tile}-output", function, arguments, examples, sample, _OPTIONS)


def _input_sample(tile: Tile) -> list[torch.Tensor]:
    geometry, noise = _SAMPLE._replace(doubles=tile.doubles), _noise()
    (strip,) = strips(geometry, tile, geometry.images, geometry.tiles(tile)[0])
    pixels, scale, shift = noise(*geometry[:3]), noise(geometry.images), noise(geometry.images)
    limit = pixels.new_full((1,), transforms.TANH_LIMIT)
    return [4 * pixels, scale, shift, limit, *strip.input_tables]


def _output_sample(tile: Tile) -> list[torch.Tensor]:
    (rows, columns), images, noise = _SAMPLE.tiles(tile), _SAMPLE.images, _noise()
    products, count = (
        noise(images, rows, columns, tile.points, tile.points),
        images * rows * tile.size,
    )
    written = torch.arange(-1, count - 1, device="cpu").view(images, rows, tile.size)
    residual, *results = (noise(count, _SAMPLE.width) for _ in range(1 + tile.size))
    return [products, noise(images), residual, written // 2, written, *results]


def _noise() -> Any:
    how: Any = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float32}
    return lambda *shape: torch.randn(*shape, *_SAMPLE_CHANNELS, device="cpu", **how)


def _floats(*shape: int | str) -> Argument:
    return Argument(torch.float32, shape)


def _indices(*shape: int | str) -> Argument:
    return Argument(torch.int64, shape)


INPUT_KERNELS = {tile: _input_kernel(tile) for tile in tiles.TILES}
OUTPUT_KERNELS = {tile: _output_kernel(tile) for tile in tiles.TILES}
