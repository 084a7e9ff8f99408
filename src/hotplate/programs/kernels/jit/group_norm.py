# mypy: allow-untyped-decorators
"""Moments of chunks of pixels, their merger for each group, and the pass that applies them."""

import triton
import triton.language as tl

from hotplate.programs.kernels.jit.rows import activated, read


@triton.jit
def chunk_size(chunk: tl.tensor, chunk_pixels: tl.tensor, pixels: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.minimum(pixels - chunk * chunk_pixels, chunk_pixels), 0)


@triton.jit
def moments_kernel(
    MEANS: tl.tensor, SQUARES: tl.tensor, X: tl.tensor, pixels: tl.tensor, chunk_pixels: tl.tensor,
    CHANNELS: tl.constexpr, CHUNKS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    across = (CHANNELS + BLOCK_CHANNELS - 1) // BLOCK_CHANNELS
    channels = tl.program_id(0) % across * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    is_channel = channels < CHANNELS
    place = (tl.program_id(0) // across).to(tl.int64)
    image, chunk = place // CHUNKS, place % CHUNKS
    count = chunk_size(chunk, chunk_pixels, pixels).to(tl.int32)
    lanes = tl.arange(0, BLOCK_PIXELS)[:, None]
    pointers = X + (image * pixels + chunk * chunk_pixels + lanes) * CHANNELS + channels[None, :]

    # Sums are taken around the first tile's mean, since raw squares cancel badly.
    first = read(pointers, (lanes < count) & is_channel[None, :])
    pivot = tl.sum(first, 0) / tl.maximum(tl.minimum(count, BLOCK_PIXELS), 1)
    sums = tl.where(lanes < count, first - pivot[None, :], 0.0)
    squares = sums * sums
    for start in range(BLOCK_PIXELS, count, BLOCK_PIXELS):
        pointers += BLOCK_PIXELS * CHANNELS
        mask = (start + lanes < count) & is_channel[None, :]
        centred = tl.where(mask, read(pointers, mask) - pivot[None, :], 0.0)
        sums += centred
        squares += centred * centred

    total = tl.sum(sums, 0)
    drift = total / tl.maximum(count, 1)
    tl.store(MEANS + place * CHANNELS + channels, pivot + drift, is_channel)
    tl.store(SQUARES + place * CHANNELS + channels, tl.sum(squares, 0) - total * drift, is_channel)


@triton.jit
def coefficients_kernel(
    SCALE: tl.tensor, SHIFT: tl.tensor, MEANS: tl.tensor, SQUARES: tl.tensor,
    WEIGHT: tl.tensor, BIAS: tl.tensor, CHANNEL_OFFSET: tl.tensor,
    IMAGE_OFFSET: tl.tensor, offset_image: tl.tensor, pixels: tl.tensor, chunk_pixels: tl.tensor,
    EPS: tl.constexpr, GROUPS: tl.constexpr, WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    image = (tl.program_id(0) // GROUPS).to(tl.int64)
    channels = tl.program_id(0) % GROUPS * WIDTH + tl.arange(0, BLOCK)
    is_channel = tl.arange(0, BLOCK) < WIDTH
    chunks = tl.arange(0, CHUNKS).to(tl.int64)[:, None]
    counts = tl.where(is_channel[None, :], chunk_size(chunks, chunk_pixels, pixels), 0)
    counts = counts.to(tl.float32)
    places = (image * CHUNKS + chunks) * (GROUPS * WIDTH) + channels[None, :]

    # What is added to a whole channel moves its mean alone, so no pass over the pixels adds it.
    offset = tl.zeros((BLOCK,), tl.float32)
    if CHANNEL_OFFSET is not None:
        offset += read(CHANNEL_OFFSET + channels, is_channel)
    if IMAGE_OFFSET is not None:
        offset += read(IMAGE_OFFSET + image * offset_image + channels, is_channel)
    means = read(MEANS + places, counts > 0) + offset[None, :]
    count = tl.sum(tl.sum(counts, 1), 0)
    mean = tl.sum(tl.sum(means * counts, 1), 0) / count
    squares = read(SQUARES + places, counts > 0) + counts * (means - mean) * (means - mean)
    variance = tl.maximum(tl.sum(tl.sum(squares, 1), 0) / count, 0.0)

    scale = tl.zeros((BLOCK,), tl.float32) + tl.rsqrt(variance + EPS)
    if WEIGHT is not None:
        scale *= read(WEIGHT + channels, is_channel)
    shift = (offset - mean) * scale
    if BIAS is not None:
        shift += read(BIAS + channels, is_channel)
    tl.store(SCALE + image * (GROUPS * WIDTH) + channels, scale, is_channel)
    tl.store(SHIFT + image * (GROUPS * WIDTH) + channels, shift, is_channel)


@triton.jit
def affine_kernel(
    OUT: tl.tensor, X: tl.tensor, SCALE: tl.tensor, SHIFT: tl.tensor,
    pixels: tl.tensor, tiles: tl.tensor,
    KIND: tl.constexpr, CHANNELS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    across = (CHANNELS + BLOCK_CHANNELS - 1) // BLOCK_CHANNELS
    channels = tl.program_id(0) % across * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    tile = tl.program_id(0) // across
    image = (tile // tiles).to(tl.int64)
    pixel = (tile % tiles).to(tl.int64) * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)[:, None]
    offsets = (image * pixels + pixel) * CHANNELS + channels
    mask = (pixel < pixels) & (channels < CHANNELS)
    scale = read(SCALE + image * CHANNELS + channels, channels < CHANNELS)
    shift = read(SHIFT + image * CHANNELS + channels, channels < CHANNELS)
    x = activated(read(X + offsets, mask) * scale + shift, KIND)
    tl.store(OUT + offsets, x.to(OUT.dtype.element_ty), mask)
