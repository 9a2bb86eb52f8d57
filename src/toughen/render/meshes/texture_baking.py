"""Baking of texture wrap modes and alpha masks into texels and triangles, since the renderer supports neither."""

import numpy as np
import trimesh
from PIL import Image

from toughen.render.meshes.submesh import Texture

MAX_TILE_COUNT = 16
# Triangles on the edge of a hole are subdivided down to this fraction of the object's diameter.
MIN_CUT_SIZE = 1 / 256
MAX_CUT_TRIANGLE_COUNT = 100_000

# The columns of a vertex table, which has one row per vertex.
POSITION = slice(0, 3)
UV = slice(3, 5)
COLOR = slice(5, 8)
OPACITY = 8
NORMAL = slice(9, 12)

IndexedMesh = tuple[np.ndarray, np.ndarray]
"""A vertex table, and the (T, 3) row indices of the triangles."""


def tile_texture(texture: Texture, mesh: IndexedMesh, max_size: int) -> tuple[np.ndarray, IndexedMesh]:
    """Repeat a texture over the UV range of a mesh, at most `MAX_TILE_COUNT` times along each axis.

    Args:
        texture: The texture and its wrap modes.
        mesh: The mesh that uses it.
        max_size: The maximum width and height of the result, in texels.

    Returns:
        The tiled texture, uint8 (H, W, 4), and the mesh with its UVs mapped onto that texture.
    """
    vertex_table, triangles = mesh
    is_clamped = np.array(texture.wrap_modes) == "clamp"
    if (np.ptp(vertex_table[:, UV], axis=0)[~is_clamped] > MAX_TILE_COUNT - 1).any():
        # Shift each triangle toward the origin by an even number of tiles, which also preserves mirrored tiles.
        corners = vertex_table[triangles]
        corners[..., UV] -= np.where(is_clamped, 0, corners[..., UV].min(axis=1, keepdims=True) // 2 * 2)
        vertex_table, triangles = _build_unshared_mesh(corners)
    uv = vertex_table[:, UV]
    uv_origin = np.where(is_clamped, 0, np.floor(uv.min(axis=0) + 1e-3))
    uv_range = np.where(is_clamped, 1, np.ceil(uv.max(axis=0) - uv_origin - 1e-3).clip(1))
    tile_counts = np.minimum(uv_range, MAX_TILE_COUNT).astype(int)
    max_tile_size = np.maximum(max_size // tile_counts, 2)
    image = texture.image
    if texture.is_nearest_filtered:
        magnification = np.maximum(max_tile_size // image.size, 1)
        image = image.resize((magnification * image.size).tolist(), Image.Resampling.NEAREST)
    tile_size = np.clip(image.size, 2, max_tile_size)
    texels = np.array(image.resize(tile_size.tolist(), Image.Resampling.HAMMING).convert("RGBA"))
    for axis, wrap_mode, first_tile, tile_count in zip((1, 0), texture.wrap_modes, uv_origin, tile_counts, strict=True):
        tiles = []
        for tile_index in range(tile_count):
            is_mirrored = wrap_mode == "mirror" and (first_tile + tile_index) % 2 != 0
            tiles.append(np.flip(texels, axis) if is_mirrored else texels)
        texels = np.concatenate(tiles, axis)
    vertex_table = vertex_table.copy()
    vertex_table[:, UV] = (uv - uv_origin) / uv_range
    return texels, (vertex_table, triangles)


def cut_alpha_holes(mesh: IndexedMesh, alpha: np.ndarray, alpha_cutoff: float) -> IndexedMesh:
    """Remove the transparent regions of a mesh, subdividing the triangles on their boundaries.

    Args:
        mesh: The mesh, with UVs from 0 to 1.
        alpha: The alpha channel of its texture, (H, W) from 0 to 255.
        alpha_cutoff: A region is removed where alpha times vertex opacity is below this value, from 0 to 1.

    Returns:
        The remaining triangles, which share no vertices.
    """
    vertex_table, triangles = mesh
    texture_size = np.array(alpha.shape[::-1])
    is_opaque = alpha * vertex_table[:, OPACITY].max() >= 255 * alpha_cutoff
    summed_area = np.pad(is_opaque.cumsum(axis=0).cumsum(axis=1), (1, 0))
    corners = vertex_table[triangles]
    finished_chunks: list[np.ndarray] = []
    while len(corners):
        corner_texels = np.floor(corners[..., UV] * texture_size).clip(0, texture_size - 1).astype(int)
        left, top = corner_texels.min(axis=1).T
        right, bottom = corner_texels.max(axis=1).T + 1
        opaque_counts = (
            summed_area[bottom, right] - summed_area[top, right] - summed_area[bottom, left] + summed_area[top, left]
        )
        has_transparent_texels = opaque_counts < (right - left) * (bottom - top)
        has_varying_opacity = np.ptp(corners[..., OPACITY], 1) > 0.05
        needs_subdivision = (opaque_counts > 0) & (has_transparent_texels | has_varying_opacity)
        needs_subdivision &= np.ptp(corners[..., POSITION], axis=1).max(axis=1) > MIN_CUT_SIZE
        triangle_count = sum(len(chunk) for chunk in finished_chunks) + len(corners)
        needs_subdivision &= triangle_count + 3 * needs_subdivision.sum() <= MAX_CUT_TRIANGLE_COUNT
        centroids = corners.mean(axis=1)
        x, y = np.floor(centroids[:, UV] * texture_size).clip(0, texture_size - 1).astype(int).T
        is_visible = alpha[y, x] * centroids[:, OPACITY] >= 255 * alpha_cutoff
        finished_chunks.append(corners[~needs_subdivision & is_visible])
        if not needs_subdivision.any():
            break
        vertex_table, triangles = trimesh.remesh.subdivide(*_build_unshared_mesh(corners[needs_subdivision]))[:2]
        corners = vertex_table[triangles]
    return _build_unshared_mesh(np.concatenate(finished_chunks))


def _build_unshared_mesh(corners: np.ndarray) -> IndexedMesh:
    """Return a mesh with one vertex for each row of `corners`, which is (T, 3, column count)."""
    return corners.reshape(-1, corners.shape[2]), np.arange(3 * len(corners)).reshape(-1, 3)
