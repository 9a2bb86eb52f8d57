"""Triangulation of the polygonal faces of OBJ and PLY files."""

import mapbox_earcut
import numpy as np


def triangulate_polygons(corner_positions: np.ndarray, corner_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut convex polygons as fans, and concave ones by ear clipping. Both keep the winding order.

    Args:
        corner_positions: (C, 3), the corners of all polygons in order.
        corner_counts: (P,), the number of corners of each polygon. One with fewer than three is skipped.

    Returns:
        The triangles (T, 3) as indices into `corner_positions`, and the ascending polygon index (T,) of each.
    """
    starts = np.cumsum(corner_counts) - corner_counts
    blocks = [np.empty((0, 3), np.int64)]
    for count in np.unique(corner_counts[corner_counts >= 3]).tolist():
        corners = starts[corner_counts == count, None] + np.arange(count)
        if count == 3:
            blocks.append(corners)
            continue
        points = corner_positions[corners] - corner_positions[corners[:, :1]]
        next_points = np.roll(points, -1, axis=1)
        normals = np.cross(points, next_points).sum(axis=1)
        turns = np.einsum("pcd,pd->pc", np.cross(points - np.roll(points, 1, axis=1), next_points - points), normals)
        # A repeated corner has no turn, and may hide a reflex one.
        is_concave = (turns < 0).any(axis=1) | ((turns == 0).any(axis=1) & normals.any(axis=1))
        fan = [(0, index - 1, index) for index in range(2, count)]
        blocks.append(corners[~is_concave][:, fan].reshape(-1, 3))
        blocks += [corners[index, _clip_ears(points[index], normals[index])] for index in np.flatnonzero(is_concave)]
    triangles = np.concatenate(blocks)
    polygon_indices = np.searchsorted(starts, triangles[:, 0], side="right") - 1
    order = np.argsort(polygon_indices, stable=True)
    return triangles[order], polygon_indices[order]


def _clip_ears(points: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Return the (T, 3) triangles of the polygon `points` (C, 3), wound counterclockwise about `normal`."""
    projected_points = np.ascontiguousarray(np.delete(points, np.abs(normal).argmax(), axis=1))
    triangles = mapbox_earcut.triangulate_float64(projected_points, np.array([len(points)], np.uint32)).reshape(-1, 3)
    first, second, third = points[triangles.T]
    is_reversed = np.cross(second - first, third - first) @ normal < 0
    return np.where(is_reversed[:, None], triangles[:, ::-1], triangles)
