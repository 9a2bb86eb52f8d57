"""A procedural hand, made of capsules, that holds an object from below."""

import functools
import math
import random

import numpy as np

from toughen.render.composition.instance_layouts import Extent
from toughen.render.composition.instancing import Instance, build_instanced_surface
from toughen.render.primitives import build_grid_mesh
from toughen.render.scene import convert_hsv_to_linear_rgb
from toughen.render.surface import Surface

Vector3 = tuple[float, float, float]

SKIN_GLOSS = 0.03


def build_holding_hand(target: Instance, extent: Extent, rng: random.Random) -> Surface:
    """Build a hand with its palm behind an object, its thumb on one edge and its fingertips on the opposite edge.

    Args:
        target: The instance of the held object.
        extent: The object's width and height.
        rng: Draws the handedness, the grip and the skin color.

    Returns:
        The hand and forearm as one surface.
    """
    handedness = rng.choice((-1, 1))
    finger_width = rng.uniform(0.06, 0.09)
    edge_x = target.width * extent[0] / 2
    front_z = -0.4 * target.depth * min(extent)
    grip_y = target.height * extent[1] * rng.uniform(0, 0.3)
    palm = -edge_x - 0.3 * finger_width, grip_y + 2.5 * finger_width, 0.15
    knuckle = -edge_x - 0.9 * finger_width, grip_y + 0.5 * finger_width, front_z
    elbow = palm[0] - rng.uniform(0.2, 0.7), palm[1] + 0.7, 0.1
    thumb_tip = -edge_x + rng.uniform(-0.3, 0.7) * finger_width, grip_y - 1.5 * finger_width, 1.3 * front_z
    wrist = palm[0] - finger_width, palm[1] + finger_width, 0.2
    # Each segment is (start, end, diameter).
    segments = [
        (palm, elbow, 3.4 * finger_width),
        ((edge_x / 2, grip_y + finger_width, 0.3), wrist, 4 * finger_width),
        (palm, knuckle, 1.8 * finger_width),
        (knuckle, thumb_tip, 1.15 * finger_width),
    ]
    for finger_index in range(rng.randint(2, 4)):
        finger_y = grip_y + (finger_index - 1.5) * 1.1 * finger_width
        finger_base = edge_x + 0.6 * finger_width, finger_y + 0.4 * finger_width, 0
        fingertip = edge_x - rng.uniform(0, 0.6) * finger_width, finger_y, front_z
        segments.append((finger_base, fingertip, finger_width))
    brightness = rng.uniform(0.3, 0.9)
    hue = rng.uniform(0.03, 0.075)
    saturation = rng.uniform(0.55, 0.7) - 0.3 * brightness
    skin_color = convert_hsv_to_linear_rgb((hue, saturation, brightness))
    # The roll is wrapped to [-90, 90) degrees, so that the arm enters from below even if the object is upside down.
    roll = math.radians((target.roll + 90) % 180 - 90)
    cos, sin = math.cos(roll), math.sin(roll)

    def transform_point(point: Vector3) -> Vector3:
        x, y, z = handedness * point[0], point[1], point[2]
        return target.x + x * cos - y * sin, target.y + x * sin + y * cos, z

    instances = [
        _make_segment_instance(transform_point(start), transform_point(end), diameter, skin_color)
        for start, end, diameter in segments
    ]
    return build_instanced_surface(_get_unit_capsule(), instances, SKIN_GLOSS)


def _make_segment_instance(start: Vector3, end: Vector3, diameter: float, color: Vector3) -> Instance:
    """Return the instance that stretches the unit capsule from `start` to `end`."""
    dx, dy, dz = end[0] - start[0], end[1] - start[1], end[2] - start[2]
    yaw = math.degrees(math.atan2(dz, math.hypot(dx, dy)))
    roll = math.degrees(math.atan2(dy, dx))
    length = math.hypot(dx, dy, dz) + diameter
    center = start[0] + dx / 2, start[1] + dy / 2, start[2] + dz / 2
    return Instance(*center, length, diameter, diameter, yaw, 0, roll, *color)


@functools.cache
def _get_unit_capsule() -> Surface:
    """Return a solid of diameter 1 that is blunter along x than a sphere, so that stretching it gives a capsule."""
    polar, azimuth = np.meshgrid(np.linspace(0, math.pi, 9), np.linspace(0, math.tau, 11), indexing="ij")
    normals = np.dstack([np.cos(polar), np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth)])
    radii = np.abs(np.sin(polar)) ** 0.6
    points = np.dstack([np.cos(polar), radii * np.cos(azimuth), radii * np.sin(azimuth)]) / 2
    vertices, triangles = build_grid_mesh(points)
    ones = np.ones_like(vertices)
    return Surface(vertices, triangles, normals.reshape(-1, 3).astype(np.float32), uv=ones[:, :2].copy(), color=ones)
