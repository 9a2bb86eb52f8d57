"""Dense convolutions of stride 1 with a fraction of the multiplications.

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks". The tiles here are larger than theirs, which
leaves a relative error of a few parts in 100,000: a hundredth of bfloat16's.

Inside this module, images are (N, H, W, C), with C a multiple of `NARROW_WIDTH`. A transform multiplies each tile by a
small matrix along y and along x. Its result has one row for each pair of interpolation points, and each row starts
with an array (N, tile rows, tile columns, C). Tile (i, j) starts at pixel (i × step − margin, j × step − margin), and
pixels outside the image are zero.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from toughen.core.jit import compile_inlined_kernel, compile_kernel
from toughen.core.simd import (
    NARROW_WIDTH,
    WIDE_WIDTH,
    SimdVector,
    load_vector,
    make_narrow_zeros,
    make_wide_zeros,
    store_vector,
)

# Together with infinity, these interpolation points give the least error (Barabasz et al., "Error Analysis and
# Improving the Accuracy of Winograd Convolution for Deep Neural Networks").
_INTERPOLATION_POINTS = (0, 1, -1, 2, -0.5, 0.5, -2, -0.25, 4)
# Enough rows for a matrix product to run at full speed, and few enough to stay in cache.
_TILES_PER_CHUNK = 256
# Rows whose stride is a power of two would all map to the same few cache sets.
_ROW_PADDING = 80

_StridedRows = tuple[np.ndarray, int, int]
"""An array, the flat offset of the first row in it, and the stride between rows."""


class Winograd(torch.autograd.Function):
    """A convolution with an odd square kernel, padded to keep the input size and then cropped."""

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, output_size: tuple[int, int]) -> Tensor:
        """Convolve a batch.

        Args:
            context: The autograd context.
            images: float32 (N, in channels, H, W) on the CPU.
            weight: float32 (out channels, in channels, K, K).
            output_size: The number of rows and of columns to keep, at most (H, W).

        Returns:
            The output (N, out channels, *output_size).
        """
        context.tilings = _select_tilings(weight.shape[-1], output_size)
        input_tiling, weight_tiling, output_tiling = context.tilings
        inputs = _to_channels_last(images)
        filters = _TileBuffer.from_images(weight_tiling, _to_channels_last(weight)).matrices
        context.save_for_backward(inputs, filters)
        outputs = inputs.new_empty(len(inputs), *output_size, len(weight))
        for input_chunk, output_chunk in _iter_chunks(input_tiling, inputs, outputs):
            input_tiles = _TileBuffer.from_images(input_tiling, input_chunk).matrices
            output_tiles = _TileBuffer(output_tiling, len(input_chunk), len(weight))
            output_tiles.multiply(input_tiles, filters.mT).write_images(output_chunk)
            del output_tiles  # The next buffer can reuse this memory while it is in cache.
        # A detached tensor is not a view, so the next layer may modify it in place.
        return outputs.permute(0, 3, 1, 2).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        """Return the gradients of the images and the weight that `context` requires, from the output's `gradient`."""
        input_tiling, weight_tiling, output_tiling = context.tilings
        inputs, filters = context.saved_tensors
        needs_input_gradient, needs_weight_gradient, _ = context.needs_input_grad
        _, out_channels, in_channels = filters.shape
        input_gradient = torch.empty_like(inputs)
        filter_gradient = _TileBuffer(weight_tiling, out_channels, in_channels)
        chunks = _iter_chunks(input_tiling, inputs, _to_channels_last(gradient), input_gradient)
        for chunk_index, (input_chunk, gradient_chunk, input_gradient_chunk) in enumerate(chunks):
            gradient_tiles = _TileBuffer.from_images(output_tiling, gradient_chunk).matrices
            if needs_weight_gradient:
                input_tiles = _TileBuffer.from_images(input_tiling, input_chunk).matrices
                filter_gradient.multiply(gradient_tiles.mT, input_tiles, accumulate=chunk_index > 0)
                del input_tiles
            if needs_input_gradient:
                input_gradient_tiles = _TileBuffer(input_tiling, len(input_chunk), in_channels)
                input_gradient_tiles.multiply(gradient_tiles, filters).write_images(input_gradient_chunk)
                del input_gradient_tiles
        weight_gradient = inputs.new_empty(out_channels, weight_tiling.step, weight_tiling.step, in_channels)
        if needs_weight_gradient:
            filter_gradient.write_images(weight_gradient)
        return (
            input_gradient.permute(0, 3, 1, 2) if needs_input_gradient else None,
            weight_gradient.permute(0, 3, 1, 2) if needs_weight_gradient else None,
            None,
        )


class _Tiling(NamedTuple):
    """A grid of tiles, and the `matrix` (interpolation points, tile size) that transforms each tile."""

    matrix: np.ndarray
    step: int
    margin: int
    row_count: int
    column_count: int


class _TileBuffer:
    """The transformed tiles of `image_count` images. `matrices` is a view (points², tiles, C) of them."""

    def __init__(self, tiling: _Tiling, image_count: int, channel_count: int) -> None:
        self._tiling = tiling
        row_length = image_count * tiling.row_count * tiling.column_count * channel_count
        self._rows = torch.empty(len(tiling.matrix) ** 2, row_length + _ROW_PADDING)
        self.matrices = self._rows[:, :row_length].unflatten(1, (-1, channel_count))

    @classmethod
    def from_images(cls, tiling: _Tiling, images: Tensor) -> _TileBuffer:
        buffer = cls(tiling, len(images), images.shape[3])
        buffer._run_kernel(_transform_to_tiles, images)
        return buffer

    def multiply(self, left: Tensor, right: Tensor, accumulate: bool = False) -> _TileBuffer:
        """Store the batched product of `left` and `right`, or add it with `accumulate`, and return this buffer."""
        self.matrices.baddbmm_(left, right, beta=1 if accumulate else 0)
        return self

    def write_images(self, images: Tensor) -> None:
        self._run_kernel(_transform_from_tiles, images)

    def _run_kernel(self, kernel: Callable[..., None], images: Tensor) -> None:
        kernel(images.numpy(), self._tiling, self._rows.numpy())


def _to_channels_last(images: Tensor) -> Tensor:
    return images.detach().permute(0, 2, 3, 1).contiguous()


def _iter_chunks(tiling: _Tiling, *batches: Tensor) -> Iterator[tuple[Tensor, ...]]:
    chunk_count = max(1, round(len(batches[0]) * tiling.row_count * tiling.column_count / _TILES_PER_CHUNK))
    return zip(*(batch.chunk(chunk_count) for batch in batches), strict=True)


@functools.cache
def _select_tilings(kernel_size: int, output_size: tuple[int, int]) -> tuple[_Tiling, _Tiling, _Tiling]:
    """Return the tilings of the inputs, weights and outputs for the tile size that needs the fewest products."""

    def compute_grid_shape(step: int) -> tuple[int, int]:
        return math.ceil(output_size[0] / step), math.ceil(output_size[1] / step)

    def count_products(step: int) -> int:
        return math.prod(compute_grid_shape(step)) * (step + kernel_size - 1) ** 2

    # The count includes infinity. The last finite point doubles the error, so only kernels wider than 3 use it.
    max_point_count = len(_INTERPOLATION_POINTS) + 1 if kernel_size > 3 else len(_INTERPOLATION_POINTS)
    step = min(range(2, max_point_count - kernel_size + 2), key=count_products)
    point_count = step + kernel_size - 1

    def build_vandermonde(term_count: int) -> np.ndarray:
        """Return the matrix from a polynomial's `term_count` coefficients to its values at the points."""
        finite_rows = np.vander(_INTERPOLATION_POINTS[: point_count - 1], term_count, increasing=True)
        return np.vstack([finite_rows, np.eye(term_count)[-1]])

    matrices = np.linalg.inv(build_vandermonde(point_count)).T, build_vandermonde(kernel_size), build_vandermonde(step)
    input_matrix, weight_matrix, output_matrix = (np.ascontiguousarray(matrix, np.float32) for matrix in matrices)
    return (
        _Tiling(input_matrix, step, kernel_size // 2, *compute_grid_shape(step)),
        _Tiling(weight_matrix, kernel_size, 0, 1, 1),
        _Tiling(output_matrix, step, 0, *compute_grid_shape(step)),
    )


@compile_kernel
def _transform_to_tiles(images: np.ndarray, tiling: _Tiling, tiles: np.ndarray) -> None:
    """Fill `tiles` with the transformed tiles of `images`."""
    _, height, width, channels = images.shape
    matrix, step, margin, row_count, column_count = tiling
    point_count, tile_size = matrix.shape
    tile_stride = tiles.shape[1]
    scratch = np.empty(point_count * tile_size * channels, np.float32)
    for tile_index in range(len(images) * row_count * column_count):
        image_index = tile_index // (row_count * column_count)
        tile_row, tile_column = tile_index // column_count % row_count, tile_index % column_count
        top, left = tile_row * step - margin, tile_column * step - margin
        y0, y1, x0, x1 = max(0, -top), min(tile_size, height - top), max(0, -left), min(tile_size, width - left)
        image_offset = ((image_index * height + top + y0) * width + left + x0) * channels
        row_length = (x1 - x0) * channels
        image_rows = images, image_offset, width * channels
        _multiply_rows(matrix[:, y0:y1], image_rows, (scratch, 0, row_length), row_length, False)
        for point in range(point_count):
            tile_rows = tiles, point * point_count * tile_stride + tile_index * channels, tile_stride
            _multiply_rows(matrix[:, x0:x1], (scratch, point * row_length, channels), tile_rows, channels, False)


@compile_kernel
def _transform_from_tiles(images: np.ndarray, tiling: _Tiling, tiles: np.ndarray) -> None:
    """Fill `images` with the adjoint of `_transform_to_tiles`. Overlapping tiles are summed."""
    _, height, width, channels = images.shape
    matrix, step, margin, row_count, column_count = tiling
    point_count, tile_size = matrix.shape
    tile_stride = tiles.shape[1]
    scratch = np.empty(point_count * tile_size * channels, np.float32)
    tiles_overlap = tile_size > step
    for tile_index in range(len(images) * row_count * column_count):
        image_index = tile_index // (row_count * column_count)
        tile_row, tile_column = tile_index // column_count % row_count, tile_index % column_count
        if tiles_overlap and tile_row == 0 and tile_column == 0:
            images[image_index].fill(0)
        top, left = tile_row * step - margin, tile_column * step - margin
        y0, y1, x0, x1 = max(0, -top), min(tile_size, height - top), max(0, -left), min(tile_size, width - left)
        image_offset = ((image_index * height + top + y0) * width + left + x0) * channels
        row_length = (x1 - x0) * channels
        for point in range(point_count):
            tile_rows = tiles, point * point_count * tile_stride + tile_index * channels, tile_stride
            _multiply_rows(matrix.T[x0:x1], tile_rows, (scratch, point * row_length, channels), channels, False)
        image_rows = images, image_offset, width * channels
        _multiply_rows(matrix.T[y0:y1], (scratch, 0, row_length), image_rows, row_length, tiles_overlap)


@compile_inlined_kernel
def _multiply_rows(
    matrix: np.ndarray, source: _StridedRows, target: _StridedRows, row_length: int, accumulate: bool
) -> None:
    """Write `matrix @ source` to `target`, or add it with `accumulate`."""
    wide_length = row_length // WIDE_WIDTH * WIDE_WIDTH
    for column in range(0, wide_length, WIDE_WIDTH):
        _multiply_vector_column(make_wide_zeros(), matrix, source, target, column, accumulate)
    for column in range(wide_length, row_length, NARROW_WIDTH):
        _multiply_vector_column(make_narrow_zeros(), matrix, source, target, column, accumulate)


@compile_inlined_kernel
def _multiply_vector_column(
    zeros: SimdVector, matrix: np.ndarray, source: _StridedRows, target: _StridedRows, column: int, accumulate: bool
) -> None:
    """Do `_multiply_rows` for one SIMD vector of columns, which starts at `column` and has the width of `zeros`."""
    for i in range(matrix.shape[0]):
        target_offset = target[1] + i * target[2] + column
        total = load_vector(zeros, target[0], target_offset) if accumulate else zeros
        for j in range(matrix.shape[1]):
            total = total + matrix[i, j] * load_vector(zeros, source[0], source[1] + j * source[2] + column)
        store_vector(total, target[0], target_offset)
