"""Random assemblies of vessels, boxes and rings, which resemble the everyday objects that stand beside a class."""

import math
import random
from collections.abc import Callable

import numpy as np
import trimesh
from scipy.interpolate import PchipInterpolator
from scipy.spatial.transform import Rotation

from toughen.render.meshes.mesh import Mesh
from toughen.render.meshes.mesh_processing import build_surfaces
from toughen.render.meshes.submesh import Submesh

SECTION_COUNT, PROFILE_POINT_COUNT = 20, 10
WALL_THICKNESS = 0.06
# The probability that an attached part has a color of its own, which is any gray.
GRAY_PART_PROBABILITY = 0.3


def build_random_solid(sample_color: Callable[[], tuple[int, ...]], rng: random.Random) -> Mesh:
    """Build a body with up to four smaller parts attached to it.

    Args:
        sample_color: Returns an RGB color from 0 to 255.
        rng: Draws the shape.

    Returns:
        The mesh.
    """
    body = rng.choices((_build_vessel, _build_box), (0.7, 0.3))[0](rng)
    body_color = np.array(sample_color())
    submeshes = [Submesh(np.asarray(body.vertices), np.asarray(body.faces), (body_color / 255) ** 2)]
    for _ in range(rng.choice((0, 0, 1, 1, 2, 4))):
        part = rng.choice((_build_vessel, _build_box, _build_ring))(rng)
        rotation = Rotation.from_rotvec([math.pi / 2 * rng.randrange(2) for _ in range(3)])
        anchor = body.triangles_center[rng.randrange(len(body.faces))]
        vertices = rng.uniform(0.25, 0.7) * rotation.apply(np.array(part.vertices)) + anchor
        color = np.full(3, rng.uniform(15, 240)) if rng.random() < GRAY_PART_PROBABILITY else body_color
        submeshes.append(Submesh(vertices, np.asarray(part.faces), (color / 255) ** 2))
    return Mesh(list(build_surfaces(submeshes, 1)), set())


def _build_vessel(rng: random.Random) -> trimesh.Trimesh:
    """Return a solid of revolution with a radius of about 1: a ball, can, bottle, bowl or cup."""
    height = math.exp(rng.uniform(math.log(0.7), math.log(5)))
    heights = np.linspace(-height / 2, height / 2, PROFILE_POINT_COUNT)
    match rng.randrange(4):
        case 0:
            angles = np.linspace(0.1, math.pi - 0.1, PROFILE_POINT_COUNT)
            radii, heights = np.sin(angles), -np.cos(angles) * rng.uniform(0.7, 1.4)
        case 1:
            radii = np.linspace(rng.uniform(0.7, 1), 1, PROFILE_POINT_COUNT)
        case _:
            control_radii = [rng.uniform(0.4, 0.9), rng.uniform(0.8, 1), 1, rng.uniform(0.25, 1.15)]
            radii = PchipInterpolator(np.linspace(heights[0], heights[-1], 4), control_radii)(heights)
    outer_profile = np.column_stack([radii, heights])
    is_hollow = rng.random() < 0.5
    inner_profile = (outer_profile[:0:-1] - (WALL_THICKNESS, 0)) if is_hollow else outer_profile[-1:]
    profile = [(0, heights[0]), *outer_profile, *inner_profile, (0, inner_profile[-1, 1])]
    return trimesh.creation.revolve(np.array(profile), sections=SECTION_COUNT)


def _build_box(rng: random.Random) -> trimesh.Trimesh:
    return trimesh.creation.box([2.0, rng.uniform(0.6, 2), rng.uniform(0.3, 2)])


def _build_ring(rng: random.Random) -> trimesh.Trimesh:
    return trimesh.creation.torus(1, rng.uniform(0.1, 0.35), SECTION_COUNT, 8)
