"""The poses in which a mesh rests on a level surface, as a camera above that surface sees them."""

import functools
import math
import random

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

DIRECTION_COUNT = 1500
# A resting direction has the lowest center of mass among all directions within this angle, in degrees.
MIN_TIPPING_ANGLE = 12.0
MAX_VERTEX_COUNT = 2000
ROLL_DEVIATION = 12.0
# Most meshes are modeled upright along y or z. A resting direction along either is this many times as likely.
UPRIGHT_WEIGHT = 5.0


def find_resting_directions(vertices: np.ndarray) -> np.ndarray:
    """Return the unit vectors (N, 3) that point down when the mesh with `vertices` (V, 3) rests. N is at least 1."""
    directions, is_neighbor = _build_direction_grid()
    points = vertices[:: len(vertices) // MAX_VERTEX_COUNT + 1] - vertices.mean(axis=0)
    heights = (directions @ points.T).max(axis=1)
    is_minimum = heights <= np.where(is_neighbor, heights, np.inf).min(axis=1)
    # On the lattice, balancing on an edge can look like a minimum. The tetrahedron gives a flat mesh a hull too.
    face_normals = ConvexHull(np.vstack([points, 1e-4 * np.eye(4, 3)])).equations[:, :3]
    is_on_face = (directions @ face_normals.T).max(axis=1) > math.cos(math.radians(MIN_TIPPING_ANGLE))
    return directions[(is_minimum & is_on_face) | (heights == heights.min())]


def sample_resting_angles(directions: np.ndarray, elevation: float, rng: random.Random) -> tuple[float, float, float]:
    """Draw a resting pose, turned at random about the vertical.

    Args:
        directions: The output of `find_resting_directions`.
        elevation: The angle at which the camera looks down, in degrees.
        rng: The scene's random number generator.

    Returns:
        The yaw, pitch and roll of an `Instance`, in degrees.
    """
    # In the renderer, y points down and z away from the camera. They are the file's -y and -z.
    is_upright = directions[:, 1:].max(axis=1) > math.cos(math.radians(MIN_TIPPING_ANGLE))
    (direction,) = rng.choices(list(directions), np.where(is_upright, UPRIGHT_WEIGHT, 1).tolist())
    upright, _ = Rotation.align_vectors([(0, 1, 0)], [direction])
    view = Rotation.from_euler("yxz", [rng.uniform(-180, 180), elevation, rng.gauss(0, ROLL_DEVIATION)], degrees=True)
    x_angle, y_angle, z_angle = (view * upright).as_euler("xyz", degrees=True).tolist()
    return -y_angle, -x_angle, z_angle


@functools.cache
def _build_direction_grid() -> tuple[np.ndarray, np.ndarray]:
    """Return a Fibonacci lattice on the unit sphere, and which pairs of its points are within `MIN_TIPPING_ANGLE`."""
    indices = np.arange(DIRECTION_COUNT)
    z, angles = 1 - (2 * indices + 1) / DIRECTION_COUNT, math.pi * (3 - math.sqrt(5)) * indices
    radii = np.sqrt(1 - z**2)
    directions = np.column_stack([radii * np.cos(angles), radii * np.sin(angles), z]).astype(np.float32)
    return directions, directions @ directions.T > math.cos(math.radians(MIN_TIPPING_ANGLE))
