"""Winograd's F(4×4, 3×3) for frozen weights. Its fixed transforms are several times as fast as `winograd`'s.

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", give the matrices.
"""

import numpy as np
import torch
from torch import Tensor

from toughen.core.jit import compile_inlined_kernel, compile_kernel
from toughen.core.simd import NARROW_WIDTH, SimdVector, load_vector, make_narrow_zeros, store_vector

_STEP, _POINT_COUNT = 4, 6
_WEIGHT_MATRIX = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
# Enough rows for a matrix product to run at full speed, and few enough to stay in cache.
_MIN_TILES_PER_CHUNK = 64


def transform_filters(weight: Tensor) -> Tensor:
    """Return the filters (36, in channels, out channels) for `weight` (out channels, in channels, 3, 3) on the CPU."""
    transform = torch.from_numpy(np.kron(_WEIGHT_MATRIX, _WEIGHT_MATRIX).astype(np.float32))
    return (transform @ weight.detach().permute(2, 3, 1, 0).reshape(9, -1)).view(len(transform), -1, len(weight))


def convolve_3x3(images: Tensor, filters: Tensor, bias: Tensor) -> Tensor:
    """Compute `conv2d(images, weight, bias, padding=1)`, with a relative error of a few parts in 100,000.

    Args:
        images: float32 (N, in channels, H, W) on the CPU. Both channel counts are multiples of `NARROW_WIDTH`.
        filters: The result of `transform_filters(weight)`.
        bias: float32 (out channels,).

    Returns:
        The output (N, out channels, H, W), in the channels-last layout.
    """
    image_count, in_channels, height, width = images.shape
    inputs = images.detach().permute(0, 2, 3, 1).contiguous()
    outputs = inputs.new_empty(image_count, height, width, len(bias))
    tile_count = -(-height // _STEP) * -(-width // _STEP)
    chunk_length = -(-image_count // max(1, image_count * tile_count // _MIN_TILES_PER_CHUNK))
    # An odd row count keeps the 36 matrices from competing for the same cache sets.
    tiles = inputs.new_zeros(len(filters), chunk_length * tile_count | 1, in_channels)
    products = inputs.new_empty(*tiles.shape[:2], len(bias))
    for input_chunk, output_chunk in zip(inputs.split(chunk_length), outputs.split(chunk_length), strict=True):
        _transform_inputs(input_chunk.numpy(), tiles.numpy())
        _transform_outputs(torch.bmm(tiles, filters, out=products).numpy(), bias.detach().numpy(), output_chunk.numpy())
    # A detached tensor is not a view, so the next layer may modify it in place.
    return outputs.permute(0, 3, 1, 2).detach()


@compile_inlined_kernel
def _apply_input_matrix(d: tuple[SimdVector, ...]) -> tuple[SimdVector, ...]:
    even, odd, half_even, half_odd = d[4] - d[2] * 4, d[3] - d[1] * 4, d[4] - d[2], (d[3] - d[1]) * 2
    first, last = d[0] * 4 - d[2] * 5 + d[4], d[1] * 4 - d[3] * 5 + d[5]
    return first, even + odd, even - odd, half_even + half_odd, half_even - half_odd, last


@compile_inlined_kernel
def _apply_output_matrix(m: tuple[SimdVector, ...]) -> tuple[SimdVector, ...]:
    even, odd, outer_even, outer_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return m[0] + even + outer_even, odd + outer_odd * 2, even + outer_even * 4, odd + outer_odd * 8 + m[5]


@compile_inlined_kernel
def _load_points(source: np.ndarray, offset: int, stride: int) -> tuple[SimdVector, ...]:
    like = make_narrow_zeros()
    return (
        load_vector(like, source, offset),
        load_vector(like, source, offset + stride),
        load_vector(like, source, offset + 2 * stride),
        load_vector(like, source, offset + 3 * stride),
        load_vector(like, source, offset + 4 * stride),
        load_vector(like, source, offset + 5 * stride),
    )


@compile_inlined_kernel
def _store_points(values: tuple[SimdVector, ...], target: np.ndarray, offset: int, stride: int) -> None:
    for index in range(len(values)):
        store_vector(values[index], target, offset + index * stride)


@compile_kernel
def _transform_inputs(images: np.ndarray, tiles: np.ndarray) -> None:
    """Write the transformed tiles of `images` (N, H, W, C) to `tiles` (36, at least the tile count, C)."""
    image_count, height, width, channel_count = images.shape
    column_count, row_length, matrix_size = -(-width // _STEP), width * channel_count, tiles[0].size
    padded_length, like = (column_count * _STEP + 2) * channel_count, make_narrow_zeros()
    # The six image rows of a row of tiles, padded with zeros, and their vertical transform.
    rows = np.zeros((_POINT_COUNT, padded_length), np.float32)
    transformed = np.empty_like(rows)
    tile_offset = 0
    for image_index in range(image_count):
        for top in range(-1, height - 1, _STEP):
            for row in range(_POINT_COUNT):
                is_inside, start = 0 <= top + row < height, (image_index * height + top + row) * row_length
                for offset in range(0, row_length, NARROW_WIDTH):
                    value = load_vector(like, images, start + offset) if is_inside else like
                    store_vector(value, rows, row * padded_length + channel_count + offset)
            for offset in range(0, padded_length, NARROW_WIDTH):
                points = _apply_input_matrix(_load_points(rows, offset, padded_length))
                _store_points(points, transformed, offset, padded_length)
            for row in range(_POINT_COUNT):
                for column in range(column_count):
                    source = row * padded_length + column * _STEP * channel_count
                    target = row * _POINT_COUNT * matrix_size + tile_offset + column * channel_count
                    for offset in range(0, channel_count, NARROW_WIDTH):
                        points = _apply_input_matrix(_load_points(transformed, source + offset, channel_count))
                        _store_points(points, tiles, target + offset, matrix_size)
            tile_offset += column_count * channel_count


@compile_kernel
def _transform_outputs(tiles: np.ndarray, bias: np.ndarray, images: np.ndarray) -> None:
    """Write the inverse transform of `tiles`, plus `bias`, to `images`. The shapes are as in `_transform_inputs`."""
    image_count, height, width, channel_count = images.shape
    column_count, row_length, matrix_size = -(-width // _STEP), width * channel_count, tiles[0].size
    padded_length, like = column_count * _STEP * channel_count, make_narrow_zeros()
    transformed = np.empty((_POINT_COUNT, padded_length), np.float32)
    tile_offset = 0
    for image_index in range(image_count):
        for top in range(0, height, _STEP):
            for row in range(_POINT_COUNT):
                for column in range(column_count):
                    source = row * _POINT_COUNT * matrix_size + tile_offset + column * channel_count
                    target = row * padded_length + column * _STEP * channel_count
                    for offset in range(0, channel_count, NARROW_WIDTH):
                        points = _apply_output_matrix(_load_points(tiles, source + offset, matrix_size))
                        _store_points(points, transformed, target + offset, channel_count)
            tile_offset += column_count * channel_count
            for pixel_offset in range(0, row_length, channel_count):
                for offset in range(0, channel_count, NARROW_WIDTH):
                    points = _apply_output_matrix(_load_points(transformed, pixel_offset + offset, padded_length))
                    for row in range(_STEP):
                        if top + row < height:
                            target = (image_index * height + top + row) * row_length + pixel_offset + offset
                            store_vector(points[row] + load_vector(like, bias, offset), images, target)
