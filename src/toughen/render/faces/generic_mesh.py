"""The generic face mesh, and the rings of vertices around it that carry hair, ears, neck and background.

`tools/make_generic_face.py` generates the mesh. Every head has the same vertices: the landmarks, then each ring from
the inside out.
"""

import json
from importlib import resources

import numpy as np

from toughen.faces.landmark_indices import LANDMARK_COUNT, OUTLINE
from toughen.render.primitives import triangulate_grid

_mesh = json.loads(resources.files("toughen.render.faces").joinpath("generic_face.json").read_bytes())

POINTS = np.array(_mesh["points"], np.float32)
"""The landmarks of the generic face."""
DRAPE_OFFSETS = np.array(_mesh["drape"], np.float32)
"""The distance from each landmark toward the camera to a cloth stretched over the face."""
FACE_TRIANGLES = np.array(_mesh["triangles"], np.int32)
PIVOT = np.array([0, 0, 0.42], np.float32)
"""The center of rotation of the head."""

# Each table has one row per ring, and columns for the crown, the ears, the corners of the jaw and the throat.
# This is the y component of the unit direction of each column from the center of the face.
_COLUMN_Y_DIRECTIONS = (-1, -0.1, 0.5, 1)
_RING_OFFSETS = (
    (0.15, 0.05, 0.04, 0.04),
    (0.30, 0.13, 0.12, 0.14),
    (0.48, 0.28, 0.30, 0.40),
    (0.90, 0.80, 0.80, 0.90),
    (4.00, 4.00, 4.00, 4.00),
)
# Relative to the depth of the face's outline.
_RING_DEPTHS = (
    (0.10, 0.05, 0.04, 0.18),
    (0.36, 0.16, 0.12, 0.28),
    (0.75, 0.40, 0.40, 0.45),
    (1.10, 0.70, 0.80, 1.00),
    (1.10, 0.70, 0.80, 1.00),
)
_RING_MOTION_WEIGHTS = ((1, 1, 1, 0.9), (1, 1, 0.9, 0.7), (0.4, 0.4, 0.4, 0.3), (0, 0, 0, 0), (0, 0, 0, 0))
_RING_SKIN_TONE_WEIGHTS = ((1, 1, 1, 1), (0.5, 0.7, 0.7, 1), (0.2, 0.2, 0.3, 0.7), (0, 0, 0, 0), (0, 0, 0, 0))
_RING_LIGHTING_WEIGHTS = (
    (1.0, 1.0, 0.8, 1.0),
    (0.8, 0.7, 0.5, 0.9),
    (0.2, 0.2, 0.2, 0.6),
    (0.2, 0.2, 0.2, 0.3),
    (0.2, 0.2, 0.2, 0.2),
)


def _interpolate_around_outline(table: tuple[tuple[float, ...], ...]) -> np.ndarray:
    """Expand a ring table to one column per landmark of the outline."""
    outline = POINTS[OUTLINE]
    y_directions = outline[:, 1] / np.linalg.norm(outline[:, :2], axis=1)
    return np.array([np.interp(y_directions, _COLUMN_Y_DIRECTIONS, row) for row in table], np.float32)


def _build_vertex_weights(ring_weights: np.ndarray) -> np.ndarray:
    """Return one weight per vertex: 1 for each landmark, then `ring_weights`."""
    return np.concatenate([np.ones(LANDMARK_COUNT), ring_weights.ravel()]).astype(np.float32)


RING_OFFSETS = _interpolate_around_outline(_RING_OFFSETS)
RING_DEPTHS = _interpolate_around_outline(_RING_DEPTHS)

MOTION_WEIGHTS = _build_vertex_weights(_interpolate_around_outline(_RING_MOTION_WEIGHTS))[:, None]
"""(V, 1): the fraction of the head's rotation and deformation that applies to each vertex."""
LIGHTING_WEIGHTS = _build_vertex_weights(_interpolate_around_outline(_RING_LIGHTING_WEIGHTS))
"""The weight of the scene's lighting, against that of the source image, at each vertex."""
SKIN_TONE_WEIGHTS = _build_vertex_weights(_interpolate_around_outline(_RING_SKIN_TONE_WEIGHTS))
"""The strength with which a donor's texture is matched to the face's skin tone at each vertex."""
FACE_MASK = _build_vertex_weights(np.zeros_like(RING_OFFSETS))
"""1 for each landmark and 0 for each ring vertex."""
SURROUNDINGS_WEIGHTS = 1 - FACE_MASK
"""The opacity of a donor's texture at each vertex."""
SURROUNDINGS_WEIGHTS[OUTLINE] = 0.7

_RING_INDICES = LANDMARK_COUNT + np.arange(RING_OFFSETS.size).reshape(RING_OFFSETS.shape)
_OUTER_TO_INNER_RINGS = np.vstack([_RING_INDICES[::-1], OUTLINE])
_CLOSED_RINGS = np.hstack([_OUTER_TO_INNER_RINGS, _OUTER_TO_INNER_RINGS[:, :1]])

TRIANGLES = np.concatenate([FACE_TRIANGLES, triangulate_grid(_CLOSED_RINGS)])
MIRROR_INDICES = np.concatenate([_mesh["mirror"], np.roll(_RING_INDICES[:, ::-1], 1, axis=1).ravel()])
"""The index of each vertex's mirror image on the other side of the face."""
NEAREST_LANDMARK = np.concatenate([np.arange(LANDMARK_COUNT), np.tile(OUTLINE, len(_RING_INDICES))])
"""The index of each vertex's nearest landmark."""


def compute_gaussian_weights(center: tuple[float, float], sigma: tuple[float, float]) -> np.ndarray:
    """Weight the landmarks by a Gaussian that is mirrored onto both sides of the face.

    Args:
        center: The x and y of the peak on the right side.
        sigma: The standard deviations in x and y.

    Returns:
        float32 (LANDMARK_COUNT,), with a peak of 1.
    """
    offsets = np.column_stack([np.abs(POINTS[:, 0]), POINTS[:, 1]]) - center
    return np.exp(-((offsets / sigma) ** 2).sum(axis=1) / 2).astype(np.float32)
