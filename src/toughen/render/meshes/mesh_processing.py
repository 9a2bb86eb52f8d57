"""Conversion of submeshes to normalized surfaces, and simplification of those surfaces for small renders."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import trimesh
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from toughen.render.meshes.submesh import Submesh
from toughen.render.meshes.texture_baking import (
    COLOR,
    NORMAL,
    OPACITY,
    POSITION,
    UV,
    IndexedMesh,
    cut_alpha_holes,
    tile_texture,
)
from toughen.render.surface import WHITE_TEXTURE, Surface, compute_vertex_normals, pack_texture

BOUNDING_RADIUS = 0.5
# A scan has at least this many triangles, and a texture or this many colors. Its steep edges are noise, not creases.
MIN_SCAN_TRIANGLE_COUNT, MIN_SCAN_COLOR_COUNT = 5000, 64
# An edge is a crease if its faces meet at more than this many degrees. It is below the 30 of a common chamfer.
CREASE_ANGLE = 28
# A corner is flat-shaded if the cosine between its normal and its face's is at most this value, as at a cone's apex.
MIN_CORNER_COSINE = 0.8
MAX_SUBDIVIDED_TRIANGLE_COUNT = 20_000
# Perspective is applied per vertex, and would distort the texture along a longer edge.
MAX_EDGE_LENGTH = 0.2
# Vertices in different cells of a UV grid of this size may lie across a seam, so simplification does not merge them.
UV_GRID_SIZE = 16
# Normals that round to the same multiples of 1 / NORMAL_GRID_SIZE differ by less than CREASE_ANGLE.
NORMAL_GRID_SIZE = 4


@dataclass
class MeshSurface(Surface):
    """A surface of a mesh. If `has_creases`, vertices at one position may have different normals."""

    has_creases: bool = False


def build_surfaces(submeshes: list[Submesh], max_texture_size: int) -> Iterator[MeshSurface]:
    """Convert submeshes of any scale and origin to renderable surfaces.

    Args:
        submeshes: The submeshes of one file.
        max_texture_size: The maximum width and height of each texture, in texels.

    Yields:
        A surface for each submesh that is not fully transparent. Together they are centered, lie within
        `BOUNDING_RADIUS` of the origin, and have the file's +y axis up and its +z axis toward the camera.
    """
    points = np.concatenate([submesh.vertices[np.unique(submesh.triangles)] for submesh in submeshes])
    center = (points.min(axis=0) + points.max(axis=0)) / 2
    radius = np.linalg.norm(points - center, axis=1).max() or 1
    scale = np.array([1, -1, -1]) * BOUNDING_RADIUS / radius
    for submesh in submeshes:
        vertex_table = np.empty((len(submesh.vertices), OPACITY + 1))
        vertex_table[:, POSITION] = (submesh.vertices - center) * scale
        vertex_table[:, UV] = submesh.uv
        vertex_table[:, COLOR] = submesh.colors
        vertex_table[:, OPACITY:] = submesh.opacity
        # Submeshes may share one vertex array. Drop unused vertices, so that they do not extend the tiled UV range.
        used_indices, triangles = np.unique(submesh.triangles, return_inverse=True)
        has_creases = not _is_scan(submesh)
        vertex_table, triangles = _append_normals(vertex_table[used_indices], triangles.reshape(-1, 3), has_creases)
        while (
            len(triangles) < MAX_SUBDIVIDED_TRIANGLE_COUNT
            and _compute_max_edge_length(vertex_table[:, POSITION], triangles) > MAX_EDGE_LENGTH
        ):
            vertex_table, triangles = trimesh.remesh.subdivide(vertex_table, triangles)[:2]
        texture, alpha = WHITE_TEXTURE, np.full((1, 1), 255)
        if submesh.texture:
            mesh = vertex_table, triangles
            texels, (vertex_table, triangles) = tile_texture(submesh.texture, mesh, max_texture_size)
            texture, alpha = pack_texture(Image.fromarray(texels[..., :3])), texels[..., 3]
        if alpha.min() * vertex_table[:, OPACITY].min() < 255 * submesh.alpha_cutoff:
            vertex_table, triangles = cut_alpha_holes((vertex_table, triangles), alpha, submesh.alpha_cutoff)
        if len(triangles):
            vertices, normals, uv, colors = (
                vertex_table[:, columns].astype(np.float32) for columns in (POSITION, NORMAL, UV, COLOR)
            )
            yield MeshSurface(
                vertices, triangles.astype(np.int32), normals, texture, uv, colors, has_creases=has_creases
            )


def simplify_surface(surface: MeshSurface, grid_size: int) -> MeshSurface:
    """Reduce the triangle count by vertex clustering.

    Vertices are merged if they share a voxel and a UV cell, and their normals lie in the same hemisphere or, on a
    surface with creases, are nearly equal.

    Args:
        surface: A surface with per-vertex normals, UVs and colors.
        grid_size: The number of voxels across the object's diameter.

    Returns:
        A copy of `surface` with the merged vertices, and without the triangles that became degenerate.
    """
    assert surface.normals is not None
    voxels = np.floor(surface.vertices * grid_size).astype(int)
    _, voxel_indices = np.unique(voxels, axis=0, return_inverse=True)
    is_front_facing = surface.normals @ (0.48, 0.6, 0.64) > 0
    normal_cells = np.round(NORMAL_GRID_SIZE * surface.normals) if surface.has_creases else is_front_facing
    cluster_keys = np.column_stack([voxel_indices, np.floor(surface.uv * UV_GRID_SIZE), normal_cells])
    _, cluster_indices = np.unique(cluster_keys, axis=0, return_inverse=True)
    corner_voxels = voxel_indices[surface.triangles]
    is_nondegenerate = (corner_voxels != np.roll(corner_voxels, 1, axis=1)).all(axis=1)
    # Positions are averaged over the whole voxel, so that no cracks open between the clusters within it.
    voxel_centroids = _average_by_group(surface.vertices, voxel_indices)
    return replace(
        surface,
        vertices=_average_by_group(voxel_centroids[voxel_indices], cluster_indices),
        triangles=cluster_indices[surface.triangles[is_nondegenerate]].astype(np.int32),
        normals=_average_by_group(surface.normals, cluster_indices),
        uv=_average_by_group(surface.uv, cluster_indices),
        color=_average_by_group(surface.color, cluster_indices),
    )


def _is_scan(submesh: Submesh) -> bool:
    if len(submesh.triangles) < MIN_SCAN_TRIANGLE_COUNT:
        return False
    if submesh.texture is not None:
        return True
    colors = np.broadcast_to(submesh.colors, submesh.vertices.shape)
    return len(np.unique(colors[:: 1 + len(colors) // 4096], axis=0)) >= MIN_SCAN_COLOR_COUNT


def _append_normals(vertex_table: np.ndarray, triangles: np.ndarray, has_creases: bool) -> IndexedMesh:
    """Return the mesh with three normal columns appended to `vertex_table`, and its triangles facing outward."""
    points = vertex_table[:, POSITION].astype(np.float32)
    if np.linalg.det(points[triangles]).sum() < 0:  # A negative signed volume means reversed winding.
        triangles = triangles[:, ::-1]
    # UV seams duplicate vertices. Weld them, so that the seams do not show in the shading.
    unique_indices, welded_indices = trimesh.grouping.unique_rows(points, digits=6)
    welded_triangles = welded_indices[triangles].astype(np.int32)
    if not has_creases:
        normals = compute_vertex_normals(points[unique_indices], welded_triangles)[welded_indices]
        return np.hstack([vertex_table, normals]), triangles
    corner_normals = _compute_corner_normals(points[unique_indices], welded_triangles)
    corner_table = np.hstack([vertex_table[triangles.ravel()], corner_normals])
    unique_indices, corner_indices = trimesh.grouping.unique_rows(corner_table)
    return corner_table[unique_indices], corner_indices.reshape(-1, 3)


def _compute_corner_normals(points: np.ndarray, triangles: np.ndarray) -> np.ndarray:
    """Return (3T, 3): for each corner, the mean normal of the faces around its vertex that no crease separates."""
    corner_vertices = triangles.ravel()
    corners = np.arange(triangles.size, dtype=np.int32).reshape(-1, 3)
    face_normals = compute_vertex_normals(points[corner_vertices], corners)
    # Half-edge i runs from corner i to `next_corners[i]`. Sorting by vertex pair puts those of one edge side by side.
    next_corners = np.roll(corners, -1, axis=1).ravel()
    edges = np.sort(np.column_stack([corner_vertices, corner_vertices[next_corners]]), axis=1)
    order = np.lexsort(edges.T)
    order = order[face_normals[order].any(axis=1)]
    first, second = order[:-1], order[1:]
    is_smooth = (edges[first] == edges[second]).all(axis=1) & (corner_vertices[first] != corner_vertices[second])
    is_smooth &= (face_normals[first] * face_normals[second]).sum(axis=1) > np.cos(np.radians(CREASE_ANGLE))
    first, second = first[is_smooth], second[is_smooth]
    links = np.concatenate([first, next_corners[first]]), np.concatenate([next_corners[second], second])
    graph = coo_array((np.ones(len(links[0]), bool), links), shape=(triangles.size, triangles.size))
    fan_count, fan_indices = connected_components(graph, directed=False)
    fan_points = np.empty((fan_count, 3), np.float32)
    fan_points[fan_indices] = points[corner_vertices]
    normals = compute_vertex_normals(fan_points, fan_indices.astype(np.int32).reshape(-1, 3))[fan_indices]
    return np.where((normals * face_normals).sum(axis=1, keepdims=True) > MIN_CORNER_COSINE, normals, face_normals)


def _compute_max_edge_length(points: np.ndarray, triangles: np.ndarray) -> float:
    return float(np.linalg.norm(points[triangles] - points[np.roll(triangles, 1, axis=1)], axis=2).max())


def _average_by_group(values: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
    sums = np.column_stack([np.bincount(group_indices, column) for column in values.T])
    return (sums / np.bincount(group_indices)[:, None]).astype(np.float32)
