"""Estimation of a cut-out's 3D shape from its colors and outline: a plane, an extruded box or an inflated solid."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage, sparse
from scipy.sparse.linalg import spsolve
from scipy.spatial import Delaunay
from skimage import measure
from skimage.morphology import convex_hull_image

from toughen.render.cutouts.template import MIN_VISIBLE_ALPHA
from toughen.render.primitives import build_grid_mesh
from toughen.render.surface import Surface, compute_vertex_normals

SHAPES = ("flat", "boxy", "round", "card")
PLANAR_SHAPES = ("flat", "card")
# In a drawing, this many color bins, each 16 levels wide, cover more than this fraction of the area.
DOMINANT_COLOR_COUNT = 4
MIN_DOMINANT_COLOR_FRACTION = 0.55
# Apart from its edges, where the local range exceeds this many levels, more than this fraction of a drawing is uniform.
EDGE_THRESHOLD = 24
MIN_UNIFORM_FRACTION = 0.47
# A character has at most this many counters: enclosed holes, as in 8 and B.
MAX_COUNTER_COUNT = 2
# A box fills more than this fraction of its bounding box. An ellipse fills 0.79.
MIN_BOX_FILL = 0.86
# An object is glass if more than this fraction of its area is translucent.
MIN_TRANSLUCENT_FRACTION = 0.15
# An object in a pile fills this fraction of its convex hull at least. At most this fraction of its area is print, where
# the local range exceeds this many levels.
MIN_PILE_SOLIDITY = 0.6
MAX_PILE_PRINT_FRACTION = 0.2
PRINT_EDGE_THRESHOLD = 90
# The depth of a box, as a fraction of its shorter side.
BOX_DEPTH_RATIO = 0.7
# The number of quads along each side of a flat cut-out.
PLANE_GRID_SIZE = 8
# Solids are built from a mask whose longest side has this many pixels. The two lengths below are in those pixels.
MASK_SIZE = 96
CONTOUR_TOLERANCE = 0.6
MAX_EDGE_LENGTH = 14


class _SolidGeometry(NamedTuple):
    """A mesh in the coordinates of the padded mask.

    Attributes:
        points: The (row, column) of each vertex.
        depths: The z coordinate of each vertex, as a fraction of the image's longest side.
        texture_points: The (row, column) at which each vertex samples the texture.
        triangles: Vertex indices (T, 3).
    """

    points: np.ndarray
    depths: np.ndarray
    texture_points: np.ndarray
    triangles: np.ndarray


def guess_shape(image: Image.Image) -> str:
    """Classify the shape of a cut-out.

    Args:
        image: The RGBA cut-out.

    Returns:
        "flat" if it consists of a few uniform colors, since an image of a solid always has some shading. Otherwise
        "boxy" if it nearly fills its bounding box, and "round" if not.
    """
    mask = compute_silhouette(image) > 0.5
    if not is_translucent(image) and has_uniform_colors(np.asarray(image)[..., :3], mask):
        return "flat"
    (bounding_box,) = ndimage.find_objects(mask.astype(np.uint8))
    return "boxy" if mask[bounding_box].mean() > MIN_BOX_FILL else "round"


def has_uniform_colors(colors: np.ndarray, mask: np.ndarray) -> bool:
    """Return whether `colors` (H, W, 3) consist of a few uniform colors within the non-empty `mask` (H, W)."""
    colors = colors.astype(int)
    histogram = np.bincount(colors[mask] // 16 @ (256, 16, 1))
    channel_ranges = ndimage.maximum_filter(colors, (3, 3, 1)) - ndimage.minimum_filter(colors, (3, 3, 1))
    local_ranges = channel_ranges.max(axis=2)[mask]
    uniform_fraction = (local_ranges <= 1).sum() / max(1, (local_ranges <= EDGE_THRESHOLD).sum())
    dominant_color_area = np.sort(histogram)[-DOMINANT_COLOR_COUNT:].sum()
    has_few_colors = dominant_color_area > MIN_DOMINANT_COLOR_FRACTION * mask.sum()
    return bool(has_few_colors and uniform_fraction > MIN_UNIFORM_FRACTION)


def is_translucent(image: Image.Image) -> bool:
    """Return whether a large part of the RGBA cut-out `image` is less than half opaque, like glass."""
    alpha = np.asarray(image.getchannel("A")) / 255
    translucent_area = ndimage.binary_erosion((alpha > MIN_VISIBLE_ALPHA) & (alpha <= 0.5), iterations=2).sum()
    return bool(translucent_area > MIN_TRANSLUCENT_FRACTION * (alpha > MIN_VISIBLE_ALPHA).sum() or alpha.max() <= 0.5)


def is_recognizable_in_pile(image: Image.Image) -> bool:
    """Return whether overlapping copies of the RGBA cut-out `image` still show what it is, as those of a fruit do.

    They do not if it is identified by its print, or by an outline with thin parts that other copies would hide.
    """
    scale = MASK_SIZE / max(image.size)
    small = image.resize((max(2, round(scale * image.width)), max(2, round(scale * image.height))))
    mask = np.asarray(small.getchannel("A")) > 127
    interior = ndimage.binary_erosion(mask, iterations=2)
    if not interior.any() or is_translucent(image) or mask.sum() < MIN_PILE_SOLIDITY * convex_hull_image(mask).sum():
        return False
    local_ranges = ndimage.morphological_gradient(np.asarray(small.convert("L")), 3)
    return bool((local_ranges[interior] > PRINT_EDGE_THRESHOLD).mean() < MAX_PILE_PRINT_FRACTION)


def compute_silhouette(image: Image.Image) -> np.ndarray:
    """Return the coverage (H, W) of the RGBA cut-out `image`, from 0 to 1. Glass covers a pixel fully."""
    alpha = np.asarray(image.getchannel("A")) / 255
    return (alpha > MIN_VISIBLE_ALPHA).astype(float) if is_translucent(image) else alpha


def build_cutout_surface(image: Image.Image, shape: str) -> Surface:
    """Build the mesh of a cut-out.

    Args:
        image: The RGBA cut-out.
        shape: One of `SHAPES`.

    Returns:
        An untextured surface, centered on the origin. The longest side of `image` has length 1, and `uv` runs from
        0 to 1 over `image`.
    """
    extent = np.array(image.size) / max(image.size)
    if shape in PLANAR_SHAPES:
        coordinates = np.linspace(0, 1, PLANE_GRID_SIZE + 1)
        x, y = np.meshgrid(coordinates, coordinates)
        positions, triangles = build_grid_mesh(np.dstack([x, y, np.zeros_like(x)]))
        uv, depths = positions[:, :2], positions[:, 2]
    else:
        mask_size = np.maximum(np.round(MASK_SIZE * extent), 4).astype(int)
        silhouette = Image.fromarray((255 * compute_silhouette(image)).round().astype(np.uint8))
        mask = np.asarray(silhouette.resize(mask_size.tolist(), Image.Resampling.BOX)) / 255
        # Without this normalization, a line thinner than one mask pixel would stay below the contour level.
        mask = np.pad(mask / mask.max(), 1)
        contours = [_simplify_contour(contour) for contour in measure.find_contours(mask, 0.5)]
        geometry = _extrude_mask(mask, contours, min(extent)) if shape == "boxy" else _inflate_mask(mask, contours)
        positions = (geometry.points[:, ::-1] - 0.5) / mask_size
        uv = (geometry.texture_points[:, ::-1] - 0.5) / mask_size
        depths, triangles = geometry.depths, geometry.triangles
    vertices = np.column_stack([(positions[:, :2] - 0.5) * extent, depths]).astype(np.float32)
    triangles = np.ascontiguousarray(triangles, np.int32)
    normals = compute_vertex_normals(vertices, triangles)
    uv = np.ascontiguousarray(uv, np.float32)
    return Surface(vertices, triangles, normals, uv=uv, color=np.ones_like(vertices), casts_shadow=shape != "flat")


def _inflate_mask(mask: np.ndarray, contours: list[np.ndarray]) -> _SolidGeometry:
    """Return a solid whose height is the square root of a solution to Poisson's equation. A disc gives a sphere."""
    front_points, front_triangles, outline_count = _triangulate_mask(mask, contours)
    is_inside = mask > 0.5
    row_operator, column_operator = (
        sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (length, length)) for length in mask.shape
    )
    laplacian = sparse.kronsum(column_operator, row_operator, "csr")[is_inside.ravel()][:, is_inside.ravel()]
    solution = np.zeros(mask.shape)
    solution[is_inside] = spsolve(laplacian.tocsc(), np.full(is_inside.sum(), 4.0))
    heights = np.sqrt(ndimage.map_coordinates(solution, front_points.T, order=1)) / MASK_SIZE
    heights[:outline_count] = 0
    # The back mirrors the front and shares its outline vertices, so that the shading has no crease there.
    back_offset = len(front_points) - outline_count
    back_triangles = np.where(front_triangles < outline_count, front_triangles, front_triangles + back_offset)[:, ::-1]
    points = np.concatenate([front_points, front_points[outline_count:]])
    depths = np.concatenate([-heights, heights[outline_count:]])
    return _SolidGeometry(points, depths, points, np.concatenate([front_triangles, back_triangles]))


def _extrude_mask(mask: np.ndarray, contours: list[np.ndarray], shorter_side: float) -> _SolidGeometry:
    """Return a prism. Its hidden faces repeat the texture of the front, as those of most packages do."""
    front_points, front_triangles, _ = _triangulate_mask(mask, contours)
    front_count = len(front_points)
    half_depth = BOX_DEPTH_RATIO * shorter_side / 2
    center = (np.array(mask.shape) - 1) / 2
    points = [front_points, front_points]
    texture_points = [front_points, front_points]
    depths = [np.full(front_count, -half_depth), np.full(front_count, half_depth)]
    triangles = [front_triangles, front_triangles[:, ::-1] + front_count]
    vertex_count = 2 * front_count
    for contour in contours:
        for start, end in zip(contour, np.roll(contour, -1, axis=0), strict=True):
            edge = np.array([start, end])
            is_vertical = abs(end[0] - start[0]) > abs(end[1] - start[1])
            # A vertical face shows the front's texture from left to right. A top or bottom face continues it.
            near_scale, far_scale = ((1, -0.9), (1, 0.9)) if is_vertical else ((0.97, 1), (0.75, 1))
            points += [edge, edge]
            texture_points += [center + (edge - center) * near_scale, center + (edge - center) * far_scale]
            depths.append(np.array([-half_depth, -half_depth, half_depth, half_depth]))
            triangles.append(vertex_count + np.array([(0, 2, 1), (1, 2, 3)]))
            vertex_count += 4
    return _SolidGeometry(
        np.concatenate(points), np.concatenate(depths), np.concatenate(texture_points), np.concatenate(triangles)
    )


def _simplify_contour(contour: np.ndarray) -> np.ndarray:
    """Return fewer points of a closed `contour`, at most `MAX_EDGE_LENGTH` apart, without repeating the first."""
    corners = measure.approximate_polygon(contour, CONTOUR_TOLERANCE)
    if len(corners) <= 3:
        corners = contour
    segments = [
        np.linspace(start, end, math.ceil(math.dist(start, end) / MAX_EDGE_LENGTH), endpoint=False)
        for start, end in itertools.pairwise(corners)
    ]
    return np.concatenate(segments)


def _triangulate_mask(mask: np.ndarray, contours: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the points, the front-facing triangles, and the number of leading points that lie on the outline."""
    outline = np.concatenate(contours)
    edge_distance = ndimage.distance_transform_edt(mask > 0.5)
    # The levels are densest near the outline, where an inflated solid is steepest.
    levels = [level for level in (2.5, 9, 20, 33) if level < edge_distance.max()]
    interior_points = [
        contour[::MAX_EDGE_LENGTH] for level in levels for contour in measure.find_contours(edge_distance, level)
    ]
    deepest_point = np.unravel_index(edge_distance.argmax(), edge_distance.shape)
    points = np.concatenate([outline, *interior_points, [deepest_point]])
    triangles = Delaunay(points).simplices
    is_inside = ndimage.map_coordinates(mask, points[triangles].mean(axis=1).T, order=1) > 0.4
    return points, triangles[is_inside], len(outline)
