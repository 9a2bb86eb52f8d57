"""Shading a matte plane that fills the frame. Its light varies slowly, so it is computed on a coarse grid."""

import math

import numpy as np
from numpy import float32, int32

from toughen.core.jit import compile_kernel
from toughen.render.shading import (
    BLOCK_END,
    BLOCK_SIZE,
    DIFFUSE,
    HALF,
    LIGHTING_WEIGHT,
    NX,
    ONE,
    RED,
    STRIDE,
    TEXEL_X,
    TEXEL_Y,
    WHITE,
    ZERO,
    U,
    V,
    X,
    Y,
    Z,
    accumulate_lighting,
    fetch_corners,
    interpolate_channel,
)

# The grid has about this many cells along the frame, which makes a cell smaller than a texel of a shadow map.
_GRID_SIZE = 56


@compile_kernel
def shade_backdrop(
    framebuffer: np.ndarray,
    attributes: np.ndarray,
    texture: np.ndarray,
    ambient: np.ndarray,
    lights: np.ndarray,
    shadow_maps: np.ndarray,
    shadow_views: np.ndarray,
    exposure: float,
) -> None:
    """Overwrite `framebuffer` with a surface that has `is_backdrop`. The arguments are those of `shade_pixels`."""
    height, width = framebuffer.shape
    cell_size = max(1, round(min(height, width) / _GRID_SIZE))
    block, texels = np.zeros(BLOCK_END, float32), np.empty(4 * STRIDE, int32)
    grid_height, grid_width = (height - 1) // cell_size + 2, (width - 1) // cell_size + 2

    # A gain is the factor from a texel to its pixel. Both are encoded as square roots of linear values.
    gains = np.empty((3, grid_height * grid_width), float32)
    row = column = 0
    for start in range(0, gains.shape[1], BLOCK_SIZE):
        count = min(BLOCK_SIZE, gains.shape[1] - start)
        for i in range(count):
            block[U + i], block[V + i] = column, row
            row, column = (row, column + 1) if column + 1 < grid_width else (row + 1, 0)
        for offset in (X, Y, Z, NX, NX + STRIDE, NX + 2 * STRIDE):
            origin, x_slope, y_slope = _fit_plane(attributes, offset, height, width)
            x_step, y_step, values = x_slope * float32(cell_size), y_slope * float32(cell_size), block[offset:]
            for i in range(count):
                values[i] = origin + x_step * block[U + i] + y_step * block[V + i]
        accumulate_lighting(block, count, ambient, lights, shadow_maps, shadow_views)
        for channel in range(3):
            albedo, weight = (
                attributes[0, RED // STRIDE + channel] * float32(exposure),
                attributes[0, LIGHTING_WEIGHT // STRIDE],
            )
            diffuse, values = block[DIFFUSE + channel * STRIDE :], gains[channel, start:]
            for i in range(count):
                values[i] = math.sqrt(max(albedo * (ONE + weight * (diffuse[i] - ONE)), ZERO))

    row_gains = np.empty((grid_height, 3, (grid_width - 1) * cell_size), float32)
    for row in range(grid_height):
        for channel in range(3):
            nodes, values = gains[channel, row * grid_width :], row_gains[row, channel]
            for phase in range(cell_size):
                fraction = float32(phase / cell_size)
                for cell in range(grid_width - 1):
                    values[np.uintp(cell * cell_size + phase)] = nodes[cell] + fraction * (
                        nodes[cell + 1] - nodes[cell]
                    )

    u_origin, u_x_slope, u_y_slope = _fit_plane(attributes, U, height, width)
    v_origin, v_x_slope, v_y_slope = _fit_plane(attributes, V, height, width)
    texture_height, texture_width = float32(texture.shape[0]), float32(texture.shape[1])
    for row in range(height):
        cell, fraction = row // cell_size, float32(row % cell_size / cell_size)
        u_start, v_start = u_origin + u_y_slope * float32(row), v_origin + v_y_slope * float32(row)
        for start in range(0, width, BLOCK_SIZE):
            count, pixels = min(BLOCK_SIZE, width - start), framebuffer[row, start:]
            for i in range(count):
                block[TEXEL_X + i] = (u_start + u_x_slope * float32(int32(start + i))) * texture_width
                block[TEXEL_Y + i] = (v_start + v_x_slope * float32(int32(start + i))) * texture_height
                pixels[i] = 0
            fetch_corners(block, count, texture, texels)
            for channel in range(3):
                upper, lower = row_gains[cell, channel, start:], row_gains[cell + 1, channel, start:]
                for i in range(count):
                    level = interpolate_channel(block, texels, i, 8 * channel)
                    level = min(level * (upper[i] + fraction * (lower[i] - upper[i])), WHITE)
                    pixels[i] |= int32(int32(level + HALF) << int32(8 * channel))


@compile_kernel
def _fit_plane(attributes: np.ndarray, offset: int, height: int, width: int) -> tuple[float32, float32, float32]:
    """Return the first pixel's value of the attribute at the block `offset`, and its change per pixel in x and y."""
    corners = attributes[:, offset // STRIDE]
    x_slope, y_slope = (corners[1] - corners[0]) / float32(width), (corners[2] - corners[0]) / float32(height)
    return corners[0] + HALF * (x_slope + y_slope), x_slope, y_slope
