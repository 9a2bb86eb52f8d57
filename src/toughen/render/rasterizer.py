"""Vertex projection, depth-buffered scanline rasterization, and anti-aliasing of depth edges."""

import numpy as np
from numpy import float32, uint64

from toughen.core.jit import compile_exact_kernel
from toughen.core.simd import NARROW_WIDTH, load_vector, make_lane_indices, select_if_at_most, store_vector

FAR_DEPTH = 1e30
NO_TRIANGLE = -1
# In pixels: an upper bound on how far rounding errors can move an edge.
_ROUNDING_MARGIN = float32(0.01)


@compile_exact_kernel
def project_vertices(vertices: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Apply an affine transform to vertices.

    Args:
        vertices: (V, 3 or more). Only the first three columns are read.
        matrix: The affine transform (3, 4).

    Returns:
        float32 (V, 3).
    """
    points = np.empty((len(vertices), 3), float32)
    for index in range(len(vertices)):
        x, y, z = vertices[index, 0], vertices[index, 1], vertices[index, 2]
        for axis in range(3):
            points[index, axis] = matrix[axis, 0] * x + matrix[axis, 1] * y + matrix[axis, 2] * z + matrix[axis, 3]
    return points


@compile_exact_kernel
def rasterize_triangles(
    points: np.ndarray,
    triangles: np.ndarray,
    shape: tuple[int, int],
    depth_buffer: np.ndarray,
    triangle_ids: np.ndarray,
) -> None:
    """Write a triangle's depth and index at each pixel whose center it covers no farther than `depth_buffer`.

    There is no back-face culling. Every edge is interpolated from its upper end, so triangles that share an edge
    compute identical positions on it and leave no gap.

    Args:
        points: float32 (V, 3): pixel x, pixel y and depth.
        triangles: int32 (T, 3) indices into `points`.
        shape: The height and the width in pixels.
        depth_buffer: float32, flattened, with at least `NARROW_WIDTH` elements of padding. It is updated in place.
        triangle_ids: int32 indices into `triangles`, laid out and updated like `depth_buffer`.
    """
    (height, width), lanes = shape, make_lane_indices()
    # Vectors hold floats, so the indices are moved as their bits.
    id_bits, index_bits = triangle_ids.view(float32), np.arange(len(triangles)).astype(np.int32).view(float32)
    half = float32(0.5)
    for index in range(len(triangles)):
        top, middle, bottom = (uint64(triangles[index, 0]), uint64(triangles[index, 1]), uint64(triangles[index, 2]))
        if points[middle, 1] < points[top, 1]:
            top, middle = middle, top
        if points[bottom, 1] < points[middle, 1]:
            middle, bottom = bottom, middle
        if points[middle, 1] < points[top, 1]:
            top, middle = middle, top
        x0, y0, z0 = points[top, 0], points[top, 1], points[top, 2]
        x1, y1, z1 = points[middle, 0], points[middle, 1], points[middle, 2]
        x2, y2, z2 = points[bottom, 0], points[bottom, 1], points[bottom, 2]
        # Reject early: most triangles of a scan cover no pixel center, and much of a face's background is off-screen.
        if _find_first_pixel(y0, height) == _find_first_pixel(y2, height):
            continue
        min_x, max_x = min(x0, x1, x2) - _ROUNDING_MARGIN, max(x0, x1, x2) + _ROUNDING_MARGIN
        if _find_first_pixel(min_x, width) == _find_first_pixel(max_x, width):
            continue
        area = (x1 - x0) * (y2 - y0) - (x2 - x0) * (y1 - y0)
        if not 0 < abs(area) < FAR_DEPTH:
            continue
        z_per_x = ((z1 - z0) * (y2 - y0) - (z2 - z0) * (y1 - y0)) / area
        z_per_y = ((z2 - z0) * (x1 - x0) - (z1 - z0) * (x2 - x0)) / area
        long_slope = (x2 - x0) / (y2 - y0)
        for start_x, start_y, end_x, end_y in ((x0, y0, x1, y1), (x1, y1, x2, y2)):
            start_row, stop_row = _find_first_pixel(start_y, height), _find_first_pixel(end_y, height)
            if start_row >= stop_row:
                continue
            short_slope = (end_x - start_x) / (end_y - start_y)
            for row in range(start_row, stop_row):
                y = float32(row) + half
                long_x, short_x = x0 + (y - y0) * long_slope, start_x + (y - start_y) * short_slope
                row_z = z0 + (y - y0) * z_per_y
                long_column, short_column = _find_first_pixel(long_x, width), _find_first_pixel(short_x, width)
                column, stop_column = min(long_column, short_column), max(long_column, short_column)
                # Most spans are short, and an empty one costs less than a mispredicted branch.
                while True:
                    columns, offset = lanes + float32(column), row * width + column
                    depths = row_z + (columns + half - x0) * z_per_x
                    depths = select_if_at_most(columns, float32(stop_column - 1), depths, float32(np.inf))
                    old_depths, old_ids = load_vector(lanes, depth_buffer, offset), load_vector(lanes, id_bits, offset)
                    # Adding zero keeps LLVM from emitting a masked store, which is slow on AMD processors.
                    nearest_depths = select_if_at_most(depths, old_depths, depths, old_depths) + float32(0)
                    store_vector(nearest_depths, depth_buffer, offset)
                    store_vector(select_if_at_most(depths, old_depths, index_bits[index], old_ids), id_bits, offset)
                    column += NARROW_WIDTH
                    if column >= stop_column:
                        break


@compile_exact_kernel
def resolve_framebuffer(
    framebuffer: np.ndarray, depth_buffer: np.ndarray, edge_threshold: float, image: np.ndarray
) -> None:
    """Unpack `framebuffer` into `image`, and anti-alias depth edges with a 3×3 binomial filter.

    Args:
        framebuffer: int32 (H, W), packed as by `pack_texture`.
        depth_buffer: float32 (H, W).
        edge_threshold: A pixel is an edge if its absolute second differences of depth in x and y sum to more than this.
        image: The output, uint8 (3, H, W).
    """
    height, width = depth_buffer.shape
    for channel in range(3):
        plane, packed = image[channel].reshape(-1), framebuffer.reshape(-1)
        for index in range(len(packed)):
            plane[index] = packed[index] >> 8 * channel & 255
    curvature, threshold = np.empty(width, float32), float32(edge_threshold)
    for row in range(1, height - 1):
        above, current, below = depth_buffer[row - 1], depth_buffer[row], depth_buffer[row + 1]
        edge_count = np.int32(0)
        for left in range(width - 2):
            twice_center = current[left + 1] + current[left + 1]
            x_curvature = current[left] + current[left + 2] - twice_center
            y_curvature = above[left + 1] + below[left + 1] - twice_center
            curvature[left] = abs(x_curvature) + abs(y_curvature)
            edge_count = np.int32(edge_count + (curvature[left] > threshold))
        for left in range(width - 2 if edge_count else 0):
            if curvature[left] > threshold:
                # Red and blue share an accumulator. The initial values round the division by the total weight, 16.
                red_and_blue, green = 0x80008, 0x800
                for y in range(3):
                    for x in range(3):
                        pixel = framebuffer[uint64(row - 1 + y), uint64(left + x)]
                        weight = (1 + y % 2) * (1 + x % 2)
                        red_and_blue += (pixel & 0xFF00FF) * weight
                        green += (pixel & 0xFF00) * weight
                image[0, row, left + 1], image[2, row, left + 1] = red_and_blue >> 4 & 255, red_and_blue >> 20
                image[1, row, left + 1] = green >> 12


@compile_exact_kernel
def _find_first_pixel(position: float32, pixel_count: int) -> int:
    """Return the index of the first pixel whose center is at or after `position`, clamped to 0..`pixel_count`."""
    # Without fastmath, `min` and `max` take several instructions to handle NaN.
    center = position - float32(0.5)
    center = center if center > float32(0) else float32(0)
    return np.int64(np.ceil(center if center < float32(pixel_count) else float32(pixel_count)))  # type: ignore[return-value]
