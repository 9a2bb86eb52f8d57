"""Geometric primitives: rotation matrices, boxes and triangulated grids."""

import functools
import math

import numpy as np

_AXES = np.eye(3, dtype=np.float32)
_SQUARE_CORNERS = ((-1, -1), (1, -1), (-1, 1), (1, 1))
# Each face of the unit cube has its own four vertices, so that it is flat-shaded.
_CUBE_VERTICES = np.array(
    [
        (sign * (_AXES[axis] + u * _AXES[axis - 2]) + v * _AXES[axis - 1]) / 2
        for axis in range(3)
        for sign in (1, -1)
        for u, v in _SQUARE_CORNERS
    ]
)
_CUBE_TRIANGLES = (4 * np.arange(6)[:, None, None] + [[0, 1, 2], [2, 1, 3]]).reshape(-1, 3).astype(np.int32)


def build_rotation_matrix(yaw: float, pitch: float) -> np.ndarray:
    """Build the rotation of an object that faces the camera.

    Args:
        yaw: Degrees toward the right of the image.
        pitch: Degrees upward.

    Returns:
        float32 (3, 3).
    """
    cos_yaw, sin_yaw = math.cos(math.radians(yaw)), math.sin(math.radians(yaw))
    cos_pitch, sin_pitch = math.cos(math.radians(pitch)), math.sin(math.radians(pitch))
    rows = (
        (cos_yaw, -sin_yaw * -sin_pitch, -sin_yaw * cos_pitch),
        (0, cos_pitch, sin_pitch),
        (sin_yaw, cos_yaw * -sin_pitch, cos_yaw * cos_pitch),
    )
    return np.array(rows, np.float32)


def compute_yaw_and_pitch(matrix: np.ndarray) -> tuple[float, float]:
    """Invert `build_rotation_matrix`.

    Args:
        matrix: A rotation (3, 3). Its roll is ignored.

    Returns:
        The yaw and pitch, in degrees, that give the same viewing direction.
    """
    x, y, z = matrix[:, 2].tolist()
    return math.degrees(math.atan2(-x, z)), math.degrees(math.atan2(y, math.hypot(x, z)))


def build_box(center: tuple[float, ...], size: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Build an axis-aligned box.

    Args:
        center: x, y and z.
        size: Width, height and depth.

    Returns:
        The vertices, float32 (24, 3), and the triangles, int32 (12, 3).
    """
    return _CUBE_VERTICES * np.array(size, np.float32) + np.array(center, np.float32), _CUBE_TRIANGLES


def build_grid_mesh(*grids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Triangulate grids of points into one mesh.

    Args:
        *grids: Points, each (rows, columns, 3).

    Returns:
        The vertices, float32 (V, 3), and the triangles, int32 (T, 3). The triangles are cached: do not modify them.
    """
    vertices = np.concatenate([grid.reshape(-1, 3) for grid in grids]).astype(np.float32)
    return vertices, _triangulate_grids(tuple(grid.shape[:2] for grid in grids))


def triangulate_grid(indices: np.ndarray) -> np.ndarray:
    """Split each cell of a grid into two triangles.

    Args:
        indices: Vertex indices (rows, columns).

    Returns:
        int32 (T, 3). The triangles face the camera if x increases along each row and y along each column.
    """
    top_left, top_right = indices[:-1, :-1], indices[:-1, 1:]
    bottom_left, bottom_right = indices[1:, :-1], indices[1:, 1:]
    corners = [top_left, bottom_left, top_right, top_right, bottom_left, bottom_right]
    return np.stack(corners, axis=-1).reshape(-1, 3).astype(np.int32)


@functools.cache
def _triangulate_grids(shapes: tuple[tuple[int, int], ...]) -> np.ndarray:
    triangles_per_grid, first_index = [], 0
    for row_count, column_count in shapes:
        indices = first_index + np.arange(row_count * column_count).reshape(row_count, column_count)
        triangles_per_grid.append(triangulate_grid(indices))
        first_index += row_count * column_count
    return np.concatenate(triangles_per_grid)
