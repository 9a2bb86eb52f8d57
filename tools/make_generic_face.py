"""Build the generic face mesh: the mean landmarks over a directory of portraits, symmetric and triangulated.

    python tools/make_generic_face.py london/neutral > src/toughen/render/faces/generic_face.json

The mesh in the package comes from 24 neutral portraits of the Face Research Lab London Set (DeBruine and
Jones, 2017; CC BY 4.0).
"""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import ImageOps
from scipy.optimize import linear_sum_assignment
from scipy.spatial import ConvexHull, Delaunay
from scipy.spatial.distance import cdist
from skimage.measure import points_in_poly

from toughen.datasets.scanning import list_images
from toughen.faces import landmark_indices as indices
from toughen.faces.search import find_face
from toughen.imaging.decode import open_image
from toughen.render.faces.procrustes import fit_rotation_and_scale

REFLECTION = np.array([-1, 1, 1])


def compute_mean_shape(directory: Path) -> np.ndarray:
    images = [open_image(path) for path in list_images(directory)]
    faces = [find_face(view, 256) for image in images for view in (image, ImageOps.mirror(image))]
    shapes = [face.points - face.points.mean(axis=0) for face in faces if face]
    mean = np.mean(shapes, axis=0)
    for _ in range(3):
        fits = [fit_rotation_and_scale(mean, shape) for shape in shapes]
        mean = np.mean(
            [shape @ rotation / scale for shape, (rotation, scale) in zip(shapes, fits, strict=True)], axis=0
        )
    return mean / np.linalg.norm(mean[indices.RIGHT_SIDE] - mean[indices.LEFT_SIDE])


def project_with_open_mouth(shape: np.ndarray) -> np.ndarray:
    """Return a frontal projection of `shape` with the lips apart, so that no triangle connects the two lips."""
    points_2d = shape[:, :2].copy()
    upper_lip = [indices.INNER_CORNERS[0], *indices.UPPER_LIP, indices.INNER_CORNERS[1]]
    lip_line_y = np.interp(points_2d[:, 0], *points_2d[upper_lip].T)
    is_below_lip = points_2d[:, 1] > lip_line_y + 1e-3
    is_below_lip[indices.LOWER_LIP], is_below_lip[upper_lip] = True, False
    points_2d[indices.LOWER_LIP, 1] = np.maximum(points_2d[indices.LOWER_LIP, 1], lip_line_y[indices.LOWER_LIP])
    half_width = points_2d[indices.INNER_CORNERS[1], 0]
    y_offsets = np.where(is_below_lip, 0.08, -0.04)
    y_offsets[upper_lip], y_offsets[indices.LOWER_LIP] = 0, 0.04
    points_2d[:, 1] += y_offsets * np.sqrt((1 - (points_2d[:, 0] / half_width) ** 2).clip(0))
    # Widen the sides of the face, which are almost parallel to the z axis and would fold over in the projection.
    points_2d[:, 0] *= 1 + 0.6 * shape[:, 2].clip(0)
    return points_2d


def triangulate_symmetrically(shape: np.ndarray, mirror_indices: np.ndarray) -> np.ndarray:
    points_2d = project_with_open_mouth(shape)
    right_half = np.flatnonzero(shape[:, 0] >= 0)
    triangles = right_half[Delaunay(points_2d[right_half]).simplices]
    triangles = triangles[points_in_poly(points_2d[triangles].mean(axis=1), points_2d[indices.OUTLINE])]
    # SciPy's triangles are counterclockwise with y up, and the renderer expects counterclockwise with y down.
    return np.concatenate([triangles[:, ::-1], mirror_indices[triangles]])


def compute_drape_offsets(shape: np.ndarray) -> np.ndarray:
    """Return the z distance from each point to the front of the convex hull, where a stretched cloth would lie."""
    planes = ConvexHull(shape).equations
    planes = planes[planes[:, 2] < -0.2]
    hull_depth = (-(shape[:, :2] @ planes[:, :2].T + planes[:, 3]) / planes[:, 2]).max(axis=1)
    return (shape[:, 2] - hull_depth).clip(0, 0.2)


def main() -> None:
    shape = compute_mean_shape(Path(sys.argv[1]))
    mirror_indices = linear_sum_assignment(cdist(shape, shape * REFLECTION, "sqeuclidean"))[1]
    assert (mirror_indices[mirror_indices] == np.arange(indices.LANDMARK_COUNT)).all()
    shape = (shape + shape[mirror_indices] * REFLECTION) / 2
    mesh = {
        "credit": "Mean of the Face Research Lab London Set (DeBruine and Jones, 2017; CC BY 4.0)",
        "points": shape.round(4).tolist(),
        "mirror": mirror_indices.tolist(),
        "triangles": triangulate_symmetrically(shape, mirror_indices).tolist(),
        "drape": compute_drape_offsets(shape).round(4).tolist(),
    }
    print(json.dumps(mesh, separators=(",", ":")))


if __name__ == "__main__":
    main()
